#include "client/read/fetcher.h"

#include <algorithm>
#include <list>
#include <set>

#include "client/lookup/replica_choice.h"
#include "client/lookup/router.h"
#include "common/async/spawn.h"
#include "common/base/mutex.h"
#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

// Hedges come on top.
constexpr size_t kMaxAttempts = 16;

// One path of the job.
struct Want {
  ReplicaChoice replicas;
  uint32_t end = 0;
  uint32_t attempts = 0;  // Under way.
  bool failed_once = false;
  Status error;
  SharedNode supplier;  // Set once it is whole.

  // A replica may hold another write than the one whose rows it has begun to overwrite.
  void LoseFrom(uint32_t token) {
    if (token >= end) return;
    end = token;
    supplier = nullptr;
  }

  // The first counts, but any failure says more than a miss.
  void NoteError(const Status& cause) {
    if (error.ok() || (error.code() == Code::kNotFound && !cause.ok())) error = cause;
  }
};

// One fetch from one node.
struct Attempt {
  SharedNode node;
  size_t stream = 0;          // Of those of its node.
  std::vector<size_t> wants;  // Rising.
  std::vector<bool> arrived;
  bool is_hedge = false;
  bool contested = false;  // Another attempt was begun for some of its paths.
  bool has_spoken = false;
  bool unpacking = false;
  bool finished = false;
  Clock::time_point heard = Clock::now();
  Clock::duration timeout{};
  std::stop_source stop;
  uint32_t window_bytes = 0;
  Signal other_ended;

  [[nodiscard]] bool Overlaps(const Attempt& other) const {
    return std::ranges::any_of(wants, [&other](size_t want) { return std::ranges::binary_search(other.wants, want); });
  }
};

// Each has a connection and a thread of its own at both ends, as far as there are enough.
size_t StreamsOfEachNode(const FetchJob& job) {
  if (job.streams == 1) return 1;
  std::set<const NodeClient*> nodes;
  for (const PlacementRange* placement : job.placements) {
    for (const Replica& replica : placement->replicas) nodes.insert(replica.node.get());
  }
  return (job.streams - 1) / std::max<size_t>(nodes.size(), 1) + 1;
}

// Of attempts that race for a path, the first to hear from its node wins and stops the others.
class Fetcher {
 public:
  Fetcher(const PipelineContext& context, const FetchJob& job, Deadline deadline)
      : context_(&context),
        job_(&job),
        deadline_(deadline),
        node_streams_(StreamsOfEachNode(job)),
        useful_(job.paths.size()) {
    wants_.reserve(useful_);
    for (size_t index = 0; index < useful_; ++index) {
      const TokenRange range = job.paths[index].range;
      wants_.push_back({ReplicaChoice(*job.placements[index], range), range.begin});
    }
  }

  Fetcher(const Fetcher&) = delete;
  Fetcher& operator=(const Fetcher&) = delete;

  ~Fetcher() = default;

  Task<Outcome> Run() {
    const std::stop_callback on_stop(job_->stop, [this] { Abandon(); });
    std::exception_ptr thrown;
    try {
      for (Turn turn = NextTurn(); turn.alone != nullptr || turn.look_again; turn = NextTurn()) {
        if (turn.look_again) {
          co_await changed_.Wait(*turn.look_again);
        } else {
          co_await Perform(*turn.alone);
        }
      }
    } catch (const std::exception&) {
      thrown = std::current_exception();
      Abandon();
    }
    while (AnyRunning()) co_await changed_.Wait();
    if (thrown) std::rethrow_exception(thrown);
    co_return Conclude();
  }

 private:
  // Neither is set once the fetch is over.
  struct Turn {
    Attempt* alone = nullptr;  // Nothing else needs watching, so it takes no task of its own.
    std::optional<Deadline> look_again;
  };

  Turn NextTurn() {
    const MutexLock lock(mutex_);
    const std::vector<Attempt*> begun = Assign();
    if (under_way_.size() == 1 && begun.size() == 1 && !CanBeHedged(*begun.front())) {
      Prepare(*begun.front());
      ++running_;
      return {.alone = begun.front()};
    }
    for (Attempt* attempt : begun) Launch(*attempt);
    if (under_way_.empty()) return {};
    for (Attempt* attempt : under_way_) StopIfUseless(*attempt);
    return {.look_again = HedgeTheSlow()};
  }

