#include "common/transport/shm/shared_pipe.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <system_error>

#include "common/base/copy.h"
#include "common/frame/checksum.h"

namespace kvtrie {
namespace {

constexpr uint32_t kSlots = 4;
constexpr size_t kCacheLine = 64;

// A peer that is killed rings no bell, so a sleeper looks for it: soon at first, and then less often.
constexpr auto kFirstNap = std::chrono::milliseconds(10);
constexpr auto kLongestNap = std::chrono::milliseconds(500);

enum class Presence : uint8_t { kExpected, kHere, kLeft };

struct alignas(kCacheLine) Slot {
  std::atomic<uint32_t> head_size;
  std::atomic<uint32_t> body_size;
  std::array<uint8_t, kMaxHeadBytes> head;
};

// What one end publishes. The other reads each number once, and checks it.
struct PipeEnd {
  alignas(kCacheLine) std::atomic<uint32_t> sent;
  alignas(kCacheLine) std::atomic<uint32_t> received;
  alignas(kCacheLine) std::atomic<uint32_t> asleep;  // A futex, which whoever wakes this end clears.
  std::atomic<Presence> presence;
  std::array<Slot, kSlots> slots;
};

// It starts as zeros, and its pages take memory only once they are used.
struct SharedSegment {
  Secret secret;
  PipeEnd node;
  PipeEnd client;
  alignas(kCacheLine) std::array<uint8_t, kSlots * kMaxBodyBytes> from_node;
  alignas(kCacheLine) std::array<uint8_t, kSlots * kMaxUploadBytes> from_client;
};

Status SystemFailure(std::string_view action) {
  return Error(Code::kUnavailable, "cannot ", action, " shared memory: ", std::generic_category().message(errno));
}

void Wake(PipeEnd& end) {
  if (end.asleep.load() != 0 && end.asleep.exchange(0) != 0) syscall(SYS_futex, &end.asleep, FUTEX_WAKE, 1);
}

class SharedPipe final : public Pipe {
 public:
  SharedPipe(int id, SharedSegment* segment, bool is_node)
      : id_(id),
        segment_(segment),
        ours_(is_node ? &segment->node : &segment->client),
        theirs_(is_node ? &segment->client : &segment->node),
        out_(segment->from_node),
        in_(segment->from_client) {
    if (!is_node) std::swap(out_, in_);
    ours_->presence = Presence::kHere;
  }

  ~SharedPipe() override {
    ours_->presence = Presence::kLeft;
    Wake(*theirs_);
    shmdt(segment_);
  }

  Status Send(ByteSpan head, ByteSpan body, const Wait& wait) override {
    const std::span<uint8_t> room = BodyOf(out_, sent_);
    if (head.size() > kMaxHeadBytes || body.size() > room.size()) return Invalid("a message is too large for its pipe");
    if (theirs_->presence == Presence::kLeft) return Gone();
    KVTRIE_RETURN_IF_ERROR(Await([this] { return sent_ - theirs_->received < kSlots; }, wait));
    Slot& slot = ours_->slots[sent_ % kSlots];
    CopyBytes(body, room.data());
    CopyBytes(head, slot.head.data());
    slot.head_size.store(static_cast<uint32_t>(head.size()), std::memory_order_relaxed);
    slot.body_size.store(static_cast<uint32_t>(body.size()), std::memory_order_relaxed);
    ours_->sent = ++sent_;
    Wake(*theirs_);
    return {};
  }

  Status Receive(const Handler& handler, const Wait& wait) override {
    for (bool more = true; more;) {
      KVTRIE_RETURN_IF_ERROR(Await([this] { return theirs_->sent != received_; }, wait));
      if (theirs_->sent - received_ > kSlots) return Damaged("more messages are waiting than the pipe holds");
      const Slot& slot = theirs_->slots[received_ % kSlots];
      const ByteSpan room = BodyOf(in_, received_);
      const uint32_t head_size = slot.head_size.load(std::memory_order_relaxed);
      const uint32_t body_size = slot.body_size.load(std::memory_order_relaxed);
      if (head_size > kMaxHeadBytes || body_size > room.size()) return Damaged("a message overruns its slot");
      const auto head = slot.head;
      more = handler(ByteSpan(head).first(head_size), room.first(body_size));
      ours_->received = ++received_;
      Wake(*theirs_);
      if (more) KVTRIE_RETURN_IF_ERROR(wait.Check());  // A peer that keeps up never lets Await look.
    }
    return {};
  }

