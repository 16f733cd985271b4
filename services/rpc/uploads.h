// Turn a stream of pieces into entries of the store. Dropping an upload discards what it has not finished.
#pragma once

#include <memory>
#include <optional>

#include "common/base/coverage.h"
#include "common/keys/sha256.h"
#include "kvtrie/v1/cache.pb.h"
#include "services/store/cache_store.h"

namespace kvtrie {

class SegmentUpload {
 public:
  SegmentUpload(CacheStore& store, Caller caller) : store_(&store), caller_(std::move(caller)) {}

  Status Accept(const v1::PutRequest& message);

  // Fails if the stream ended inside a segment.
  [[nodiscard]] Status Finish() const;

  [[nodiscard]] uint32_t conflicts() const { return conflicts_; }

 private:
  Status BeginSegment(const v1::Segment& segment);
  Status BeginFrame(const v1::FrameStart& start);
  Status EndFrame();

  CacheStore* store_;
  Caller caller_;
  std::unique_ptr<CacheStore::Write> write_;
  Coverage coverage_{{}};
  std::vector<Part> parts_;
  std::shared_ptr<Blob> frame_;
  std::span<uint8_t> unfilled_;
  uint32_t conflicts_ = 0;
};

class ProfileUpload {
 public:
  ProfileUpload(CacheStore& store, Caller caller) : store_(&store), caller_(std::move(caller)) {}

  Status Accept(const v1::PutProfileRequest& message);

  // Stores the profile if it is whole and has the hash that was announced.
  Status Finish();

 private:
  Status Begin(const v1::PutProfileRequest& message);

  CacheStore* store_;
  Caller caller_;
  std::unique_ptr<CacheStore::Write> write_;
  Digest announced_{};
  Sha256 hash_;
  uint64_t missing_ = 0;
};

}  // namespace kvtrie
