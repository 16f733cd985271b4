#include "client/parallel/joint_read.h"

#include <future>
#include <set>

#include "client/lookup/router.h"
#include "client/read/fetcher.h"
#include "common/base/mutex.h"

namespace kvtrie {
namespace {

// What one rank has fetched of a wave of blocks.
struct FetchedBatch {
  struct Frame {
    ArrivedFrame arrival;
    Channel* node = nullptr;
    DecodeJob parsed;
  };

  Mutex mutex;                // For the loaders that add frames. The rest is read only once they have ended.
  std::vector<Frame> frames;  // Those of a fetch that failed later are right too.
  Outcome outcome;
  Bytes listing;  // For the other ranks.
};

class BatchCollector final : public Loader {
 public:
  BatchCollector(FetchedBatch& fetched_batch, Channel& node, Accelerator& accelerator)
      : fetched_batch_(&fetched_batch), node_(&node), accelerator_(&accelerator) {}

  Task<> Load(ArrivedFrame& arrival, const Settle& settle) override {
    arrival.frame.Keep(accelerator_->fetch_memory().get());
    settle({arrival.path, arrival.segment_id});
    const MutexLock lock(fetched_batch_->mutex);
    fetched_batch_->frames.push_back({std::move(arrival), node_});
    co_return;
  }

  Task<> Finish(const Settle& /*settle*/) override { co_return; }

 private:
  FetchedBatch* fetched_batch_;
  Channel* node_;
  Accelerator* accelerator_;
};

// How far a rank has come, and why no further.
struct Reach {
  uint32_t tokens = 0;
  Code reason = Code::kOk;

  void CutAt(Reach other) {
    if (other.tokens < tokens) *this = other;
  }
};

// What Team::Parse gave follows it in a listing.
struct ListedFrame {
  FrameHeader header;
  uint32_t stop = 0;
  Code code = Code::kOk;
  uint32_t payload_bytes = 0;
  uint32_t parsed_bytes = 0;
};

// In a step, the ranks only agree on what they have decoded, list a wave, and gather its payloads. So a read takes a
// step for each time that it gathers, and one more.
class JointReader {
 public:
  JointReader(const PipelineContext& context, const RowRead& read, const KvView& destination, GpuWork& work,
              Deadline deadline)
      : context_(&context), read_(&read), destination_(&destination), work_(&work), deadline_(deadline) {
    const uint64_t raw_bytes = context.quality == Quality::kExact || context.turbo ? kWaveBytes / 2 : kWaveBytes;
    const uint64_t block_bytes =
        kBlockTokens * ElementBytes(context.geometry->dtype) *
        context.geometry->Width(read.cache_group.layers.layer_begin, read.cache_group.layers.layer_end);
    const uint64_t blocks = std::clamp<uint64_t>(raw_bytes / block_bytes, 1, kMostBlocks);
    wave_tokens_ = static_cast<uint32_t>(blocks * kBlockTokens * context.shard->tensor_width());
    wave_end_ = read.range.begin;
  }

  JointReader(const JointReader&) = delete;
  JointReader& operator=(const JointReader&) = delete;

  ~JointReader() {
    stop_.request_stop();
    if (next_.valid()) next_.wait();
  }

  Outcome Run() {
    outcome_.tokens = std::min(read_->range.begin, read_->range.end);
    for (bool has_decoded = false; outcome_.reason.ok();) {
      // A late wave must not keep the last from counting.
      const bool is_ready = next_.valid() && next_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
      if (pending_.empty() && HasNextWave() && !unlisted_ && (is_ready || !has_decoded)) TakeNextWave();
      const Result<bool> decoded = Meet();
      outcome_.reason = decoded.status();
      has_decoded = decoded.ok() && *decoded;
      if (!has_decoded && pending_.empty() && !HasNextWave()) break;
    }
    for (const auto& [node, segment_id] : damaged_)
      SyncWait(ReportDamage(*node, segment_id, /*undecodable=*/true,
                            std::min(deadline_, After(context_->router->lookup_timeout()))));
    if (outcome_.reason.ok() && reach_.reason != Code::kOk)
      outcome_.reason = Error(reach_.reason, "a rank has nothing past token ", reach_.tokens);
    return outcome_;
  }

 private:
  // The raw bytes of a rank's wave, which a lossless frame may keep at any quality. With the next wave that it fetches
  // ahead, a rank holds half as much again at most.
  static constexpr uint64_t kWaveBytes = 256 * kMiB;
  static constexpr uint64_t kMostBlocks = 64;

  struct Pending {
    ListedFrame frame;
    TeamPayload payload;
    const FetchedBatch::Frame* own = nullptr;
  };

  [[nodiscard]] std::unique_ptr<FetchedBatch> Fetch(uint32_t begin) const {
    auto fetched_batch = std::make_unique<FetchedBatch>();
    RowRead own = *read_;
    own.range = {begin, std::min(begin + wave_tokens_, read_->range.end)};
    own.jointly = true;
    own.stop = stop_.get_token();
    own.make_loader = [&](const FrameDecoder& decoder) {
      return std::make_unique<BatchCollector>(*fetched_batch, decoder.node(), work_->accelerator());
    };
    fetched_batch->outcome = SyncWait(ReadRows(*context_, own, deadline_));
    fetched_batch->listing = List(*fetched_batch, begin + wave_tokens_);
    return fetched_batch;
  }

