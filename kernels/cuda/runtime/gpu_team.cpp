#include "kernels/cuda/runtime/gpu_team.h"

#include <future>
#include <thread>

#include "kernels/cuda/runtime/batches.h"
#include "kernels/cuda/runtime/context.h"
#include "kernels/cuda/runtime/decoding.h"
#include "kernels/cuda/runtime/encoding.h"

namespace kvtrie::cuda {
namespace {

// What each rank sends first of a message. Most end there.
constexpr size_t kFirstPieceBytes = 512;

struct Said {
  Code code = Code::kOk;
  uint32_t job = 0;
  uint32_t bytes = 0;
};

// What a rank says before each batch of frames.
struct Offer {
  Digest profile{};
  Quality quality = Quality::kExact;
  bool puts_off = false;
  uint32_t frames = 0;
};

Status FailedOn(size_t rank, Code code) {
  return code == Code::kInvalidArgument ? Refused() : Error(code, "rank ", rank, " failed with ", CodeName(code));
}

// Every branch that leads to a collective depends only on what all ranks know.
class GpuTeam final : public Team {
 public:
  explicit GpuTeam(TeamParts parts) : parts_(std::move(parts)) {}
  GpuTeam(const GpuTeam&) = delete;
  GpuTeam& operator=(const GpuTeam&) = delete;

  ~GpuTeam() override {
    const DeviceScope scope(parts_.rank->ordinal);
    parts_.collective.reset();
    parts_.lane.reset();
  }

  [[nodiscard]] uint32_t rank() const override { return parts_.collective->rank(); }
  [[nodiscard]] uint32_t width() const override { return parts_.collective->width(); }
  [[nodiscard]] Status status() const override { return broken_; }

  Status Meet(Deadline deadline) {
    const Clock::duration timeout = std::exchange(parts_.timeout, deadline - Clock::now());
    const Result<uint64_t> pinned = Least(parts_.lane->scratch().pinned.size());
    KVTRIE_RETURN_IF_ERROR(pinned.status());
    least_pinned_ = *pinned;
    const Result<uint64_t> room = Least(RoomToGather());
    KVTRIE_RETURN_IF_ERROR(room.status());
    most_gathered_ = *room;
    KVTRIE_RETURN_IF_ERROR(WarmUp());
    parts_.timeout = timeout;
    return {};
  }

  // CUDA has no such wait with a deadline, so a thread of its own waits, and may be left behind.
  void AwaitDevice() override {
    std::packaged_task<void()> wait([ordinal = parts_.rank->ordinal] {
      const DeviceScope scope(ordinal);
      if (scope.status().ok()) cudaDeviceSynchronize();  // A failed GPU fails the first collective.
    });
    const std::future<void> idle = wait.get_future();
    std::thread waiter(std::move(wait));
    if (idle.wait_for(parts_.timeout) == std::future_status::ready) {
      waiter.join();
    } else {
      waiter.detach();
      broken_ = Error(Code::kUnavailable, "the GPU's other streams did not finish in time for a step");
    }
  }

  Result<std::vector<Bytes>> Exchange(ByteSpan own) override {
    const DeviceScope scope(parts_.rank->ordinal);
    Bytes message;
    AppendField(message, uint64_t{own.size()});
    AppendBytes(message, own);
    std::vector<Bytes> heard(width());
    KVTRIE_RETURN_IF_ERROR(ExchangePiece(message, 0, kFirstPieceBytes, heard));
    std::vector<uint64_t> sizes(width());
    std::ranges::transform(heard, sizes.begin(), [](const Bytes& one) { return FieldReader(one).Read<uint64_t>(); });
    const size_t longest = sizeof(uint64_t) + std::ranges::max(sizes);
    for (size_t at = kFirstPieceBytes; at < longest; at = heard.front().size())
      KVTRIE_RETURN_IF_ERROR(ExchangePiece(message, at, std::min(longest - at, least_pinned_ / 2 / width()), heard));
    for (size_t other = 0; other < width(); ++other) {
      heard[other].erase(heard[other].begin(), heard[other].begin() + sizeof(uint64_t));
      heard[other].resize(sizes[other]);
    }
    return heard;
  }

