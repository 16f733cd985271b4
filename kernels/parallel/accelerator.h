// The codecs on a GPU, as code that knows nothing of CUDA sees them. docs/gpu.md describes them.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "common/buffer/shared_bytes.h"
#include "kernels/codecs/codec.h"
#include "kernels/parallel/collective.h"

namespace kvtrie {

// How many calls that code may have work on one GPU at once.
inline constexpr size_t kMostLanes = 4;

enum class Direction : uint8_t { kEncode, kDecode };

// Urgent work, which a request waits for, gets a lane first and runs ahead of the engine's. All decoding is urgent.
enum class Urgency : uint8_t { kUsual, kUrgent };

// A job's status is kInvalidArgument for KV that the codec cannot hold, kDamaged or kIncompatible for a payload that it
// cannot read, kExhausted for what does not fit the memory, and kUnavailable if the GPU or another rank has failed.
struct EncodeJob {
  KvSlice slice;
  Bytes out;  // The payload is appended.
  Status status;
  Urgency urgency = Urgency::kUsual;

  // With these, the accelerator may leave `out` as it is and give `pinned`: a copy of `out`, the payload, and then this
  // many bytes of room. That may outlive the accelerator.
  size_t seal_bytes = 0;
  WritableBytes pinned;
};

struct DecodeJob {
  CodecSpec codec;
  KvSlice slice;  // Only the heads that the rank holds are written.
  uint32_t stop = 0;
  ByteSpan payload;
  Status status;
  Bytes expanded;  // A team may point `payload` at this copy, which it has changed for the kernels.

  // In place of `payload`: one that has adopted this job, and has ended. Not for a team.
  const Upload* upload = nullptr;
};

// Keeps a profile on the GPU. It must end before its accelerator does.
using Prepared = std::shared_ptr<const void>;

// The work that a stream had been given at one moment. Any thread may wait.
class Fence {
 public:
  Fence() = default;
  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;
  virtual ~Fence() = default;

  [[nodiscard]] virtual Status Wait(Deadline deadline) const = 0;
};

// A payload that one rank of a team has, and all are to decode.
struct TeamPayload {
  uint32_t rank = 0;
  uint32_t size = 0;
  Bytes parsed;    // By Team::Parse, on that rank.
  ByteSpan bytes;  // On that rank's host. Pinned ones cross fastest.
};

// Where payloads lie on the GPU, for as long as this lives. It must end before its team does.
using Gathered = std::shared_ptr<const std::vector<std::span<uint8_t>>>;

// A frame's DMA from a connection's ring to the GPU. It may be dropped at any time, but used only while its accelerator
// lasts.
class Upload : public Fence {
 public:
  // Reads what the kernels must know of the job's payload, which lies in the frame. False if they cannot decode it.
  virtual bool Adopt(DecodeJob job) = 0;

  // That payload, once the DMA has ended.
  [[nodiscard]] virtual Result<Bytes> Download() const = 0;
};

// The ranks of a Collective, coding together. All make the same calls, with the same jobs, in the same order, one at a
// time, but any thread may call Parse and Decode, which need no other rank. What fails on one rank keeps no other
// waiting.
class Team {
 public:
  Team() = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  virtual ~Team() = default;

  [[nodiscard]] virtual uint32_t rank() const = 0;
  [[nodiscard]] virtual uint32_t width() const = 0;

  // Why the collective has failed, if it has.
  [[nodiscard]] virtual Status status() const = 0;

  // Waits for the work of all the GPU's streams. If that outlasts the timeout, the team breaks up.
  virtual void AwaitDevice() = 0;

  // What each rank said. It fails only if the collective has.
  virtual Result<std::vector<Bytes>> Exchange(ByteSpan own) = 0;

  // For the codec predictive, which must be prepared. Each rank transforms the heads that it writes, and finishes a
  // share of the frames. All get every result, which is kIncompatible if their profiles differ. Once `until` has passed
  // on any rank, no batch but the first begins. The jobs that are put off, for that or while gathered payloads take the
  // room, get kDeadlineExceeded.
  virtual void Encode(const CodecSpec& codec, std::span<EncodeJob> jobs, Deadline until) = 0;

