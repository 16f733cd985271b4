#include "client/api/checks.h"

#include "client/api/extensions.h"
#include "common/frame/object_frame.h"

namespace kvtrie {
namespace {

Status CheckTtl(std::chrono::milliseconds ttl) {
  return ttl.count() < 0 ? Invalid("a time to live cannot be negative") : Status();
}

}  // namespace

Status CheckOptions(const ClientOptions& options) {
  constexpr size_t kMaxNameBytes = 1024;
  constexpr auto kLongestLease = std::chrono::seconds(60);
  if (options.model.weights.empty()) {
    return Invalid("the model's weights need a name, or all models would share their KV");
  }
  if (options.model_name.size() > kMaxNameBytes) {
    return Invalid("the model's name is past the limit of ", kMaxNameBytes, " bytes");
  }
  if (options.lease.count() < 0 || options.lease > kLongestLease) {
    return Invalid("a lease lasts from 0 to ", kLongestLease.count(), " seconds");
  }
  if (options.team_timeout.count() <= 0) return Invalid("team_timeout must be positive");
  for (const auto& extension : ExtensionsOf(options)) KVTRIE_RETURN_IF_ERROR(extension->CheckRank(options.rank));
  return Validate(options.model.geometry);
}

const Geometry& GeometryOfViews(const ClientOptions& options) {
  for (const auto& extension : ExtensionsOf(options)) {
    if (const Geometry* const geometry = extension->view_geometry()) return *geometry;
  }
  return options.model.geometry;
}

Result<std::optional<TurboWidths>> TurboWidthsOf(const ClientOptions& options) {
  if (options.codec != CodecId::kTurbo) {
    if (options.key_bits || options.value_bits) return Invalid("key_bits and value_bits are only for the codec turbo");
    return {std::nullopt};
  }
  const TurboWidths usual = DefaultTurboWidths(options.quality);
  const int keys = options.key_bits.value_or(usual.keys);
  const int values = options.value_bits.value_or(usual.values);
  if (std::min(keys, values) < TurboWidths::kNarrowest || std::max(keys, values) > TurboWidths::kWidest) {
    return Invalid("key_bits and value_bits are 2, 3 or 4, not ", keys, " and ", values);
  }
  return {TurboWidths{static_cast<uint8_t>(keys), static_cast<uint8_t>(values)}};
}

Status CheckGet(const GetRequest& request, const RankShard& shard) {
  const KvView& view = request.destination;
  const Geometry& geometry = shard.geometry();
  const bool full_only = view.layers.size() == geometry.full_layers() && geometry.has_state() && shard.whole();
  KVTRIE_RETURN_IF_ERROR(full_only ? Validate(view, geometry.FullAttention()) : Validate(view, geometry));
  if (view.tokens < request.prompt.tokens.size()) {
    return Invalid("the destination holds ", view.tokens, " tokens, but the prompt has ", request.prompt.tokens.size());
  }
  return {};
}

Status CheckPut(const PutRequest& request, const RankShard& shard, const std::string& state_format) {
  const Geometry& geometry = shard.geometry();
  KVTRIE_RETURN_IF_ERROR(CheckTtl(request.ttl));
  if (!request.log_probs.empty() && request.log_probs.size() != request.prompt.tokens.size()) {
    return Invalid("there are ", request.log_probs.size(), " log_probs, but the prompt has ",
                   request.prompt.tokens.size(), " tokens");
  }
  if (!std::ranges::all_of(request.log_probs, [](float value) { return value <= 0; })) {
    return Invalid("log_probs are logarithms of probabilities, so none can be positive or NaN");
  }
  if (!shard.whole() && request.write_id == 0) return Invalid("a rank's put needs the write_id that all ranks give");
  if (!shard.whole() && !request.state.empty()) return Invalid("a rank stores rows, and takes no state");
  if (request.state.empty()) {
    if (geometry.recurrent && !request.prompt.tokens.empty()) {
      return Invalid("the model has recurrent layers, so a put needs their state");
    }
    KVTRIE_RETURN_IF_ERROR(Validate(request.kv, geometry));
  } else {
    if (!geometry.has_state()) return Invalid("the model has only full attention, so a put takes no state");
    if (state_format.empty()) return Invalid("a state needs a state_format, or other engines would misread it");
    if (request.state.size() > kMaxObjectBytes) {
      return Invalid("a state of ", request.state.size(), " bytes is past the limit of ", kMaxObjectBytes);
    }
    KVTRIE_RETURN_IF_ERROR(Validate(request.kv, geometry.FullAttention()));
  }
  if (request.kv.tokens != request.prompt.tokens.size()) {
    return Invalid("the KV holds ", request.kv.tokens, " tokens, but the prompt has ", request.prompt.tokens.size());
  }
  return {};
}

Status CheckObject(ByteSpan bytes, std::chrono::milliseconds ttl) {
  if (bytes.empty() || bytes.size() > kMaxObjectBytes)
    return Invalid("an object has from 1 to ", kMaxObjectBytes, " bytes, not ", bytes.size());
  return CheckTtl(ttl);
}

Status CheckProvenance(const Provenance& provenance, Quality quality, std::optional<TurboWidths> turbo) {
  if (provenance.quality > quality) {
    return Invalid("this KV was loaded at the lossy quality ", QualityName(provenance.quality),
                   ", or computed on top of such KV, so it cannot be stored as ", QualityName(quality));
  }
  const std::optional<TurboWidths>& loaded = provenance.turbo;
  if (loaded && (!turbo || turbo->keys > loaded->keys || turbo->values > loaded->values)) {
    return Invalid("this KV was loaded by the codec turbo with ", int{loaded->keys}, "-bit keys and ",
                   int{loaded->values},
                   "-bit values, or computed on top of such KV, so only turbo with no more bits can store it");
  }
  return {};
}

}  // namespace kvtrie
