// A ring over RDMA. Each connection has a worker and registered memory of its own, so the only key that a peer gets is
// that of its own ring. Slots go as active messages by rendezvous, all of them at once.
#pragma once

#include "common/transport/ring_stream.h"
#include "common/transport/ucx/options.h"

namespace kvtrie {

// What UCX allocates for a worker, beside the ring.
inline constexpr uint64_t kUcxWorkerBytes = 6 * kMiB;

// One end, before and after it knows the other. One thread calls at a time.
class UcxEndpoint {
 public:
  // It may block for a moment.
  static Result<std::shared_ptr<UcxEndpoint>> Open(const UcxOptions& options, RingShape shape);

  UcxEndpoint() = default;
  UcxEndpoint(const UcxEndpoint&) = delete;
  UcxEndpoint& operator=(const UcxEndpoint&) = delete;
  virtual ~UcxEndpoint() = default;

  [[nodiscard]] virtual std::string address() const = 0;
  virtual Status Connect(const std::string& peer) = 0;
};

// On the calling event loop. The endpoint must be connected.
Result<std::unique_ptr<ByteStream>> MakeUcxRing(std::unique_ptr<ByteStream> socket,
                                                std::shared_ptr<UcxEndpoint> endpoint, Side side);

// Fails unless two endpoints can be opened here, and can reach each other.
Status CheckRdma(const UcxOptions& options);

}  // namespace kvtrie
