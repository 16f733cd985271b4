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

  // Unless the terms name another, its blocks have a time to live of a day, since having one takes the most memory.
  MadeUpWriter(CacheStore& store, uint32_t parts, uint32_t frame_bytes = kFrameBytes, WriteTerms terms = {})
      : store_(&store), parts_(parts), frame_bytes_(frame_bytes) {
    if (!terms.label) terms.label = ModelLabel::Of({});
    terms.ttl = terms.ttl.value_or(std::chrono::hours(24));
    terms_ = std::make_shared<const WriteTerms>(std::move(terms));
  }

  void Write(uint64_t prompt, uint32_t block) { Must(TryWrite(prompt, block)); }

  // Each frame repeats the block's placement key.
  Status TryWrite(uint64_t prompt, uint32_t block) {
    const Caller caller = PatientCaller();
    const BlockPath path = MadeUpPath(prompt, block);
    const SegmentKey key = {path, path.range.begin, path.anchor, {0, parts_, 0, 1}};
    const SharedPendingWrite pending_write = Must(store_->BeginWrite(caller, key, terms_));
    for (uint32_t layer = 0; layer < parts_; ++layer) {
      const StoredBlob blob = StoredBlob::Frame({layer, layer + 1, 0, 1}, frame_bytes_);
      const Result<std::shared_ptr<Blob>> frame = SyncWait(store_->Reserve(caller, *pending_write, blob));
      if (!frame.ok()) {
        store_->Abandon(caller, {&pending_write, 1});
        return frame.status();
      }
      const std::span<uint8_t> bytes = (*frame)->bytes();
      std::ranges::copy(path.placement_key, bytes.begin());
      for (size_t done = kFrameBytes; done < bytes.size(); done *= 2)
        std::memcpy(&bytes[done], bytes.data(), std::min(done, bytes.size() - done));
      Must(store_->Append(pending_write, blob, *frame));
    }
    return {};
  }

 private:
  CacheStore* store_;
  uint32_t parts_;
  uint32_t frame_bytes_;
  std::shared_ptr<const WriteTerms> terms_;
};

// Whether all frames of a prompt's first block are read. It throws for wrong bytes.
inline bool ReadsWhole(CacheStore& store, uint64_t prompt) {
  const BlockPath path = MadeUpPath(prompt, 0);
  const std::vector<Delivery> segments = store.Resolve(PatientCaller(), {&path, 1}, nullptr);
  const Result<std::vector<Delivery>> frames =
      segments.empty() ? Error(Code::kNotFound, "") : store.FramesOf(segments[0]);
  return frames.ok() && std::ranges::all_of(*frames, [&](const Delivery& frame) {
           const Result<SharedBlob> read = store.Read(PatientCaller(), frame.segment, frame.blob);
           if (!read.ok()) return false;
           const ByteSpan bytes = (*read)->bytes();
           if (!std::ranges::equal(bytes.first(sizeof(Link)), path.placement_key) ||
               std::memcmp(bytes.data(), bytes.data() + sizeof(Link), bytes.size() - sizeof(Link)) != 0)
             throw std::runtime_error("a frame has wrong bytes");
           return true;
         });
}

}  // namespace kvtrie::test