  void Encode(const CodecSpec& codec, std::span<EncodeJob> jobs, Deadline until) override {
    const DeviceScope scope(parts_.rank->ordinal);
    const Result<std::shared_ptr<const LoadedProfile>> profile = Loaded(codec);
    Runs<EncodeJob> runs;
    for (EncodeJob& job : jobs) runs[BatchKey(codec, job.slice.part)].push_back(&job);
    Deadline may_begin_until = Deadline::max();
    Status status;
    for (const auto& [key, run] : runs) {
      const Result<const SpanWeights*> span =
          profile.ok() ? (*profile)->SpanOf(run.front()->slice.part) : profile.status();
      for (EncodeBatch left = {&codec, span.ok() ? *span : nullptr, run}; !left.jobs.empty();) {
        if (status.code() != Code::kDeadlineExceeded) status = EncodeSome(left, std::exchange(may_begin_until, until));
        if (status.ok()) continue;
        for (EncodeJob* job : std::exchange(left.jobs, {})) job->status = status;
      }
    }
  }

  [[nodiscard]] Bytes Parse(DecodeJob& job) const override {
    Decoding decoding = ParseJob(job);
    if (!decoding.head.bytes.empty()) {
      AppendBytes(decoding.head.bytes, job.payload.subspan(decoding.head.replaces));
      job.payload = job.expanded = std::move(decoding.head.bytes);
    }
    const ByteSpan levels = BytesOf(std::span(decoding.frame.levels));
    return {levels.begin(), levels.end()};
  }

  Result<Gathered> Gather(std::span<const TeamPayload> payloads) override {
    const DeviceScope scope(parts_.rank->ordinal);
    if (RoundUp(payloads.front().size, sizeof(uint64_t)) > most_gathered_)
      return Error(Code::kExhausted, "a frame is too large for the team's share of gpu_memory");
    ReclaimGathered();
    const Result<uint64_t> room = Least(RoomToGather());
    KVTRIE_RETURN_IF_ERROR(room.status());
    std::vector<size_t> offsets;
    std::vector<size_t> given(width());
    for (const TeamPayload& payload : payloads) {
      const size_t end = given[payload.rank] + RoundUp(payload.size, sizeof(uint64_t));
      if (end > *room) break;
      offsets.push_back(std::exchange(given[payload.rank], end));
    }
    const auto places = std::make_shared<std::vector<std::span<uint8_t>>>();
    if (offsets.empty()) return {places};

    const size_t bytes = std::ranges::max(given);
    Queue queue = JointQueue();
    auto* const all = queue.Take<uint8_t>(bytes * width());
    for (const TeamPayload& payload : payloads.first(offsets.size())) {
      uint8_t* const place = all + payload.rank * bytes + offsets[places->size()];
      places->emplace_back(place, payload.size);
      if (payload.rank == rank()) queue.Copy(place, payload.bytes.data(), payload.size, cudaMemcpyHostToDevice);
    }
    GatherBytes(queue, all, bytes);
    // No kernel may write from bytes that a collective left half gathered.
    KVTRIE_RETURN_IF_ERROR(broken_ = queue.Finish());
    gathered_.emplace_back(places, gathered_bytes() + queue.level().device);
    return {places};
  }