  [[nodiscard]] DecodeJob JobFor(const FrameHeader& header, uint32_t stop) const {
    return {.slice = {context_->geometry, destination_, header.part, header.range, read_->cache_group.keys->tokens()},
            .stop = stop};
  }

  [[nodiscard]] Bytes List(FetchedBatch& fetched_batch, uint32_t wave_end) const {
    Reach own = {std::min(wave_end, read_->range.end)};
    if (own.tokens < std::min(wave_end, read_->cache_group.keys->size())) own.reason = Code::kNotFound;
    own.CutAt({fetched_batch.outcome.tokens, fetched_batch.outcome.reason.code()});
    Bytes listing;
    AppendField(listing, own);
    AppendField(listing, read_->range.end);
    for (FetchedBatch::Frame& fetched : fetched_batch.frames) {
      const VerifiedFrame& frame = fetched.arrival.frame;
      DecodeJob& job = fetched.parsed = JobFor(frame.header(), frame.usable_end());
      job.codec = fetched.arrival.codec->spec();
      job.payload = frame.payload();
      const Bytes parsed = work_->scheduler().team().Parse(job);
      if (job.status.ok() && job.payload.empty()) job.status = Damaged("the payload is empty");
      AppendField(listing,
                  ListedFrame{frame.header(), job.stop, job.status.code(), static_cast<uint32_t>(job.payload.size()),
                              static_cast<uint32_t>(parsed.size())});
      AppendBytes(listing, parsed);
    }
    return listing;
  }

  [[nodiscard]] bool HasNextWave() const {
    return reach_.tokens >= wave_end_ && (wave_end_ == read_->range.begin || wave_end_ < least_found_);
  }

  void TakeNextWave() {
    wave_.reset();
    wave_ = next_.valid() ? next_.get() : Fetch(wave_end_);
    unlisted_ = true;
    outcome_.bytes += wave_->outcome.bytes;
    for (const FetchedBatch::Frame& fetched : wave_->frames) NoteDamage(fetched.parsed.status, &fetched);
    if (const uint32_t end = wave_end_ + wave_tokens_; end < read_->range.end && wave_->outcome.bytes <= kWaveBytes / 2)
      next_ = std::async(std::launch::async, [this, end] { return Fetch(end); });
  }

  // One collective op. It returns whether it has then decoded frames, which count only after the next.
  Result<bool> Meet() {
    KVTRIE_RETURN_IF_ERROR(work_->Await(context_->geometry->whole(), deadline_));
    Bytes message;
    AppendField(message, failure_);
    if (unlisted_) AppendBytes(message, wave_->listing);
    std::vector<TeamPayload> payloads;
    Gathered gathered;
    const auto op = [&](Team& team) {
      const Result<std::vector<Bytes>> heard = team.Exchange(message);
      KVTRIE_RETURN_IF_ERROR(heard.status());
      Hear(*heard, team.rank());
      for (const Pending& one : pending_) payloads.push_back(one.payload);
      if (payloads.empty()) return Status();
      const Result<Gathered> brought = team.Gather(payloads);
      if (brought.ok()) {
        gathered = *brought;
      } else if (team.status().ok()) {
        reach_.CutAt({pending_.front().frame.header.range.begin, brought.status().code()});
        pending_.clear();
      }
      return team.status();
    };
    KVTRIE_RETURN_IF_ERROR(
        work_->Attend(Direction::kDecode, *read_->cache_group.keys, read_->range.begin, deadline_, op));
    if (!gathered || gathered->empty()) return false;
    Decode(payloads, gathered);
    return true;
  }

  void Hear(std::span<const Bytes> heard, uint32_t own_rank) {
    for (const Bytes& one : heard) reach_.CutAt(FieldReader(one).Read<Reach>());
    if (wave_end_ > read_->range.begin)
      outcome_.tokens = std::min(reach_.tokens, pending_.empty() ? UINT32_MAX : pending_[0].frame.header.range.begin);
    if (HasNextWave() && std::ranges::all_of(heard, [](const Bytes& one) { return one.size() > sizeof(Reach); }))
      HearListings(heard, own_rank);
    std::erase_if(pending_, [this](const Pending& one) { return one.frame.header.range.begin >= reach_.tokens; });
    if (pending_.empty() && wave_end_ > read_->range.begin) outcome_.tokens = reach_.tokens;
  }

