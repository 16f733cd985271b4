#include "client/extensions/near_duplicates/base_cache.h"

#include "client/extensions/near_duplicates/address.h"
#include "client/extensions/near_duplicates/gather.h"
#include "common/async/spawn.h"

namespace kvtrie::near {
namespace {

// Bases are fetched for this many frames at a time, which costs two round trips.
constexpr size_t kResidualsAtOnce = 32;
constexpr uint64_t kCacheBytes = 64 * kMiB;

class ResidualLoader final : public Loader {
 public:
  ResidualLoader(BaseCache& cache, std::unique_ptr<Loader> next) : cache_(&cache), next_(std::move(next)) {}

  Task<> Load(ArrivedFrame& arrival, const Settle& settle) override {
    if (arrival.codec->id() != CodecId::kResidual) co_return co_await next_->Load(arrival, settle);
    arrival.frame.Keep();
    waiting_.push_back(std::move(arrival));
    if (waiting_.size() == kResidualsAtOnce) co_await PassOn(settle);
  }

  Task<> Finish(const Settle& settle) override {
    if (!waiting_.empty()) co_await PassOn(settle);
    co_await next_->Finish(settle);
  }

 private:
  Task<> PassOn(const Settle& settle) {
    std::vector<ArrivedFrame> residuals = std::exchange(waiting_, {});
    const auto bind = [&] { return cache_->Bind(residuals); };
    const std::vector<Result<std::shared_ptr<const Codec>>> codecs = co_await Offload(bind);
    for (size_t index = 0; index < residuals.size(); ++index) {
      if (codecs[index].ok()) {
        residuals[index].codec = *codecs[index];
        co_await next_->Load(residuals[index], settle);
      } else {
        settle({residuals[index].path, residuals[index].segment_id, codecs[index].status()});
      }
    }
  }

  BaseCache* cache_;
  std::unique_ptr<Loader> next_;
  std::vector<ArrivedFrame> waiting_;
};

Result<std::vector<BaseName>> BaseNamesOf(const VerifiedFrame& frame) {
  const auto references = ResidualCodec::ReferencesOf(frame.payload(), frame.header().range);
  KVTRIE_RETURN_IF_ERROR(references.status());
  std::vector<BaseName> names;
  for (const residual::Reference& reference : *references)
    KVTRIE_RETURN_IF_ERROR(PathOf(names.emplace_back(BaseName::Parse(reference.name)).address).status());
  return names;
}

}  // namespace

std::unique_ptr<Loader> BaseCache::Before(std::unique_ptr<Loader> next) {
  return std::make_unique<ResidualLoader>(*this, std::move(next));
}

std::vector<Result<std::shared_ptr<const Codec>>> BaseCache::Bind(std::span<const ArrivedFrame> residuals) {
  const MutexLock lock(mutex_);
  for (; held_bytes_ > kCacheBytes; oldest_first_.pop_front())
    held_bytes_ -= frames_.extract(oldest_first_.front()).mapped()->payload.size();

  std::vector<Result<std::vector<BaseName>>> names;
  std::map<Bytes, std::vector<Checksum>> wanted;
  for (const ArrivedFrame& residual : residuals) {
    if (!names.emplace_back(BaseNamesOf(residual.frame)).ok()) continue;
    for (const BaseName& name : *names.back()) {
      if (!frames_.contains(name.checksum)) wanted[name.address].push_back(name.checksum);
    }
  }
  const std::map<Bytes, Status> failures = Stock(wanted);
  std::vector<Result<std::shared_ptr<const Codec>>> codecs;
  codecs.reserve(residuals.size());
  for (size_t index = 0; index < residuals.size(); ++index)
    codecs.push_back(names[index].ok() ? CodecOf(residuals[index], *names[index], failures) : names[index].status());
  return codecs;
}

std::map<Bytes, Status> BaseCache::Stock(const std::map<Bytes, std::vector<Checksum>>& wanted) {
  // A read counts as a use at every replica, which shelters the base from eviction.
  Gathering gathering = {.shard = shard_, .lookup_options = {.uncounted = true}};
  std::vector<const std::vector<Checksum>*> checksums;
  for (const auto& [address, frames] : wanted) {
    gathering.paths.push_back(*PathOf(address));
    checksums.push_back(&frames);
  }
  gathering.take = [&](size_t path, ByteSpan frame) KVTRIE_REQUIRES(mutex_) -> Result<bool> {
    const Result<SharedBase> base = OpenBase(frame);
    KVTRIE_RETURN_IF_ERROR(base.status());
    if (*base && frames_.try_emplace((*base)->checksum, *base).second) {
      oldest_first_.push_back((*base)->checksum);
      held_bytes_ += (*base)->payload.size();
    }
    return std::ranges::all_of(*checksums[path],
                               [this](const Checksum& one) KVTRIE_REQUIRES(mutex_) { return frames_.contains(one); });
  };
  const Gathered gathered = Gather(*context_, gathering, deadline_);
  fetched_bytes_ += gathered.bytes;
  Count(*context_->counters->base_bytes, gathered.bytes);
  std::map<Bytes, Status> failures;
  auto status = gathered.statuses.begin();
  for (const auto& [address, frames] : wanted) failures[address] = *status++;
  return failures;
}

Result<std::shared_ptr<const Codec>> BaseCache::CodecOf(const ArrivedFrame& residual, std::span<const BaseName> names,
                                                        const std::map<Bytes, Status>& failures) {
  std::vector<SharedBase> bases;
  for (const BaseName& name : names) {
    const auto base = frames_.find(name.checksum);
    if (base == frames_.end()) {
      const Status& failure = failures.at(name.address);
      const bool lost = IsGone(failure);
      if (lost) first_orphan_ = std::min(first_orphan_.load(), residual.frame.header().range.begin);
      // Not as kDamaged, which would be held against the residual.
      return Error(lost ? Code::kNotFound : failure.code(), "the base of a near-duplicate: ", failure.message());
    }
    const FrameHeader& own = residual.frame.header();
    if (base->second->header.part != own.part || base->second->header.profile != own.profile)
      return Damaged("the residual names a base of other layers or of another profile");
    bases.push_back(base->second);
  }
  return {CodecAgainst(std::move(bases), *residual.codec, *context_->backend)};
}

}  // namespace kvtrie::near