  void Decode(std::span<DecodeJob> jobs, std::span<const TeamPayload> payloads, const Gathered& gathered,
              Deadline deadline) const override {
    std::vector<Decoding> decodings(jobs.size());
    for (size_t index = 0; index < jobs.size(); ++index) {
      const Bytes& parsed = payloads[index].parsed;
      const auto groups = static_cast<uint32_t>(parsed.size() / sizeof(predictive::LevelCounts));
      DecodeJob& job = jobs[index];
      decodings[index] = {&job, {job.slice, job.stop, (*gathered)[index]}};
      decodings[index].frame.levels = FieldReader(parsed).ReadArray<predictive::LevelCounts>(groups);
    }
    const Status status = parts_.resources->InLane(Urgency::kUrgent, deadline, [&](Queue& queue) {
      DecodeAll(queue, decodings, *parts_.rank, parts_.resources->profiles(), deadline);
      return Status();
    });
    for (DecodeJob& job : jobs) {
      if (job.status.ok()) job.status = status;
    }
  }

 private:
  // Gathered payloads lie at the start of the lane's scratch, and this has the rest.
  [[nodiscard]] Queue JointQueue() const {
    Scratch scratch = parts_.lane->scratch();
    scratch.device = scratch.device.subspan(gathered_bytes());
    Queue queue(parts_.lane->stream(), scratch);
    queue.JoinRanks(*parts_.collective, parts_.timeout);
    return queue;
  }

  [[nodiscard]] size_t gathered_bytes() const { return gathered_.empty() ? 0 : gathered_.back().second; }

  void ReclaimGathered() {
    while (!gathered_.empty() && gathered_.back().first.expired()) gathered_.pop_back();
  }

  // The most that each rank can give now. It leaves what an exchange takes.
  [[nodiscard]] size_t RoomToGather() const {
    const size_t all = parts_.lane->scratch().device.size();
    const size_t taken = gathered_bytes() + least_pinned_ / 2 + 2 * Arena::kAlignment;
    return (all - std::min(all, taken)) / width();
  }

  // NCCL takes some of its buffers at the first large collective, by when an engine would have left it no memory.
  Status WarmUp() {
    const size_t count = least_pinned_ / sizeof(float) / width();
    Queue queue = JointQueue();
    auto* const all = queue.Zeros<float>(count * width());
    queue.ReduceScatter(all, queue.Take<float>(count), count, Collective::Summand::kFloat);
    queue.AllGather(all, count * sizeof(float));
    return queue.Finish();
  }

  // A step must not wait for a profile to load.
  [[nodiscard]] Result<std::shared_ptr<const LoadedProfile>> Loaded(const CodecSpec& codec) const {
    if (auto found = parts_.resources->profiles().Find(codec, Direction::kEncode)) return found;
    return Error(Code::kExhausted, "the profile is not on the GPU");
  }

  // A rank that failed to send its bytes would have the others trust whatever lay in their place. So it gives up on the
  // collective instead, and they time out.
  static void GatherBytes(Queue& queue, uint8_t* all, size_t bytes) {
    if (queue.status().ok()) queue.AllGather(all, bytes);
  }

  Status ExchangePiece(ByteSpan message, size_t at, size_t bytes, std::vector<Bytes>& heard) {
    KVTRIE_RETURN_IF_ERROR(broken_);
    Queue queue = JointQueue();
    auto* const pinned = queue.TakePinned<uint8_t>(bytes);
    auto* const all = queue.Take<uint8_t>(bytes * width());
    const ByteSpan rest = message.subspan(std::min(at, message.size()));
    if (queue.live()) std::fill(std::copy_n(rest.begin(), std::min(bytes, rest.size()), pinned), pinned + bytes, 0);
    queue.Copy(all + rank() * bytes, pinned, bytes, cudaMemcpyHostToDevice);
    GatherBytes(queue, all, bytes);
    const ByteSpan gathered = queue.Download(all, bytes * width());
    KVTRIE_RETURN_IF_ERROR(broken_ = queue.Finish());
    for (size_t other = 0; other < width(); ++other) AppendBytes(heard[other], gathered.subspan(other * bytes, bytes));
    return {};
  }

  Result<uint64_t> Least(uint64_t own) {
    const Result<std::vector<Bytes>> heard = Exchange(BytesOf(std::span(&own, 1)));
    KVTRIE_RETURN_IF_ERROR(heard.status());
    for (const Bytes& one : *heard) own = std::min(own, FieldReader(one).Read<uint64_t>());
    return own;
  }

