#pragma once

#include <memory>

#include "common/base/bytes.h"

namespace kvtrie {

class FrameMemory;
class Upload;

// Bytes that pass between threads and transfers without being copied.
struct SharedBytes {
  ByteSpan span;
  std::shared_ptr<const void> owner;  // Null for bytes that last only for the call that they are passed to.
  bool borrowed = false;              // They lie in a connection's ring, and hold that connection up.
  std::shared_ptr<Upload> upload;     // Their copy to a GPU, which counts only if it ends while they are borrowed.

  // Whoever waits, or keeps them past a call, does this first. It copies only what is borrowed or has no owner.
  // Given `memory` that has room, it leaves the bytes there.
  void Keep(FrameMemory* memory = nullptr);
};

// The same, while they are being filled.
struct WritableBytes {
  std::span<uint8_t> span;
  std::shared_ptr<const void> owner;

  [[nodiscard]] SharedBytes Share() && { return {span, std::move(owner)}; }
};

// Where a reader on a GPU wants its frames. Any thread may call, at any time, and no call waits for room.
class FrameMemory {
 public:
  FrameMemory() = default;
  FrameMemory(const FrameMemory&) = delete;
  FrameMemory& operator=(const FrameMemory&) = delete;
  virtual ~FrameMemory() = default;

  // Pinned memory. It has no owner if there is no room.
  virtual WritableBytes Take(size_t bytes) = 0;
  [[nodiscard]] virtual bool Holds(ByteSpan bytes) const = 0;

  // Begins the DMA of a frame that lies in `ring`, which is a whole mapping. Null if it cannot.
  virtual std::shared_ptr<Upload> BeginUpload(ByteSpan frame, const SharedBytes& ring) = 0;
};

}  // namespace kvtrie