  bool Quiet() override { return theirs_->sent == received_ && !PeerIsGone(); }
  [[nodiscard]] std::string lane() const override { return "shared_memory"; }

 private:
  static Status Gone() { return {Code::kUnavailable, "the other end of the shared memory has gone"}; }

  static std::span<uint8_t> BodyOf(std::span<uint8_t> bodies, uint32_t message) {
    const size_t size = bodies.size() / kSlots;
    return bodies.subspan(message % kSlots * size, size);
  }

  [[nodiscard]] bool PeerIsGone() const {
    const Presence presence = theirs_->presence;
    if (presence != Presence::kHere) return presence == Presence::kLeft;
    shmid_ds state{};
    return shmctl(id_, IPC_STAT, &state) != 0 || state.shm_nattch < 2;
  }

  template <typename Ready>
  Status Await(const Ready& ready, const Wait& wait) {
    if (ready()) return {};
    for (const Deadline end = After(kPollTime); !Passed(end) && YieldBetweenPolls();) {
      if (ready()) return {};
    }
    const std::stop_callback wake(wait.stop, [this] { Wake(*ours_); });
    for (Clock::duration nap = kFirstNap;; nap = std::min<Clock::duration>(2 * nap, kLongestNap)) {
      ours_->asleep = 1;
      const Status ending = PeerIsGone() ? Gone() : wait.Check();
      if (const bool done = ready(); done || !ending.ok()) {
        ours_->asleep = 0;
        return done ? Status() : ending;
      }
      const std::chrono::nanoseconds left = std::clamp(wait.deadline - Clock::now(), Clock::duration::zero(), nap);
      const timespec timeout = {.tv_sec = 0, .tv_nsec = left.count()};
      syscall(SYS_futex, &ours_->asleep, FUTEX_WAIT, 1, &timeout);
    }
  }

  int id_;
  SharedSegment* segment_;
  PipeEnd* ours_;
  PipeEnd* theirs_;
  std::span<uint8_t> out_;
  std::span<uint8_t> in_;
  uint32_t sent_ = 0;
  uint32_t received_ = 0;
};

Result<SharedSegment*> Attach(int id) {
  void* const memory = shmat(id, nullptr, 0);
  if (reinterpret_cast<intptr_t>(memory) == -1) return SystemFailure("attach");
  // A child's attachment would hide its parent's death.
  madvise(memory, sizeof(SharedSegment), MADV_DONTFORK);
  return static_cast<SharedSegment*>(memory);
}

}  // namespace

uint64_t MemoryDomain() {
  std::string boot;
  struct stat space{};
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot) || stat("/proc/self/ns/ipc", &space) != 0) return 0;
  return FingerprintOf(Concat(boot, ' ', space.st_ino, ' ', geteuid()));
}

Result<SharedOffer> OfferSharedPipe(const Secret& secret) {
  const int id = shmget(IPC_PRIVATE, sizeof(SharedSegment), S_IRUSR | S_IWUSR);
  if (id < 0) return SystemFailure("create");
  const Result<SharedSegment*> segment = Attach(id);
  shmctl(id, IPC_RMID, nullptr);  // Linux still lets the client attach it.
  KVTRIE_RETURN_IF_ERROR(segment.status());
  (*segment)->secret = secret;
  return SharedOffer{std::make_unique<SharedPipe>(id, *segment, true), id};
}

Result<std::unique_ptr<Pipe>> JoinSharedPipe(int segment, ByteSpan secret) {
  const Status foreign = {Code::kUnavailable, "the shared memory is not the ticket's"};
  shmid_ds state{};
  if (shmctl(segment, IPC_STAT, &state) != 0) return SystemFailure("find");
  if (state.shm_segsz != sizeof(SharedSegment)) return foreign;
  const Result<SharedSegment*> memory = Attach(segment);
  KVTRIE_RETURN_IF_ERROR(memory.status());
  Presence expected = Presence::kExpected;
  if (!std::ranges::equal((*memory)->secret, secret) ||
      !(*memory)->client.presence.compare_exchange_strong(expected, Presence::kHere)) {
    shmdt(*memory);
    return foreign;
  }
  return std::unique_ptr<Pipe>(std::make_unique<SharedPipe>(segment, *memory, false));
}

}  // namespace kvtrie