  // How many of the jobs all ranks take now.
  Result<uint32_t> AgreeOnBatch(const EncodeBatch& left, Deadline until) {
    ReclaimGathered();
    Offer own = {left.codec->profile->hash(), left.codec->quality, Passed(until)};
    if (!own.puts_off && left.weights != nullptr) {
      own.frames = static_cast<uint32_t>(left.MostThatFit(JointQueue()));
      own.puts_off = own.frames == 0 && !gathered_.empty();
    }
    const Result<std::vector<Bytes>> heard = Exchange(BytesOf(std::span(&own, 1)));
    KVTRIE_RETURN_IF_ERROR(heard.status());
    for (const Bytes& one : *heard) {
      const auto other = FieldReader(one).Read<Offer>();
      // The sum of transforms by different profiles would pass for a frame, and decode to wrong KV.
      if (other.profile != own.profile || other.quality != own.quality)
        return Error(Code::kIncompatible, "the ranks have different profiles");
      own.puts_off = own.puts_off || other.puts_off;
      own.frames = std::min(own.frames, other.frames);
    }
    if (own.puts_off) return Error(Code::kDeadlineExceeded, "the step has no time or room left");
    if (own.frames > 0) return own.frames;
    return Error(Code::kExhausted, "a rank lacks the span's weights, or the GPU memory for its frames");
  }

  // Takes one batch off the jobs, unless it fails.
  Status EncodeSome(EncodeBatch& left, Deadline until) {
    const Result<uint32_t> count = AgreeOnBatch(left, until);
    KVTRIE_RETURN_IF_ERROR(count.status());
    std::vector<EncodeJob> fresh(*count);
    std::vector<EncodeJob*> batch(*count);
    for (size_t index = 0; index < *count; ++index) (batch[index] = &fresh[index])->slice = left.jobs[index]->slice;
    Queue queue = JointQueue();
    const std::span<EncodeJob* const> own = EncodeBatch{left.codec, left.weights, batch}.Run(queue);
    Bytes message;
    AppendField(message, queue.Finish().code());
    for (const EncodeJob* job : own) {
      AppendField(message, Said{job->status.code(), static_cast<uint32_t>(job - fresh.data()),
                                static_cast<uint32_t>(job->out.size())});
      AppendBytes(message, job->out);
    }
    const Result<std::vector<Bytes>> heard = Exchange(message);
    KVTRIE_RETURN_IF_ERROR(heard.status());

    // Every frame holds sums from every rank.
    for (size_t other = 0; other < width(); ++other) {
      if (const auto code = FieldReader((*heard)[other]).Read<Code>(); code != Code::kOk) return FailedOn(other, code);
    }
    for (size_t other = 0; other < width(); ++other) {
      for (FieldReader reader(ByteSpan((*heard)[other]).subspan(sizeof(Code))); !reader.rest().empty();) {
        const auto said = reader.Read<Said>();
        EncodeJob& job = *left.jobs[said.job];
        job.status = said.code == Code::kOk ? Status() : FailedOn(other, said.code);
        AppendBytes(job.out, reader.Take(said.bytes));
      }
    }
    left.jobs = left.jobs.subspan(*count);
    return {};
  }

  TeamParts parts_;
  size_t least_pinned_ = 0;
  size_t most_gathered_ = 0;                                      // Of each rank's, in an empty lane.
  std::vector<std::pair<Gathered::weak_type, size_t>> gathered_;  // With where each ends.
  Status broken_;
};

}  // namespace

Result<std::unique_ptr<Team>> FormTeam(TeamParts parts, Deadline deadline) {
  auto team = std::make_unique<GpuTeam>(std::move(parts));
  KVTRIE_RETURN_IF_ERROR(team->Meet(deadline));
  return {std::move(team)};
}

}  // namespace kvtrie::cuda