  bool AnyRunning() {
    const MutexLock lock(mutex_);
    return running_ > 0;
  }

  [[nodiscard]] bool IsWhole(size_t want) const KVTRIE_REQUIRES(mutex_) {
    return wants_[want].end == job_->paths[want].range.end;
  }

  [[nodiscard]] bool CanBeHedged(const Attempt& attempt) const KVTRIE_REQUIRES(mutex_) {
    const std::vector<Want>& wants = wants_;
    return std::ranges::any_of(attempt.wants, [&wants](size_t want) { return wants[want].replicas.has_spare(); });
  }

  void Abandon() {
    const MutexLock lock(mutex_);
    useful_ = 0;
    for (Attempt* attempt : under_way_) attempt->stop.request_stop();
    changed_.Notify();
  }

  // Gives a replica to each path that needs one.
  std::vector<Attempt*> Assign() KVTRIE_REQUIRES(mutex_) {
    std::vector<Attempt*> begun;
    for (size_t index = 0; index < useful_; ++index) {
      Want& want = wants_[index];
      if (IsWhole(index) || want.attempts > 0) continue;
      const SharedNode node = want.replicas.Best(false);
      if (node && Passed(deadline_) && want.error.ok()) {
        want.error = Error(Code::kDeadlineExceeded, "the deadline passed during the fetch");
      }
      if (!node || Passed(deadline_)) {
        useful_ = index;
      } else {
        Enlist(index, node, under_way_.size() < kMaxAttempts, begun);
      }
    }
    return begun;
  }

  void Enlist(size_t want, const SharedNode& node, bool may_begin, std::vector<Attempt*>& begun)
      KVTRIE_REQUIRES(mutex_) {
    const size_t stream = want % node_streams_;
    auto found =
        std::ranges::find_if(begun, [&](const Attempt* one) { return one->node == node && one->stream == stream; });
    if (found == begun.end()) {
      if (!may_begin) return;
      attempts_.emplace_back().node = node;
      attempts_.back().stream = stream;
      attempts_.back().timeout = node->hedge_after();
      under_way_.push_back(&attempts_.back());
      found = begun.insert(found, &attempts_.back());
    }
    if ((*found)->wants.size() == kMaxPaths) return;
    (*found)->wants.push_back(want);
    (*found)->arrived.push_back(false);
    ++wants_[want].attempts;
    wants_[want].replicas.NoteAsked(node);
    node->AddLoad(1);
  }

  void Prepare(Attempt& attempt) KVTRIE_REQUIRES(mutex_) {
    attempt.window_bytes =
        std::max<uint32_t>(kMiB, FetchWindowBytes(job_->arriving) / static_cast<uint32_t>(under_way_.size()));
  }

  void Launch(Attempt& attempt) KVTRIE_REQUIRES(mutex_) {
    Prepare(attempt);
    EventLoop* const current = EventLoop::Current();
    Spawn(current != nullptr ? *current : EventLoop::NextShared(), Perform(attempt));
    ++running_;
  }

  // Returns when to look again.
  Deadline HedgeTheSlow() KVTRIE_REQUIRES(mutex_) {
    Deadline next = After(std::chrono::seconds(1));
    for (Attempt* slow : std::vector(under_way_)) {
      if (slow->stop.stop_requested()) continue;
      if (!slow->unpacking && Passed(slow->heard + slow->timeout)) {
        slow->timeout *= 2;
        Hedge(*slow);
      }
      next = std::min(next, (slow->unpacking ? Clock::now() : slow->heard) + slow->timeout);
    }
    return next;
  }

  void Hedge(Attempt& slow) KVTRIE_REQUIRES(mutex_) {
    if (std::ranges::find(slow.arrived, false) == slow.arrived.end()) slow.stop.request_stop();
    std::vector<Attempt*> begun;
    for (size_t slot = 0; slot < slow.wants.size() && slow.wants[slot] < useful_; ++slot) {
      if (slow.arrived[slot]) continue;
      if (const SharedNode node = wants_[slow.wants[slot]].replicas.Best(true))
        Enlist(slow.wants[slot], node, true, begun);
    }
    for (Attempt* hedge : begun) {
      slow.contested = hedge->contested = hedge->is_hedge = true;
      context_->counters->hedges->Increment();
      Launch(*hedge);
    }
  }

