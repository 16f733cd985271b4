#include "kernels/codecs/registry.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "common/base/mutex.h"

namespace kvtrie {

namespace {

struct Registry {
  Mutex mutex;
  std::deque<CodecInfo> codecs KVTRIE_GUARDED_BY(mutex) = {
#define KVTRIE_CODEC(info) info(),
#include "kernels/codecs/built_in.inc"
#undef KVTRIE_CODEC
  };
};

// Event loops may still be using it while the process ends.
Registry& TheRegistry() {
  static auto* const kRegistry = new Registry;
  return *kRegistry;
}

}  // namespace

Status RegisterCodec(const CodecInfo& info) {
  if (info.make == nullptr || info.name.empty()) return Invalid("a codec needs a name, and a function that makes it");
  Registry& registry = TheRegistry();
  const MutexLock lock(registry.mutex);
  for (const CodecInfo& known : registry.codecs) {
    if (known.id == info.id || (info.selectable && known.name == info.name))
      return Invalid("the codec ", known.name, " has that id or name already");
  }
  registry.codecs.push_back(info);
  return {};
}

Result<const CodecInfo*> FindCodec(CodecId codec) {
  Registry& registry = TheRegistry();
  const MutexLock lock(registry.mutex);
  const auto found = std::ranges::find(registry.codecs, codec, &CodecInfo::id);
  if (found != registry.codecs.end()) return &*found;
  return Error(Code::kIncompatible, "codec ", static_cast<int>(codec), " is unknown to this release");
}

Result<CodecId> ParseCodec(std::string_view name) {
  Registry& registry = TheRegistry();
  const MutexLock lock(registry.mutex);
  std::string names;
  for (const CodecInfo& codec : registry.codecs) {
    if (!codec.selectable) continue;
    if (name == codec.name) return codec.id;
    names += Concat(names.empty() ? "" : ", ", codec.name, codec.holds_kv ? "" : " (stores no KV)");
  }
  return Invalid("unknown codec '", name, "': choose one of ", names);
}

bool NeedsProfile(CodecId codec) {
  const Result<const CodecInfo*> info = FindCodec(codec);
  return info.ok() && (*info)->needs_profile;
}

bool PredictiveGives(Quality quality, DType dtype) { return quality != Quality::kHigh || dtype != DType::kFloat8E5M2; }

Result<CodecId> ChooseCodec(Quality quality, std::optional<CodecId> forced, bool has_profile, DType dtype) {
  const CodecId chosen = forced.value_or(quality == Quality::kExact ? CodecId::kExact : CodecId::kPredictive);
  const Result<const CodecInfo*> info = FindCodec(chosen);
  KVTRIE_RETURN_IF_ERROR(info.status());
  if ((*info)->lossy && quality == Quality::kExact) {
    return Invalid("the codec ", (*info)->name,
                   " is lossy, so it cannot give the quality exact: choose high, medium or low");
  }
  if (chosen == CodecId::kPredictive && !PredictiveGives(quality, dtype)) return CodecId::kExact;
  return chosen == CodecId::kExact && has_profile ? CodecId::kLadder : chosen;
}

Result<std::shared_ptr<const Codec>> MakeCodec(CodecId codec, Quality quality, std::shared_ptr<const Profile> profile,
                                               const Backend& backend, std::optional<TurboWidths> widths) {
  if (widths) KVTRIE_RETURN_IF_ERROR(Validate(*widths));
  KVTRIE_RETURN_IF_ERROR(ChooseCodec(quality, codec).status());
  const CodecInfo& info = **FindCodec(codec);
  if (info.needs_profile && !profile) {
    return Invalid("storing at the quality ", QualityName(quality),
                   " needs a profile: make one with `kvtrie calibrate`");
  }
  return info.make({codec, quality, widths.value_or(DefaultTurboWidths(quality)), std::move(profile)}, backend);
}

}  // namespace kvtrie
