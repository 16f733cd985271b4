#pragma once

#include <span>
#include <vector>

#include "client/core/frame_encoder.h"
#include "common/base/deadline.h"

namespace kvtrie {

struct FrameOrder {
  const FrameEncoder* encoder = nullptr;
  const KeyChain* keys = nullptr;
  TokenRange range;
  Part part;
};

// Makes many frames of one put at once, as a GPU must to be fast.
class BatchEncoder {
 public:
  struct Made {
    Part part;
    Bytes frame;
  };

  // The frames whose parts tile an order's.
  using Filled = Result<std::vector<Made>>;

  BatchEncoder() = default;
  BatchEncoder(const BatchEncoder&) = delete;
  BatchEncoder& operator=(const BatchEncoder&) = delete;
  virtual ~BatchEncoder() = default;

  // The raw bytes that a batch should have.
  [[nodiscard]] virtual uint64_t batch_bytes() const = 0;

  // If not, only the put's own thread may call.
  [[nodiscard]] virtual bool concurrent() const = 0;

  virtual std::vector<Filled> Encode(std::span<const FrameOrder> orders, Deadline deadline) = 0;
};

}  // namespace kvtrie
