#pragma once

#include <functional>
#include <string>

#include "common/base/result.h"
#include "common/buffer/shared_bytes.h"

namespace kvtrie {

// Ordered bytes between two processes. It belongs to the event loop that made it, and no call waits. After a failure it
// can only be dropped.
class ByteStream {
 public:
  ByteStream() = default;
  ByteStream(const ByteStream&) = delete;
  ByteStream& operator=(const ByteStream&) = delete;
  virtual ~ByteStream() = default;

  // The loop calls it once a read or a write that gave zero is worth another try. It may not destroy the stream.
  void OnReady(std::function<void()> callback) { on_ready_ = std::move(callback); }

  // Each returns how many bytes it took or gave. The memory is the caller's again at once.
  virtual Result<size_t> Write(std::span<const ByteSpan> pieces) = 0;
  virtual Result<size_t> Read(std::span<uint8_t> into) = 0;

  // For a reader with a buffer of its own.
  virtual void DisableReadAhead() {}

  // What can be read where it lies. It stays there until it is consumed.
  virtual ByteSpan Peek() { return {}; }
  virtual void Consume(size_t /*bytes*/) {}

  // The mapping in which those bytes lie. Its owner keeps it mapped past the stream's end.
  [[nodiscard]] virtual SharedBytes mapping() const { return {}; }

  // The bytes of a write that stay together, for Peek.
  [[nodiscard]] virtual size_t write_bytes() const = 0;

  // For the label `lane`: tcp, shared_memory, or UCX's name for its transport.
  [[nodiscard]] virtual std::string name() const = 0;

 protected:
  void Ready() const { on_ready_(); }

 private:
  std::function<void()> on_ready_ = [] {};
};

}  // namespace kvtrie
