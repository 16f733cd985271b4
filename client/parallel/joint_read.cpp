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
  };

  Mutex mutex;                // For the loaders that add frames. The rest is read only once they have ended.
  std::vector<Frame> frames;  // Those of a fetch that failed later are right too.
  Outcome outcome;
};

class BatchCollector final : public Loader {
 public:
  BatchCollector(FetchedBatch& fetched_batch, Channel& node) : fetched_batch_(&fetched_batch), node_(&node) {}

  Task<> Load(ArrivedFrame& arrival, const Settle& settle) override {
    arrival.frame.Keep();
    settle({arrival.path, arrival.segment_id});
    const MutexLock lock(fetched_batch_->mutex);
    fetched_batch_->frames.push_back({std::move(arrival), node_});
    co_return;
  }

  Task<> Finish(const Settle& /*settle*/) override { co_return; }

 private:
  FetchedBatch* fetched_batch_;
  Channel* node_;
};

// How far a rank has come, and why no further.
struct Reach {
  uint32_t tokens = 0;
  Code reason = Code::kOk;

  void CutAt(Reach other) {
    if (other.tokens < tokens) *this = other;
  }
};

struct ListedFrame {
  FrameHeader header;
  uint32_t stop = 0;
};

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
  }

  JointReader(const JointReader&) = delete;
  JointReader& operator=(const JointReader&) = delete;

  ~JointReader() {
    stop_.request_stop();
    if (next_.valid()) next_.wait();
  }

  Outcome Run() {
    std::unique_ptr<FetchedBatch> fetched_batch = Fetch(read_->range.begin);
    outcome_.tokens = std::min(read_->range.begin, read_->range.end);
    for (uint32_t end = read_->range.begin + wave_tokens_;; end += wave_tokens_) {
      const bool has_room = fetched_batch->outcome.bytes <= kWaveBytes / 2;
      if (end < read_->range.end && has_room)
        next_ = std::async(std::launch::async, [this, end] { return Fetch(end); });
      const Status met = Distribute(*fetched_batch, end);
      outcome_.bytes += fetched_batch->outcome.bytes;
      if (!met.ok()) return {.tokens = outcome_.tokens, .bytes = outcome_.bytes, .reason = met};
      outcome_.tokens = reach_.tokens;
      if (reach_.tokens < end || end >= least_found_) break;
      fetched_batch.reset();
      fetched_batch = next_.valid() ? next_.get() : Fetch(end);
    }
    if (reach_.reason != Code::kOk)
      outcome_.reason = Error(reach_.reason, "a rank has nothing past token ", reach_.tokens);
    return outcome_;
  }

 private:
  // The raw bytes of a rank's wave, which a lossless frame may keep at any quality. With the next wave that it fetches
  // ahead, a rank holds half as much again at most.
  static constexpr uint64_t kWaveBytes = 256 * kMiB;
  static constexpr uint64_t kMostBlocks = 64;

  [[nodiscard]] std::unique_ptr<FetchedBatch> Fetch(uint32_t begin) const {
    auto fetched_batch = std::make_unique<FetchedBatch>();
    RowRead own = *read_;
    own.range = {begin, std::min(begin + wave_tokens_, read_->range.end)};
    own.jointly = true;
    own.stop = stop_.get_token();
    own.make_loader = [&fetched_batch](const FrameDecoder& decoder) {
      return std::make_unique<BatchCollector>(*fetched_batch, decoder.node());
    };
    fetched_batch->outcome = SyncWait(ReadRows(*context_, own, deadline_));
    return fetched_batch;
  }

  // Leaves the tokens that all ranks have loaded in reach_.
  Status Distribute(const FetchedBatch& fetched_batch, uint32_t wave_end) {
    KVTRIE_RETURN_IF_ERROR(work_->Await(context_->geometry->whole(), deadline_));
    for (const bool last_try : {false, true}) {
      bool lacks_profiles = false;
      const auto op = [&](Team& team) {
        KVTRIE_RETURN_IF_ERROR(List(team, fetched_batch, wave_end));
        const uint32_t fetched = reach_.tokens;
        KVTRIE_RETURN_IF_ERROR(Agree(team, FindCodecs(last_try)));
        lacks_profiles = reach_.tokens < fetched && !last_try;
        return lacks_profiles ? Status() : Decode(team, fetched_batch);
      };
      KVTRIE_RETURN_IF_ERROR(work_->Attend(*read_->cache_group.keys, read_->range.begin, deadline_, op));
      if (!lacks_profiles) break;
      FetchProfiles();
    }
    for (const FetchedBatch::Frame* fetched : std::exchange(damaged_, {}))
      SyncWait(ReportDamage(*fetched->node, fetched->arrival.segment_id, /*undecodable=*/true,
                            std::min(deadline_, After(context_->router->lookup_timeout()))));
    return {};
  }

  Status List(Team& team, const FetchedBatch& fetched_batch, uint32_t wave_end) {
    Reach own = {std::min(wave_end, read_->range.end)};
    if (own.tokens < std::min(wave_end, read_->cache_group.keys->size())) own.reason = Code::kNotFound;
    own.CutAt({fetched_batch.outcome.tokens, fetched_batch.outcome.reason.code()});
    Bytes message;
    AppendField(message, own);
    AppendField(message, read_->range.end);
    for (const FetchedBatch::Frame& fetched : fetched_batch.frames)
      AppendField(message, ListedFrame{fetched.arrival.frame.header(), fetched.arrival.frame.usable_end()});
    const Result<std::vector<Bytes>> heard = team.Exchange(message);
    KVTRIE_RETURN_IF_ERROR(heard.status());

    listed_.clear();
    reach_ = {UINT32_MAX};
    for (size_t rank = 0; rank < heard->size(); ++rank) {
      FieldReader reader((*heard)[rank]);
      reach_.CutAt(reader.Read<Reach>());
      least_found_ = std::min(least_found_, reader.Read<uint32_t>());
      if (rank == team.rank()) first_own_ = listed_.size();
      while (!reader.rest().empty()) listed_.push_back(reader.Read<ListedFrame>());
    }
    return {};
  }

  struct FoundCodec {
    CodecSpec spec;
    bool prepared = false;
  };

  // Of the profiles that the host has in memory.
  Result<FoundCodec> CodecOnGpu(const FrameHeader& header, Deadline deadline) {
    const bool named = NeedsProfile(static_cast<CodecId>(header.codec));
    const Result<std::shared_ptr<const Codec>> codec =
        CodecOfFrame(*context_, header, named ? context_->profiles->FindLoaded(header.profile).profile : nullptr);
    KVTRIE_RETURN_IF_ERROR(codec.status());
    const CodecSpec spec = (*codec)->spec();
    if (spec.id != CodecId::kPredictive) return FoundCodec{spec, true};
    const Result<Prepared> prepared = work_->accelerator().Prepare(spec, Direction::kDecode, deadline);
    if (prepared.ok()) prepared_.insert(*prepared);
    return FoundCodec{spec, prepared.ok()};
  }

  // A step must wait neither for the network nor for a profile to reach the GPU. At the last try, the team reports one
  // that has found no room there.
  Reach FindCodecs(bool last_try) {
    Reach own = reach_;
    codecs_.clear();
    for (const ListedFrame& frame : listed_) {
      const Result<FoundCodec> codec = CodecOnGpu(frame.header, Clock::now());
      codecs_.push_back(codec.ok() ? codec->spec : CodecSpec());
      if (!codec.ok() || !(codec->prepared || last_try)) own.CutAt({frame.header.range.begin, Code::kUnavailable});
    }
    return own;
  }

  // Onto the GPU.
  void FetchProfiles() {
    std::set<Digest> tried;
    for (const ListedFrame& frame : listed_) {
      if (!NeedsProfile(static_cast<CodecId>(frame.header.codec)) || !tried.insert(frame.header.profile).second)
        continue;
      const auto placement = std::ranges::find_if(read_->locations->placements, [&](const PlacementRange& one) {
        return one.range.end > frame.header.range.begin;
      });
      if (placement == read_->locations->placements.end()) continue;
      for (const Replica& replica : placement->replicas) {
        if (placement->HeldBy(replica) &&
            context_->profiles->Get(frame.header.profile, replica.node->channel(), deadline_, {}).ok())
          break;
      }
      std::ignore = CodecOnGpu(frame.header, deadline_);
    }
  }

  Status Decode(Team& team, const FetchedBatch& fetched_batch) {
    std::vector<DecodeJob> jobs;
    std::vector<const FetchedBatch::Frame*> sources;
    for (size_t index = 0; index < listed_.size(); ++index) {
      const FrameHeader& header = listed_[index].header;
      if (header.range.begin >= reach_.tokens) continue;
      const bool own = index >= first_own_ && index < first_own_ + fetched_batch.frames.size();
      sources.push_back(own ? &fetched_batch.frames[index - first_own_] : nullptr);
      jobs.push_back({codecs_[index],
                      {context_->geometry, destination_, header.part, header.range, read_->cache_group.keys->tokens()},
                      listed_[index].stop,
                      own ? sources.back()->arrival.frame.payload() : ByteSpan()});
    }
    if (jobs.empty()) return {};
    team.Decode(jobs);
    Reach own = reach_;
    for (size_t index = 0; index < jobs.size(); ++index) {
      const Code code = jobs[index].status.code();
      if (code != Code::kOk) own.CutAt({jobs[index].slice.range.begin, code});
      if (code == Code::kDamaged && sources[index] != nullptr) damaged_.push_back(sources[index]);
    }
    return Agree(team, own);
  }

  Status Agree(Team& team, Reach own) {
    const Result<std::vector<Bytes>> heard = team.Exchange(BytesOf(std::span(&own, 1)));
    KVTRIE_RETURN_IF_ERROR(heard.status());
    for (const Bytes& one : *heard) reach_.CutAt(FieldReader(one).Read<Reach>());
    return {};
  }

  const PipelineContext* context_;
  const RowRead* read_;
  const KvView* destination_;
  GpuWork* work_;
  Deadline deadline_;
  uint32_t wave_tokens_ = 0;
  std::stop_source stop_;
  std::future<std::unique_ptr<FetchedBatch>> next_;
  std::set<Prepared> prepared_;
  Outcome outcome_;

  // These three are the same on all ranks.
  Reach reach_;
  uint32_t least_found_ = UINT32_MAX;
  std::vector<ListedFrame> listed_;

  std::vector<CodecSpec> codecs_;  // For each listed frame.
  size_t first_own_ = 0;
  std::vector<const FetchedBatch::Frame*> damaged_;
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