  // Nothing past a path that is lost can count.
  void StopIfUseless(Attempt& attempt) const KVTRIE_REQUIRES(mutex_) {
    if (attempt.wants.back() < useful_) return;
    for (size_t slot = 0; attempt.wants[slot] < useful_; ++slot) {
      if (!attempt.arrived[slot]) return;
    }
    attempt.stop.request_stop();
  }

  Task<> Perform(Attempt& attempt) {
    Unpacker::Unpacked unpacked;  // It stands if the transfer throws.
    Status ending;
    try {
      for (const size_t want : attempt.wants) unpacked.ends.push_back(job_->paths[want].range.begin);
      unpacked.spoiled = unpacked.ends;
      ending = co_await Transfer(attempt, unpacked);
    } catch (const std::exception& error) {
      ending = Error(Code::kExhausted, "the client is out of memory or threads: ", error.what());
    }
    const MutexLock lock(mutex_);
    --running_;
    changed_.Notify();
    Settle(attempt, ending, unpacked);
    for (Attempt* other : under_way_) other->other_ended.Notify();
  }

  Task<Status> Transfer(Attempt& attempt, Unpacker::Unpacked& unpacked) {
    v1::FetchRequest request;
    std::vector<const BlockPath*> paths;
    paths.reserve(attempt.wants.size());
    for (const size_t want : attempt.wants)
      AddToWire(*paths.emplace_back(&job_->paths[want]), *request.mutable_paths());
    for (const Part& part : job_->shard) ToWire(part, *request.add_share());
    request.set_arriving(job_->arriving);
    request.set_sparse_heartbeats(true);
    request.set_window_bytes(attempt.window_bytes);

    const std::stop_token stop = attempt.stop.get_token();
    const std::unique_ptr<Unpacker> unpacker = job_->make_unpacker(paths, *attempt.node, stop);
    const Transport::FrameSink sink = {[&](FetchedFrame& frame) { return Hear(attempt, *unpacker, frame); },
                                       job_->staging};
    Status ending = co_await attempt.node->transport().Fetch(request, sink, deadline_, stop);
    {
      const MutexLock lock(mutex_);
      attempt.unpacking = true;
    }
    unpacked = co_await unpacker->Finish(ending.ok());
    if (unpacked.fault && unpacked.fault->status.code() == Code::kDamaged) {
      const Deadline until = std::min(deadline_, After(context_->router->lookup_timeout()));
      co_await ReportDamage(attempt.node->channel(), unpacked.fault->segment_id, unpacked.fault->undecodable, until);
    }
    co_return ending;
  }

  Task<Status> Hear(Attempt& attempt, Unpacker& unpacker, FetchedFrame& frame) {
    const bool heartbeat = frame.bytes.span.empty();
    const std::vector<const Attempt*> decoding = NoteHeard(attempt, frame);
    while (!AllFinished(decoding)) {
      frame.bytes.Keep();
      co_await attempt.other_ended.Wait();
    }
    if (attempt.stop.stop_requested()) co_return Error(Code::kUnavailable, "the fetch was stopped");
    if (frame.path >= attempt.wants.size()) co_return Damaged("the node sent a frame that was not asked for");
    Result<bool> whole = false;
    if (!heartbeat) whole = co_await unpacker.Accept(frame);
    const MutexLock lock(mutex_);
    attempt.unpacking = false;
    attempt.heard = After(heartbeat ? frame.next_within : std::chrono::milliseconds());
    if (whole.ok() && *whole) {
      attempt.arrived[frame.path] = true;
      StopIfUseless(attempt);
    }
    co_return whole.status();
  }

  // Returns the attempts that have lost to this one and may still be decoding into the same rows.
  std::vector<const Attempt*> NoteHeard(Attempt& attempt, const FetchedFrame& frame) {
    const MutexLock lock(mutex_);
    bytes_ += frame.bytes.span.size();
    attempt.unpacking = true;
    attempt.node->NoteGap(std::max(Clock::now() - attempt.heard, Clock::duration()));
    std::vector<const Attempt*> decoding;
    if (attempt.stop.stop_requested()) return decoding;
    attempt.has_spoken = true;
    if (!std::exchange(attempt.contested, false)) return decoding;
    for (Attempt* other : under_way_) {
      if (other == &attempt || !other->Overlaps(attempt)) continue;
      if (other->stop.request_stop() && (other->has_spoken || !other->is_hedge)) other->node->NoteOutrun();
      if (other->has_spoken) decoding.push_back(other);
    }
    return decoding;
  }

