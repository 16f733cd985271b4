#include "client/extensions/near_duplicates/extension.h"

#include "client/extensions/near_duplicates/base_cache.h"
#include "client/extensions/near_duplicates/base_manifest.h"
#include "client/extensions/near_duplicates/near_write.h"
#include "client/read/reader.h"
#include "common/async/spawn.h"

namespace kvtrie::near {
namespace {

class NearRead final : public ReadHook {
 public:
  NearRead(const PipelineContext& context, const RowRead& read, const std::vector<Part>& shard, Deadline deadline)
      : context_(&context), read_(&read), deadline_(deadline), bases_(context, shard, deadline) {}

  [[nodiscard]] bool Owns(ByteSpan frame) const override { return IsBaseManifest(frame); }

  // A team cannot decode residuals, so its ranks come back for those one by one.
  std::unique_ptr<Loader> Wrap(std::unique_ptr<Loader> next) override {
    return read_->jointly ? std::move(next) : bases_.Before(std::move(next));
  }

  Task<> AfterFetch(uint32_t end, Outcome& outcome) override {
    outcome.bytes += bases_.fetched_bytes();
    // Something else may have ended the hit earlier, and the residuals up to the orphan are then sound.
    const uint32_t sound = std::max(outcome.tokens, bases_.first_orphan());
    const auto drop = [&] { DropResidualsPast(*context_, read_->cache_group, *read_->locations, sound, deadline_); };
    if (sound < end) co_await Offload(drop);
  }

 private:
  const PipelineContext* context_;
  const RowRead* read_;
  Deadline deadline_;
  BaseCache bases_;
};

class NearDuplicates final : public Extension {
 public:
  explicit NearDuplicates(bool writes) : writes_(writes) {}

  Task<> AfterClaim(const PipelineContext& context, const PromptKeys& keys, const LookupOptions& options,
                    Deadline deadline, Findings& found) const override {
    const auto claim = [&] { ClaimBasesOf(context, keys, options, deadline, found); };
    if ((writes_ || options.pin) && MayHaveBaseManifests(context)) co_await Offload(claim);
  }

  [[nodiscard]] std::unique_ptr<WriteHook> BeginWrite(const PipelineContext& context, const PromptWrite& write,
                                                      const LookupOptions& options, Deadline deadline) const override {
    return writes_ ? std::make_unique<NearWrite>(context, write, options, deadline) : nullptr;
  }

  [[nodiscard]] std::unique_ptr<ReadHook> BeginRead(const PipelineContext& context, const RowRead& read,
                                                    const std::vector<Part>& shard, Deadline deadline) const override {
    return MayHaveBaseManifests(context) ? std::make_unique<NearRead>(context, read, shard, deadline) : nullptr;
  }

 private:
  bool writes_;
};

}  // namespace

std::shared_ptr<const Extension> MakeExtension(bool writes) { return std::make_shared<const NearDuplicates>(writes); }

}  // namespace kvtrie::near
