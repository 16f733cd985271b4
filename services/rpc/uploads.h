// Turn a stream of pieces into entries of the store.
#pragma once

#include <memory>
#include <optional>

#include "common/keys/sha256.h"
#include "kvtrie/v1/cache.pb.h"
#include "services/rpc/admission.h"
#include "services/shard/cache_store.h"

namespace kvtrie {

// One put stream. One task calls at a time. After a failure it can only be dropped. Dropping it before it has
// finished discards the segments of its write that are not whole.
class SegmentUpload {
 public:
  SegmentUpload(CacheStore& store, Admission& admission, NodeMetrics& metrics, Caller caller)
      : store_(&store),
        admission_(&admission),
        metrics_(&metrics),
        caller_(std::move(caller)),
        stopwatch_(metrics.put_seconds) {}
  SegmentUpload(const SegmentUpload&) = delete;
  SegmentUpload& operator=(const SegmentUpload&) = delete;
  ~SegmentUpload();

  // It may wait for memory, up to the caller's deadline.
  Task<Status> Accept(const v1::PutRequest& message);

  // For a transport that receives in place: what is missing of the frame that was announced. The memory stays the
  // upload's for as long as that lives.
  [[nodiscard]] std::span<uint8_t> unfilled() const { return unfilled_; }
  Status Filled(size_t bytes);

  // Fails if the stream ended inside a frame, or inside a segment that no other stream can complete.
  Result<v1::PutResponse> Finish();

 private:
  Status Agree(const v1::WriteTerms& terms);
  Status Open(const v1::Segment& segment);
  Status Withdraw(uint32_t count);
  Task<Status> BeginFrame(const v1::FrameStart& start);

  CacheStore* store_;
  Admission* admission_;
  NodeMetrics* metrics_;
  Caller caller_;
  Stopwatch stopwatch_;
  Admission::Slot slot_;
  std::shared_ptr<const WriteTerms> terms_;
  std::vector<SharedPendingWrite> segments_;  // Null for those that need no more of this stream.
  size_t unfinished_ = 0;
  EntryId previous_ = kNoEntry;
  uint32_t filling_ = 0;
  Part part_;
  std::shared_ptr<Blob> frame_;
  std::span<uint8_t> unfilled_;
  uint32_t conflicts_ = 0;
  uint32_t declined_ = 0;
  bool complete_ = false;  // The last message said so.
  bool finished_ = false;
};

class ProfileUpload {
 public:
  ProfileUpload(CacheStore& store, Caller caller) : store_(&store), caller_(std::move(caller)) {}
  ProfileUpload(const ProfileUpload&) = delete;
  ProfileUpload& operator=(const ProfileUpload&) = delete;
  ~ProfileUpload();

  Status Accept(const v1::PutProfileRequest& message);

  // Stores the profile if it is whole and has the hash that was announced.
  Status Finish();

 private:
  Status Begin(const v1::PutProfileRequest& message);

  CacheStore* store_;
  Caller caller_;
  SharedPendingWrite profile_;
  Digest announced_{};
  Sha256 hash_;
  uint32_t pieces_ = 0;
  uint64_t missing_ = 0;
};

}  // namespace kvtrie