  // What all ranks must know of a payload before they decode it. It sets the job's status, and may replace its payload.
  [[nodiscard]] virtual Bytes Parse(DecodeJob& job) const = 0;

  // Brings as many of the first payloads to every rank's GPU as there is room for, which may be none while earlier ones
  // are kept. It fails with kExhausted if the first will never fit, and otherwise only if the collective has.
  virtual Result<Gathered> Gather(std::span<const TeamPayload> payloads) = 0;

  // As in Accelerator, with a job for each gathered payload. It decodes those whose status is ok.
  virtual void Decode(std::span<DecodeJob> jobs, std::span<const TeamPayload> payloads, const Gathered& gathered,
                      Deadline deadline) const = 0;
};

// One GPU, for one rank of one model. Any thread may call. The calls that code return when the GPU is done with the
// views. None changes the thread's current device.
class Accelerator {
 public:
  Accelerator() = default;
  Accelerator(const Accelerator&) = delete;
  Accelerator& operator=(const Accelerator&) = delete;
  virtual ~Accelerator() = default;

  // Fails unless the view's planes lie on this GPU. A kernel that strayed from it would end the whole process's work.
  [[nodiscard]] virtual Status Check(const KvView& view) const = 0;

  virtual Result<std::shared_ptr<const Fence>> Mark(void* stream) = 0;

  // Loads what the codec needs, which a first job would otherwise wait for. With a deadline that has passed, it only
  // looks. It fails with kExhausted for a codec that has no kernels for this model, or whose profile does not fit.
  virtual Result<Prepared> Prepare(const CodecSpec& codec, Direction direction, Deadline deadline) = 0;

  // A payload that lies there reaches the GPU with no copy on the host. It and its buffers may outlive the accelerator.
  [[nodiscard]] virtual std::shared_ptr<FrameMemory> fetch_memory() const = 0;

  // The rank must write all heads of each slice.
  virtual void Encode(const CodecSpec& codec, std::span<EncodeJob> jobs, Deadline deadline) = 0;
  virtual void Decode(std::span<DecodeJob> jobs, Deadline deadline) = 0;

  // It waits until the deadline for the others. Later, no rank waits longer than `timeout` for them. The team must end
  // before this does.
  virtual Result<std::unique_ptr<Team>> Join(std::shared_ptr<Collective> collective, Deadline deadline,
                                             Clock::duration timeout) = 0;
};

struct AcceleratorOptions {
  int ordinal = 0;
  uint64_t memory = 0;  // The most that it allocates on the GPU. A collective's own buffers come on top.
  Geometry geometry;
  std::vector<Part> held;
  std::vector<Part> written;          // A head that several ranks hold counts once.
  std::function<void()> on_eviction;  // Any thread may call it, when a profile has made room for another.

  // Whether it takes the memory for these when it opens. Otherwise it tries to when they are first needed.
  bool expects_profiles = true;
  bool expects_team = false;
  std::function<void(const std::string&)> warn;  // Of what it opens without.
};

// What the shared library with the kernels offers. It must be of the same release as its caller.
struct GpuLibrary {
  static constexpr const char* kEntry = "KvtrieGpuLibrary";

  std::string_view release;
  Result<std::unique_ptr<Accelerator>> (*open)(AcceleratorOptions options) = nullptr;

  // Null if it was built without NCCL.
  Result<Bytes> (*new_team_id)() = nullptr;
  Result<std::shared_ptr<Collective>> (*connect)(ByteSpan team_id, int ordinal, uint32_t rank, uint32_t width,
                                                 Deadline deadline) = nullptr;
};

}  // namespace kvtrie

extern "C" [[gnu::visibility("default")]] const kvtrie::GpuLibrary* KvtrieGpuLibrary();
