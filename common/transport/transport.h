// How frames travel between a client and one node. Everything else goes by the node's Channel.
#pragma once

#include <functional>
#include <memory>
#include <stop_token>

#include "common/async/signal.h"
#include "common/buffer/shared_bytes.h"
#include "kvtrie/v1/cache.pb.h"

namespace kvtrie {

// As the node sent it: nothing here is checked yet.
struct FetchedFrame {
  uint32_t path = 0;
  uint64_t segment_id = 0;
  uint32_t matched_end = 0;
  SharedBytes bytes;                        // Empty from a node that is only waiting for a hand-off,
  std::chrono::milliseconds next_within{};  // which will speak again within this.
};

inline FetchedFrame FetchedFrameOf(const v1::FetchedFrame& header) {
  constexpr uint32_t kLongestSilence = 1000;
  return {header.path(),
          header.segment_id(),
          header.matched_end(),
          {},
          std::chrono::milliseconds(std::min(header.next_milliseconds(), kLongestSilence))};
}

// Segments on their way to a node. No call waits, and one task calls at a time. Dropping it before it has ended fails
// the write.
class PutStream {
 public:
  struct Progress {
    uint64_t written = 0;  // Bytes that have left.
    uint64_t backlog = 0;  // And those that have not.
    std::optional<Result<v1::PutResponse>> ending;
  };

  PutStream() = default;
  PutStream(const PutStream&) = delete;
  PutStream& operator=(const PutStream&) = delete;
  virtual ~PutStream() = default;

  // `header` has no data. `frame` is the one that it announces, if any, and must have an owner.
  virtual void Send(v1::PutRequest header, SharedBytes frame) = 0;

  // Says that nothing follows. The node then answers, unless it has refused already.
  virtual void Close() = 0;

  virtual Progress progress() = 0;
};

struct PutOptions {
  Deadline deadline;
  bool hand_off = false;
  Deadline connect_by = Deadline::max();  // After this it takes whatever way is open.
  std::shared_ptr<Signal> changed;        // Notified as the progress changes.
};

// Any thread may call. A task may go on on another event loop than it called from.
class Transport {
 public:
  // How frames are to reach a GPU. It is empty for a reader on the host.
  struct Staging {
    std::shared_ptr<FrameMemory> memory;
    bool uploads = false;  // Of the frames that lie in a ring.
  };

  struct FrameSink {
    std::function<Task<Status>(FetchedFrame&)> take;  // A failure ends the fetch, which then returns it.
    Staging staging;
  };

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  // It returns by its deadline. After a stop it returns at once, with kUnavailable, whatever state the node is in.
  virtual Task<Status> Fetch(const v1::FetchRequest& request, const FrameSink& sink, Deadline deadline,
                             const std::stop_token& stop) = 0;

  // Begins to connect, so that a put to many nodes waits for all of them at once.
  virtual void PreparePut(const PutOptions& /*options*/) {}

  virtual Task<std::unique_ptr<PutStream>> BeginPut(const PutOptions& options) = 0;
};

}  // namespace kvtrie