  void HearListings(std::span<const Bytes> heard, uint32_t own_rank) {
    unlisted_ = false;
    wave_end_ += wave_tokens_;
    reach_ = {UINT32_MAX};
    for (uint32_t rank = 0; rank < heard.size(); ++rank) {
      FieldReader reader(ByteSpan(heard[rank]).subspan(sizeof(Reach)));
      reach_.CutAt(reader.Read<Reach>());
      least_found_ = std::min(least_found_, reader.Read<uint32_t>());
      for (size_t index = 0; !reader.rest().empty(); ++index) {
        const auto frame = reader.Read<ListedFrame>();
        if (frame.code != Code::kOk) reach_.CutAt({frame.header.range.begin, frame.code});
        const FetchedBatch::Frame* const own = rank == own_rank ? &wave_->frames[index] : nullptr;
        const ByteSpan bytes = own != nullptr ? own->parsed.payload : ByteSpan();
        pending_.push_back(
            {frame, {rank, frame.payload_bytes, reader.ReadArray<uint8_t>(frame.parsed_bytes), bytes}, own});
      }
    }
    std::ranges::stable_sort(pending_, {}, [](const Pending& one) { return one.frame.header.range.begin; });
  }

  // The first of the pending frames.
  void Decode(std::span<const TeamPayload> payloads, const Gathered& gathered) {
    std::vector<DecodeJob> jobs;
    for (const Pending& one : std::span(pending_).first(gathered->size())) {
      DecodeJob& job = jobs.emplace_back(JobFor(one.frame.header, one.frame.stop));
      const Result<std::shared_ptr<const Codec>> codec = CodecFor(one.frame.header);
      if (codec.ok()) job.codec = (*codec)->spec();
      job.status = codec.ok() ? Status() : Error(Code::kUnavailable, codec.status().message());
    }
    work_->scheduler().team().Decode(jobs, payloads, gathered, deadline_);
    for (size_t index = 0; index < jobs.size(); ++index) {
      const DecodeJob& job = jobs[index];
      if (!job.status.ok()) failure_.CutAt({job.slice.range.begin, job.status.code()});
      NoteDamage(job.status, pending_[index].own);
    }
    pending_.erase(pending_.begin(), pending_.begin() + std::ssize(jobs));
  }

  // A frame that another rank has fetched may name a profile that this one has yet to fetch.
  Result<std::shared_ptr<const Codec>> CodecFor(const FrameHeader& header) {
    if (!NeedsProfile(static_cast<CodecId>(header.codec))) return CodecOfFrame(*context_, header, nullptr);
    const auto placement = std::ranges::find_if(
        read_->locations->placements, [&](const PlacementRange& one) { return one.range.end > header.range.begin; });
    if (!context_->profiles->FindLoaded(header.profile).profile && placement != read_->locations->placements.end() &&
        asked_profiles_.insert(header.profile).second) {
      for (const Replica& replica : placement->replicas) {
        if (placement->HeldBy(replica) &&
            context_->profiles->Get(header.profile, replica.node->channel(), deadline_, {}).ok())
          break;
      }
    }
    return CodecOfFrame(*context_, header, context_->profiles->FindLoaded(header.profile).profile);
  }

  void NoteDamage(const Status& status, const FetchedBatch::Frame* own) {
    if (status.code() == Code::kDamaged && own != nullptr) damaged_.emplace(own->node, own->arrival.segment_id);
  }

  const PipelineContext* context_;
  const RowRead* read_;
  const KvView* destination_;
  GpuWork* work_;
  Deadline deadline_;
  uint32_t wave_tokens_ = 0;
  std::stop_source stop_;
  std::future<std::unique_ptr<FetchedBatch>> next_;
  std::unique_ptr<FetchedBatch> wave_;
  bool unlisted_ = false;         // The ranks have yet to take up that wave.
  Reach failure_ = {UINT32_MAX};  // Of this rank's decoding.
  std::set<Digest> asked_profiles_;
  std::set<std::pair<Channel*, uint64_t>> damaged_;
  Outcome outcome_;

  // These are the same on all ranks, and so are the outcome's tokens.
  uint32_t wave_end_ = 0;       // Of the last wave that was listed.
  Reach reach_ = {UINT32_MAX};  // Of the listed frames that none has failed to decode.
  uint32_t least_found_ = UINT32_MAX;
  std::vector<Pending> pending_;  // Listed and not yet gathered, in the order of their tokens.
};

}  // namespace

bool ReadsJointly(const PipelineContext& context, const GpuWork& work) {
  const bool predictive = context.quality != Quality::kExact && !context.turbo;
  return context.shard->tensor_width() > 1 && (predictive || !context.shard->splits_heads()) && work.has_team();
}

Outcome ReadRowsJointly(const PipelineContext& context, const RowRead& read, const KvView& destination, GpuWork& work,
                        Deadline deadline) {
  Outcome joint = JointReader(context, read, destination, work, deadline).Run();
  if (joint.tokens >= read.range.end || (joint.reason.code() != Code::kExhausted && work.has_team())) return joint;

  // The team has broken up, or the frames need the host. Each rank then fetches the rest for itself.
  RowRead rest = read;
  rest.range.begin = joint.tokens / kBlockTokens * kBlockTokens;
  Outcome alone = SyncWait(ReadRows(context, rest, deadline));
  alone.bytes += joint.bytes;
  return alone;
}

}  // namespace kvtrie
