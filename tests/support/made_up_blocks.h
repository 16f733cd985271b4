// Whole blocks for a node's store, made fast enough to write millions: no tokens are hashed, and no KV is encoded.
#pragma once

#include <unistd.h>

#include <fstream>

#include "services/shard/cache_store.h"
#include "tests/support/checks.h"

namespace kvtrie::test {

inline uint64_t ResidentBytes() {
  uint64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
}

inline Caller PatientCaller() { return {"default", After(std::chrono::minutes(1))}; }

// SplitMix64 of the prompt and the position.
inline Link MadeUpLink(uint64_t prompt, uint32_t position) {
  std::array<uint64_t, 2> halves{};
  uint64_t state = prompt << 32 | position;
  for (uint64_t& half : halves) {
    half = state += 0x9E3779B97F4A7C15;
    half = (half ^ (half >> 30)) * 0xBF58476D1CE4E5B9;
    half = (half ^ (half >> 27)) * 0x94D049BB133111EB;
    half ^= half >> 31;
  }
  return std::bit_cast<Link>(halves);
}

inline BlockPath MadeUpPath(uint64_t prompt, uint32_t block) {
  const TokenRange range = {block * kBlockTokens, (block + 1) * kBlockTokens};
  BlockPath path = {range, MadeUpLink(prompt, range.LinkEnd(0)), MadeUpLink(prompt, range.begin)};
  for (uint32_t index = 0; index < kBlockLinks; ++index) path.slots[index] = MadeUpLink(prompt, range.LinkEnd(index));
  return path;
}

class MadeUpWriter {
 public:
  static constexpr uint32_t kFrameBytes = 16;

  // Its blocks have a time to live, which takes the most memory.
  MadeUpWriter(CacheStore& store, uint32_t parts)
      : store_(&store),
        parts_(parts),
        terms_(std::make_shared<const WriteTerms>(WriteTerms{ModelLabel::Of({}), std::chrono::hours(24)})) {}

  void Write(uint64_t prompt, uint32_t block) {
    const Caller caller = PatientCaller();
    const BlockPath path = MadeUpPath(prompt, block);
    const SegmentKey key = {path, path.range.begin, path.anchor, {0, parts_, 0, 1}};
    const SharedPendingWrite pending_write = Must(store_->BeginWrite(caller, key, terms_));
    for (uint32_t layer = 0; layer < parts_; ++layer) {
      const StoredBlob blob = StoredBlob::Frame({layer, layer + 1, 0, 1}, kFrameBytes);
      const std::shared_ptr<Blob> frame = Must(SyncWait(store_->Reserve(caller, *pending_write, blob)));
      std::ranges::copy(path.placement_key, frame->bytes().begin());
      Must(store_->Append(pending_write, blob, frame));
    }
  }

 private:
  CacheStore* store_;
  uint32_t parts_;
  std::shared_ptr<const WriteTerms> terms_;
};

}  // namespace kvtrie::test
