// A byte stream through a ring of slots in each direction, which only its two ends can reach.
#pragma once

#include "common/transport/byte_stream.h"
#include "common/transport/packet.h"

namespace kvtrie {

// Both ends derive it from the kind of traffic.
struct RingShape {
  static constexpr uint32_t kSlots = 4;

  size_t to_node = 0;  // The bytes of a slot.
  size_t to_client = 0;

  // A node copies a small slot out while the next is being filled, and both stay in the CPU's cache.
  static RingShape For(v1::Traffic traffic) {
    constexpr size_t kSmall = size_t{16} * 1024;
    constexpr size_t kUpload = size_t{264} * 1024;
    return traffic == v1::TRAFFIC_READ ? RingShape{kSmall, kLargePacketBytes} : RingShape{kUpload, kSmall};
  }

  [[nodiscard]] size_t bytes() const { return kSlots * (to_node + to_client); }
};

enum class Side : uint8_t { kClient, kNode };

class RingStream : public ByteStream {
 public:
  Result<size_t> Write(std::span<const ByteSpan> pieces) final;
  Result<size_t> Read(std::span<uint8_t> into) final;
  ByteSpan Peek() final { return unread_; }
  void Consume(size_t bytes) final;
  [[nodiscard]] size_t write_bytes() const final { return out_.size() / RingShape::kSlots; }

 protected:
  // `memory` has the shape's bytes. `socket` is the connection that the ring takes the place of.
  RingStream(std::unique_ptr<ByteStream> socket, std::span<uint8_t> memory, RingShape shape, Side side);

  // Slots are numbered from zero in each direction, and go in order. A slot is never empty.
  virtual Result<bool> CanFill(uint32_t slot) = 0;
  virtual Status Publish(uint32_t slot, size_t bytes) = 0;
  virtual Result<size_t> Arrived(uint32_t slot) = 0;  // Zero if it has not.
  virtual void Release(uint32_t slot) = 0;

  [[nodiscard]] std::span<uint8_t> Outgoing(uint32_t slot) const { return SlotOf(out_, slot); }
  [[nodiscard]] std::span<uint8_t> Incoming(uint32_t slot) const { return SlotOf(in_, slot); }

  // Has the other end look at the ring again.
  void WakePeer();

 private:
  static std::span<uint8_t> SlotOf(std::span<uint8_t> slots, uint32_t slot) {
    const size_t size = slots.size() / RingShape::kSlots;
    return slots.subspan(slot % RingShape::kSlots * size, size);
  }

  void DrainSocket();

  std::unique_ptr<ByteStream> socket_;
  Status socket_status_;
  const Side side_;
  std::span<uint8_t> out_;
  std::span<uint8_t> in_;
  uint32_t sent_ = 0;
  uint32_t received_ = 0;
  ByteSpan unread_;
};

}  // namespace kvtrie
