// How keys, frames and profiles travel between a client and a node.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "common/base/deadline.h"
#include "common/base/result.h"
#include "common/keys/segment_key.h"

namespace kvtrie {

struct LookupReply {
  std::vector<BlockMatch> blocks;  // One for each path.
  bool has_profile = false;
};

// As the node sent it: nothing here is checked yet.
struct FetchedFrame {
  uint64_t segment_id = 0;
  uint32_t matched_end = 0;
  Bytes bytes;
};

// Segments on their way to a node. Dropping it abandons the one that is unfinished.
class PutStream {
 public:
  PutStream() = default;
  PutStream(const PutStream&) = delete;
  PutStream& operator=(const PutStream&) = delete;
  virtual ~PutStream() = default;

  // `opens` is the key of the segment whose first frame this is, or null. False once the stream has ended.
  virtual bool Send(const SegmentKey* opens, const Part& part, ByteSpan frame) = 0;

  // Returns how many segments another writer had stored first.
  virtual Result<uint32_t> Finish() = 0;
};

// Any thread may call. Every call returns by its deadline.
class Transport {
 public:
  // A failure ends the fetch, which then returns it.
  using FrameSink = std::function<Status(FetchedFrame)>;

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual Result<LookupReply> Lookup(std::span<const BlockPath> paths, const std::optional<Digest>& profile,
                                     Deadline deadline) = 0;
  virtual Status Fetch(std::span<const BlockPath> paths, const FrameSink& sink, Deadline deadline) = 0;
  virtual std::unique_ptr<PutStream> BeginPut(Deadline deadline) = 0;
  virtual Status ReportDamage(uint64_t segment_id, Deadline deadline) = 0;
  virtual Status PutProfile(const Digest& hash, ByteSpan bytes, Deadline deadline) = 0;

  // Appends the rest of the profile to `bytes`. After a failure, `bytes` holds what arrived, to resume from.
  virtual Status FetchProfile(const Digest& hash, Bytes& bytes, Deadline deadline) = 0;
};

}  // namespace kvtrie
