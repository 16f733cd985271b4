// How frames travel between a client and one node. Everything else goes by the node's Channel.
#pragma once

#include <functional>
#include <memory>
#include <stop_token>

#include "common/base/bytes.h"
#include "common/base/deadline.h"
#include "common/base/result.h"
#include "kvtrie/v1/cache.pb.h"

namespace kvtrie {

// As the node sent it: nothing here is checked yet.
struct FetchedFrame {
  uint32_t path = 0;
  uint64_t segment_id = 0;
  uint32_t matched_end = 0;
  ByteSpan bytes;  // The transport's own, for as long as the sink runs. Empty from a node that is only waiting.
};

// Segments on their way to a node, from one thread. Dropping it before Finish fails the write.
class PutStream {
 public:
  PutStream() = default;
  PutStream(const PutStream&) = delete;
  PutStream& operator=(const PutStream&) = delete;
  virtual ~PutStream() = default;

  // `header` has no data. `frame` is the one that it announces, if any, and is free again on return. The message
  // reaches the node without a further call. False once the stream has ended; Finish then says why.
  virtual bool Send(const v1::PutRequest& header, ByteSpan frame) = 0;

  // Says that nothing follows, and does not wait. The streams to several nodes then finish side by side.
  virtual void Close() = 0;

  // Closes it if that has not been done, and waits for the node's answer.
  virtual Result<v1::PutResponse> Finish() = 0;
};

// Any thread may call. Every call returns by its deadline, and touches none of the caller's memory afterwards.
class Transport {
 public:
  // It runs on the thread that called Fetch. A failure ends the fetch, which then returns it.
  using FrameSink = std::function<Status(const FetchedFrame&)>;

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  // After a stop it returns at once, with kUnavailable, whatever state the node is in.
  virtual Status Fetch(const v1::FetchRequest& request, const FrameSink& sink, Deadline deadline,
                       const std::stop_token& stop) = 0;

  // The stream ends with kDeadlineExceeded if the node takes no bytes, or gives no answer, for `timeout`.
  virtual std::unique_ptr<PutStream> BeginPut(Deadline deadline, Clock::duration timeout) = 0;
};

}  // namespace kvtrie