  bool AllFinished(const std::vector<const Attempt*>& attempts) {
    if (attempts.empty()) return true;
    const MutexLock lock(mutex_);
    return std::ranges::all_of(attempts, &Attempt::finished);
  }

  void Settle(Attempt& attempt, const Status& ending, const Unpacker::Unpacked& unpacked) KVTRIE_REQUIRES(mutex_) {
    attempt.finished = true;
    std::erase(under_way_, &attempt);
    attempt.node->AddLoad(-std::ssize(attempt.wants));
    const bool stopped = attempt.stop.stop_requested();
    const std::optional<Unpacker::Fault>& fault = unpacked.fault;
    if (!stopped && !fault && ending.code() == Code::kUnavailable) attempt.node->NoteFailure(ending);

    for (size_t slot = 0; slot < attempt.wants.size(); ++slot) {
      Want& want = wants_[attempt.wants[slot]];
      --want.attempts;
      want.replicas.NoteEnded(attempt.node);
      if (!unpacked.spoiled.empty()) want.LoseFrom(unpacked.spoiled[slot]);
      want.end = std::max(want.end, unpacked.ends[slot]);
      const bool at_fault = fault && fault->path == slot && (!stopped || fault->status.code() == Code::kDamaged);
      if (IsWhole(attempt.wants[slot])) {
        if (!want.supplier) want.supplier = attempt.node;
      } else if (at_fault || (!stopped && !fault)) {
        // The hand-off that the node waited for has ended, and it may have the same tokens from another.
        if (at_fault || !job_->arriving || ending.code() != Code::kNotFound) {
          want.replicas.NoteFailed(attempt.node);
          want.failed_once = true;
        }
        want.NoteError(at_fault ? fault->status : ending);
      } else if (!stopped || (attempt.is_hedge && !attempt.has_spoken)) {
        want.replicas.NoteUntried(attempt.node);
      }
    }
  }

  Outcome Conclude() {
    const MutexLock lock(mutex_);
    Outcome outcome = {.bytes = bytes_};
    Repairs repairs;
    for (size_t index = 0; index < wants_.size(); ++index) {
      const Want& want = wants_[index];
      outcome.tokens = want.end;
      if (!want.supplier) {
        outcome.reason = want.error;
        break;
      }
      if (want.failed_once) context_->counters->failovers->Increment();
      if (want.failed_once || job_->placements[index]->needs_repair()) repairs.Add(want.supplier, job_->paths[index]);
    }
    Count(*context_->counters->repairs, repairs.Send());
    return outcome;
  }

  const PipelineContext* context_;
  const FetchJob* job_;
  Deadline deadline_;
  size_t node_streams_;

  Signal changed_;

  Mutex mutex_;  // An attempt's node and wants are fixed once it runs.
  size_t running_ KVTRIE_GUARDED_BY(mutex_) = 0;
  std::vector<Want> wants_ KVTRIE_GUARDED_BY(mutex_);
  size_t useful_ KVTRIE_GUARDED_BY(mutex_);  // The paths before the first that is lost.
  std::list<Attempt> attempts_ KVTRIE_GUARDED_BY(mutex_);
  std::vector<Attempt*> under_way_ KVTRIE_GUARDED_BY(mutex_);
  uint64_t bytes_ KVTRIE_GUARDED_BY(mutex_) = 0;
};

}  // namespace

Task<> ReportDamage(Channel& node, uint64_t segment_id, bool undecodable, Deadline deadline) {
  v1::ReportDamageRequest report;
  report.set_segment_id(segment_id);
  report.set_undecodable(undecodable);
  const auto answered = std::make_shared<Signal>();
  node.Start<v1::ReportDamageResponse>(report, deadline, [answered](const auto& /*answer*/) { answered->Notify(); });
  co_await answered->Wait();
}

Task<Outcome> Fetch(const PipelineContext& context, const FetchJob& job, Deadline deadline) {
  Fetcher fetcher(context, job, deadline);
  co_return co_await fetcher.Run();
}

}  // namespace kvtrie
