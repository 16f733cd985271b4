#include "kernels/cuda/runtime/gpu_team.h"

#include "common/base/copy.h"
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
    KVTRIE_RETURN_IF_ERROR(WarmUp());
    parts_.timeout = timeout;
    return {};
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

  void Encode(const CodecSpec& codec, std::span<EncodeJob> jobs) override {
    const DeviceScope scope(parts_.rank->ordinal);
    const Result<std::shared_ptr<const LoadedProfile>> profile = Loaded(codec, Direction::kEncode);
    if (const Status alike = CheckAlike(codec); !alike.ok()) {
      for (EncodeJob& job : jobs) job.status = alike;
      return;
    }
    Runs<EncodeJob> runs;
    for (EncodeJob& job : jobs) runs[BatchKey(codec, job.slice.part)].push_back(&job);
    for (const auto& [key, run] : runs) {
      const Result<const SpanWeights*> span =
          profile.ok() ? (*profile)->SpanOf(run.front()->slice.part) : profile.status();
      for (EncodeBatch left = {&codec, span.ok() ? *span : nullptr, run}; !left.jobs.empty();) {
        const Status status = EncodeSome(left);
        if (status.ok()) continue;
        for (EncodeJob* job : std::exchange(left.jobs, {})) job->status = status;
      }
    }
  }

  void Decode(std::span<DecodeJob> jobs) override {
    const DeviceScope scope(parts_.rank->ordinal);
    std::vector<Decoding> decodings(jobs.size());
    std::vector<Source> sources(jobs.size());
    Status status = Describe(jobs, decodings, sources);
    const std::vector<Prepared> profiles = HoldProfiles(jobs);
    size_t first = 0;
    while (status.ok() && first < jobs.size()) {
      const size_t count = PlanRound(std::span(sources).subspan(first));
      status = DecodeRound(std::span(decodings).subspan(first, count), std::span(sources).subspan(first, count));
      if (status.ok()) first += count;
    }
    for (DecodeJob& job : jobs.subspan(first)) job.status = status;
  }

 private:
  // Which rank has a payload, and where among its bytes of a round.
  struct Source {
    uint32_t rank = 0;
    uint32_t bytes = 0;
    size_t offset = 0;
  };

  [[nodiscard]] Queue JointQueue() const {
    Queue queue = parts_.lane->NewQueue();
    queue.JoinRanks(*parts_.collective, parts_.timeout);
    return queue;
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

  [[nodiscard]] Result<std::shared_ptr<const LoadedProfile>> Loaded(const CodecSpec& codec, Direction direction) const {
    if (auto found = parts_.profiles->Find(codec, direction)) return found;
    return Error(Code::kExhausted, "the profile is not on the GPU");
  }

  // It fails the jobs that would have to load one.
  [[nodiscard]] std::vector<Prepared> HoldProfiles(std::span<DecodeJob> jobs) const {
    std::vector<Prepared> held;
    for (DecodeJob& job : jobs) {
      if (!job.status.ok() || job.codec.id != CodecId::kPredictive) continue;
      const Result<std::shared_ptr<const LoadedProfile>> profile = Loaded(job.codec, Direction::kDecode);
      job.status = profile.status();
      if (profile.ok()) held.push_back(*profile);
    }
    return held;
  }

  // The sum of transforms by different profiles would pass for a frame, and decode to wrong KV.
  Status CheckAlike(const CodecSpec& codec) {
    Bytes own;
    AppendField(own, codec.profile->hash());
    AppendField(own, codec.quality);
    const Result<std::vector<Bytes>> heard = Exchange(own);
    KVTRIE_RETURN_IF_ERROR(heard.status());
    if (std::ranges::all_of(*heard, [&](const Bytes& one) { return one == own; })) return {};
    return Error(Code::kIncompatible, "the ranks have different profiles");
  }

  // The most that one rank gives to a round of payloads. Together they take half of the scratch at most.
  [[nodiscard]] size_t round_bytes() const { return std::min(least_pinned_ / 2, 3 * least_pinned_ / 2 / width()); }

  // A rank that failed to send its bytes would have the others trust whatever lay in their place. So it gives up on the
  // collective instead, and they time out.
  Status GatherBytes(Queue& queue, uint8_t* all, const uint8_t* pinned, size_t bytes) {
    queue.Copy(all + rank() * bytes, pinned, bytes, cudaMemcpyHostToDevice);
    if (broken_.ok()) broken_ = queue.status();
    if (broken_.ok()) queue.AllGather(all, bytes);
    return broken_;
  }

  Status ExchangePiece(ByteSpan message, size_t at, size_t bytes, std::vector<Bytes>& heard) {
    Queue queue = JointQueue();
    auto* const pinned = queue.TakePinned<uint8_t>(bytes);
    auto* const all = queue.Take<uint8_t>(bytes * width());
    const ByteSpan rest = message.subspan(std::min(at, message.size()));
    if (queue.live()) std::fill(std::copy_n(rest.begin(), std::min(bytes, rest.size()), pinned), pinned + bytes, 0);
    KVTRIE_RETURN_IF_ERROR(GatherBytes(queue, all, pinned, bytes));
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

  // Takes one batch off the jobs, unless it fails.
  Status EncodeSome(EncodeBatch& left) {
    const Result<uint64_t> count = Least(left.weights == nullptr ? 0 : left.MostThatFit(JointQueue()));
    KVTRIE_RETURN_IF_ERROR(count.status());
    if (*count == 0)
      return Error(Code::kExhausted, "a rank lacks the span's weights, or the GPU memory for its frames");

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

  // Each rank tells the others what their launchers must know of its payloads.
  Status Describe(std::span<DecodeJob> jobs, std::vector<Decoding>& decodings, std::vector<Source>& sources) {
    Bytes message;
    for (uint32_t index = 0; index < jobs.size(); ++index) {
      DecodeJob& job = jobs[index];
      decodings[index] = {&job, {job.slice, job.stop}};
      if (!job.payload.empty()) {
        const Decoding own = ParseJob(job);
        const Code code =
            RoundUp(job.payload.size(), sizeof(uint64_t)) > round_bytes() ? Code::kExhausted : job.status.code();
        AppendField(message, Said{code, index, static_cast<uint32_t>(job.payload.size())});
        AppendField(message, static_cast<uint32_t>(own.frame.levels.size()));
        AppendBytes(message, BytesOf(std::span(own.frame.levels)));
      }
      job.status = Damaged("no rank has the payload");
    }
    const Result<std::vector<Bytes>> heard = Exchange(message);
    KVTRIE_RETURN_IF_ERROR(heard.status());
    for (uint32_t other = 0; other < width(); ++other) {
      for (FieldReader reader((*heard)[other]); !reader.rest().empty();) {
        const auto said = reader.Read<Said>();
        decodings[said.job].frame.levels = reader.ReadArray<predictive::LevelCounts>(reader.Read<uint32_t>());
        jobs[said.job].status = said.code == Code::kOk ? Status() : FailedOn(other, said.code);
        sources[said.job] = {other, said.code == Code::kOk ? said.bytes : 0};
      }
    }
    return {};
  }

  // Places as many of the payloads as one round takes, and returns their number.
  [[nodiscard]] size_t PlanRound(std::span<Source> sources) const {
    std::vector<size_t> given(width());
    for (size_t index = 0; index < sources.size(); ++index) {
      Source& source = sources[index];
      source.offset = given[source.rank];
      given[source.rank] += RoundUp(source.bytes, sizeof(uint64_t));
      if (given[source.rank] > round_bytes()) return index;
    }
    return sources.size();
  }

  // It fails only if the collective has.
  Status DecodeRound(std::span<Decoding> decodings, std::span<const Source> sources) {
    size_t bytes = sizeof(uint64_t);
    for (const Source& source : sources)
      bytes = std::max(bytes, source.offset + RoundUp(source.bytes, sizeof(uint64_t)));
    Queue queue = JointQueue();
    auto* const pinned = queue.TakePinned<uint8_t>(bytes);
    auto* const all = queue.Take<uint8_t>(bytes * width());
    for (size_t index = 0; index < sources.size(); ++index) {
      const Source& source = sources[index];
      decodings[index].frame.payload = {all + source.rank * bytes + source.offset, source.bytes};
      if (source.rank == rank() && source.bytes > 0)
        CopyPastCache(decodings[index].job->payload, pinned + source.offset);
    }
    KVTRIE_RETURN_IF_ERROR(GatherBytes(queue, all, pinned, bytes));
    // No kernel may write from bytes that a collective left half gathered.
    KVTRIE_RETURN_IF_ERROR(broken_ = queue.Finish());
    DecodeAll(queue, decodings, *parts_.rank, *parts_.profiles, Deadline::max());
    return {};
  }

  TeamParts parts_;
  size_t least_pinned_ = 0;
  Status broken_;
};

}  // namespace

Result<std::unique_ptr<Team>> FormTeam(TeamParts parts, Deadline deadline) {
  auto team = std::make_unique<GpuTeam>(std::move(parts));
  KVTRIE_RETURN_IF_ERROR(team->Meet(deadline));
  return {std::move(team)};
}

}  // namespace kvtrie::cuda
