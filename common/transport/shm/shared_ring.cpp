#include "common/transport/shm/shared_ring.h"

#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <fstream>

#include "common/base/descriptor.h"
#include "common/frame/checksum.h"

namespace kvtrie {
namespace {

constexpr size_t kCacheLine = 64;

// What one end publishes. The other reads each number once, and checks it.
struct RingEnd {
  alignas(kCacheLine) std::atomic<uint32_t> sent;
  std::array<std::atomic<uint32_t>, RingShape::kSlots> sizes;
  alignas(kCacheLine) std::atomic<uint32_t> received;
  // Whoever wakes this end clears them.
  alignas(kCacheLine) std::atomic<uint32_t> awaits_bytes;
  std::atomic<uint32_t> awaits_slot;
};

// It starts as zeros. The slots follow.
struct SegmentHead {
  Secret secret;
  std::atomic<uint32_t> joined;
  RingEnd node;
  RingEnd client;
};

SegmentHead& HeadOf(const SharedSegment& segment) { return *static_cast<SegmentHead*>(segment.memory.get()); }

size_t BytesOfSegment(RingShape shape) { return sizeof(SegmentHead) + shape.bytes(); }

class SharedRing final : public RingStream {
 public:
  SharedRing(std::unique_ptr<ByteStream> socket, SharedSegment segment, Side side)
      : RingStream(std::move(socket),
                   {static_cast<uint8_t*>(segment.memory.get()) + sizeof(SegmentHead), segment.shape.bytes()},
                   segment.shape, side),
        segment_(std::move(segment)),
        ours_(&HeadOf(segment_).client),
        theirs_(&HeadOf(segment_).node) {
    if (side == Side::kNode) std::swap(ours_, theirs_);
  }

  [[nodiscard]] std::string name() const override { return "shared_memory"; }

  [[nodiscard]] SharedBytes mapping() const override {
    return {{static_cast<const uint8_t*>(segment_.memory.get()), BytesOfSegment(segment_.shape)}, segment_.memory};
  }

 protected:
  // Each looks again after it has asked to be woken, or it could miss what happened in between.
  Result<bool> CanFill(uint32_t slot) override {
    if (slot - theirs_->received >= RingShape::kSlots) ours_->awaits_slot = 1;
    return slot - theirs_->received < RingShape::kSlots;
  }

  Result<size_t> Arrived(uint32_t slot) override {
    if (theirs_->sent == slot) ours_->awaits_bytes = 1;
    const uint32_t waiting = theirs_->sent - slot;
    if (waiting == 0) return size_t{0};
    const size_t size = theirs_->sizes.at(slot % RingShape::kSlots);
    if (waiting > RingShape::kSlots || size == 0) return Damaged("the ring's counters are impossible");
    return size;
  }

  Status Publish(uint32_t slot, size_t bytes) override {
    ours_->sizes.at(slot % RingShape::kSlots) = static_cast<uint32_t>(bytes);
    ours_->sent = slot + 1;
    if (theirs_->awaits_bytes.exchange(0) != 0) WakePeer();
    return {};
  }

  void Release(uint32_t slot) override {
    ours_->received = slot + 1;
    // Waking it costs as much as a slot, so it gets two at a time.
    if (theirs_->sent - (slot + 1) <= RingShape::kSlots / 2 && theirs_->awaits_slot.exchange(0) != 0) WakePeer();
  }

 private:
  SharedSegment segment_;
  RingEnd* ours_;
  RingEnd* theirs_;
};

Result<SharedSegment> AttachSegment(int id, RingShape shape) {
  void* const memory = shmat(id, nullptr, 0);
  if (reinterpret_cast<intptr_t>(memory) == -1) return SystemError("attach shared memory");
  madvise(memory, BytesOfSegment(shape), MADV_DONTFORK);  // A child would keep it alive.
  return SharedSegment{id, std::shared_ptr<void>(memory, shmdt), shape};
}

}  // namespace

uint64_t MemoryDomain() {
  std::string boot;
  struct stat space{};
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot) || stat("/proc/self/ns/ipc", &space) != 0) return 0;
  return FingerprintOf(Concat(boot, ' ', space.st_ino, ' ', geteuid()));
}

Result<SharedSegment> CreateSegment(const Secret& secret, RingShape shape) {
  const int id = shmget(IPC_PRIVATE, BytesOfSegment(shape), S_IRUSR | S_IWUSR);
  if (id < 0) return SystemError("create shared memory");
  Result<SharedSegment> segment = AttachSegment(id, shape);
  shmctl(id, IPC_RMID, nullptr);  // Linux still lets the client attach it.
  if (segment.ok()) HeadOf(*segment).secret = secret;
  return segment;
}

Result<SharedSegment> JoinSegment(int id, ByteSpan secret, RingShape shape) {
  const Status foreign = {Code::kUnavailable, "the shared memory is not the ticket's"};
  shmid_ds state{};
  if (shmctl(id, IPC_STAT, &state) != 0) return SystemError("find shared memory");
  if (state.shm_segsz != BytesOfSegment(shape)) return foreign;
  Result<SharedSegment> segment = AttachSegment(id, shape);
  KVTRIE_RETURN_IF_ERROR(segment.status());
  if (!std::ranges::equal(HeadOf(*segment).secret, secret) || HeadOf(*segment).joined.exchange(1) != 0) return foreign;
  return segment;
}

std::unique_ptr<ByteStream> MakeSharedRing(std::unique_ptr<ByteStream> socket, SharedSegment segment, Side side) {
  return std::make_unique<SharedRing>(std::move(socket), std::move(segment), side);
}

}  // namespace kvtrie
