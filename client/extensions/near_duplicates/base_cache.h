// Gives the residuals that one read meets their bases.
#pragma once

#include <atomic>
#include <deque>
#include <map>

#include "client/extensions/near_duplicates/base_frame.h"
#include "client/read/loader.h"
#include "common/base/mutex.h"

namespace kvtrie::near {

// Neighbouring residuals share bases, so it keeps the latest. Any thread may call.
class BaseCache {
 public:
  // `shard` is as in FetchRequest.
  BaseCache(const PipelineContext& context, std::vector<Part> shard, Deadline deadline)
      : context_(&context), shard_(std::move(shard)), deadline_(deadline) {}

  // A loader that passes other frames on at once, and residuals with their bases. The cache must outlive it.
  std::unique_ptr<Loader> Before(std::unique_ptr<Loader> next);

  // For each residual, the codec that decodes it. kNotFound means that a base is gone.
  std::vector<Result<std::shared_ptr<const Codec>>> Bind(std::span<const ArrivedFrame> residuals);

  [[nodiscard]] uint64_t fetched_bytes() const { return fetched_bytes_; }

  // Where the first residual begins whose base is gone. UINT32_MAX if there is none.
  [[nodiscard]] uint32_t first_orphan() const { return first_orphan_; }

 private:
  // Returns why the addresses that lack a wanted frame do.
  std::map<Bytes, Status> Stock(const std::map<Bytes, std::vector<Checksum>>& wanted) KVTRIE_REQUIRES(mutex_);
  Result<std::shared_ptr<const Codec>> CodecOf(const ArrivedFrame& residual, std::span<const BaseName> names,
                                               const std::map<Bytes, Status>& failures) KVTRIE_REQUIRES(mutex_);

  const PipelineContext* context_;
  const std::vector<Part> shard_;
  const Deadline deadline_;

  Mutex mutex_;  // Held during a fetch, so that no base comes twice.
  std::map<Checksum, SharedBase> frames_ KVTRIE_GUARDED_BY(mutex_);
  std::deque<Checksum> oldest_first_ KVTRIE_GUARDED_BY(mutex_);
  uint64_t held_bytes_ KVTRIE_GUARDED_BY(mutex_) = 0;
  std::atomic<uint64_t> fetched_bytes_ = 0;
  std::atomic<uint32_t> first_orphan_ = UINT32_MAX;
};

}  // namespace kvtrie::near
