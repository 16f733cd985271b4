#include "client/read/fetcher.h"

#include <algorithm>
#include <condition_variable>
#include <list>

#include "client/lookup/replica_choice.h"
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
  std::future<void> thread;

  [[nodiscard]] bool Overlaps(const Attempt& other) const {
    return std::ranges::any_of(wants, [&other](size_t want) { return std::ranges::binary_search(other.wants, want); });
  }
};

// Of attempts that race for a path, the first to hear from its node wins and stops the others.
class Fetcher {
 public:
  Fetcher(const PipelineContext& context, const FetchJob& job, Deadline deadline)
      : context_(&context), job_(&job), deadline_(deadline), useful_(job.paths.size()) {
    wants_.reserve(useful_);
    for (size_t index = 0; index < useful_; ++index) {
      const TokenRange range = job.paths[index].range;
      wants_.push_back({ReplicaChoice(*job.placements[index], range), range.begin});
    }
  }

  Fetcher(const Fetcher&) = delete;
  Fetcher& operator=(const Fetcher&) = delete;

  // Attempts are still under way only if a thread could not be started.
  ~Fetcher() {
    for (Attempt& attempt : attempts_) attempt.stop.request_stop();
    for (const Attempt& attempt : attempts_) {
      if (attempt.thread.valid()) attempt.thread.wait();
    }
  }

  Outcome Run() {
    const std::stop_callback on_stop(job_->stop, [this] { Abandon(); });
    std::unique_lock lock(mutex_);
    while (true) {
      std::vector<Attempt*> begun = Assign();
      if (under_way_.size() == 1 && begun.size() == 1 && !CanBeHedged(*begun.front())) {
        lock.unlock();
        Perform(*begun.front());
        lock.lock();
        continue;
      }
      for (Attempt* attempt : begun) Launch(*attempt);
      if (under_way_.empty()) break;
      for (Attempt* attempt : under_way_) StopIfUseless(*attempt);
      changed_.wait_until(lock, HedgeTheSlow());
    }
    return Conclude();
  }

 private:
  [[nodiscard]] bool IsWhole(size_t want) const { return wants_[want].end == job_->paths[want].range.end; }

  [[nodiscard]] bool CanBeHedged(const Attempt& attempt) const {
    return std::ranges::any_of(attempt.wants, [this](size_t want) { return wants_[want].replicas.has_spare(); });
  }

  void Abandon() {
    const std::scoped_lock lock(mutex_);
    useful_ = 0;
    for (Attempt* attempt : under_way_) attempt->stop.request_stop();
    changed_.notify_all();
  }

  // Gives a replica to each path that needs one.
  std::vector<Attempt*> Assign() {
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

  void Enlist(size_t want, const SharedNode& node, bool may_begin, std::vector<Attempt*>& begun) {
    auto found = std::ranges::find(begun, node, &Attempt::node);
    if (found == begun.end()) {
      if (!may_begin) return;
      attempts_.push_back({.node = node, .timeout = node->hedge_after()});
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

  void Launch(Attempt& attempt) {
    attempt.thread = context_->transfer_threads->Submit([this, &attempt] { Perform(attempt); });
  }

  // Returns when to look again.
  Deadline HedgeTheSlow() {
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

  void Hedge(Attempt& slow) {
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
  void StopIfUseless(Attempt& attempt) const {
    if (attempt.wants.back() < useful_) return;
    for (size_t slot = 0; attempt.wants[slot] < useful_; ++slot) {
      if (!attempt.arrived[slot]) return;
    }
    attempt.stop.request_stop();
  }

  // It runs without the lock.
  void Perform(Attempt& attempt) {
    Unpacker::Unpacked unpacked;  // It stands if the transfer throws.
    for (const size_t want : attempt.wants) unpacked.ends.push_back(job_->paths[want].range.begin);
    unpacked.spoiled = unpacked.ends;
    Status ending;
    try {
      ending = Transfer(attempt, unpacked);
    } catch (const std::exception& error) {
      ending = Error(Code::kExhausted, "the client is out of memory or threads: ", error.what());
    }
    const std::scoped_lock lock(mutex_);
    Settle(attempt, ending, unpacked);
    changed_.notify_all();
  }

  Status Transfer(Attempt& attempt, Unpacker::Unpacked& unpacked) {
    v1::FetchRequest request;
    std::vector<const BlockPath*> paths;
    paths.reserve(attempt.wants.size());
    for (const size_t want : attempt.wants)
      AddToWire(*paths.emplace_back(&job_->paths[want]), *request.mutable_paths());
    for (const Part& part : job_->shard) ToWire(part, *request.add_share());
    request.set_arriving(job_->arriving);

    const std::unique_ptr<Unpacker> unpacker = job_->make_unpacker(paths, *attempt.node, attempt.stop.get_token());
    const auto sink = [&](const FetchedFrame& frame) { return Hear(attempt, *unpacker, frame); };
    Status ending = attempt.node->transport().Fetch(request, sink, deadline_, attempt.stop.get_token());
    {
      const std::scoped_lock lock(mutex_);
      attempt.unpacking = true;
    }
    unpacked = unpacker->Finish(ending.ok());
    if (unpacked.fault && unpacked.fault->status.code() == Code::kDamaged) {
      ReportDamage(attempt.node->channel(), unpacked.fault->segment_id, unpacked.fault->undecodable,
                   std::min(deadline_, After(context_->router->lookup_timeout())));
    }
    return ending;
  }

  Status Hear(Attempt& attempt, Unpacker& unpacker, const FetchedFrame& frame) {
    std::unique_lock lock(mutex_);
    bytes_ += frame.bytes.size();
    attempt.unpacking = true;
    attempt.node->NoteGap(Clock::now() - attempt.heard);
    if (attempt.contested && !attempt.stop.stop_requested()) Win(attempt, lock);
    if (attempt.stop.stop_requested()) return Error(Code::kUnavailable, "the fetch was stopped");
    if (frame.path >= attempt.wants.size()) return Damaged("the node sent a frame that was not asked for");
    attempt.has_spoken = true;
    lock.unlock();
    const Result<bool> whole = frame.bytes.empty() ? false : unpacker.Accept(frame);
    lock.lock();
    attempt.unpacking = false;
    attempt.heard = Clock::now();
    if (whole.ok() && *whole) {
      attempt.arrived[frame.path] = true;
      StopIfUseless(attempt);
    }
    return whole.status();
  }

  // The losers that have heard from their nodes may still be decoding into the same rows, so it waits for those.
  void Win(Attempt& winner, std::unique_lock<std::mutex>& lock) {
    winner.contested = false;
    winner.has_spoken = true;
    std::vector<const Attempt*> decoding;
    for (Attempt* other : under_way_) {
      if (other == &winner || !other->Overlaps(winner)) continue;
      if (other->stop.request_stop() && (other->has_spoken || !other->is_hedge)) other->node->NoteOutrun();
      if (other->has_spoken) decoding.push_back(other);
    }
    changed_.wait(lock, [&decoding] { return std::ranges::all_of(decoding, &Attempt::finished); });
  }

  void Settle(Attempt& attempt, const Status& ending, const Unpacker::Unpacked& unpacked) {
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

  std::mutex mutex_;  // Guards the rest. An attempt's node and wants are fixed once it runs.
  std::condition_variable changed_;
  std::vector<Want> wants_;
  size_t useful_;  // The paths before the first that is lost.
  std::list<Attempt> attempts_;
  std::vector<Attempt*> under_way_;
  uint64_t bytes_ = 0;
};

}  // namespace

void ReportDamage(Channel& node, uint64_t segment_id, bool undecodable, Deadline deadline) {
  v1::ReportDamageRequest report;
  report.set_segment_id(segment_id);
  report.set_undecodable(undecodable);
  node.Ask<v1::ReportDamageResponse>(report, deadline).wait();
}

Outcome Fetch(const PipelineContext& context, const FetchJob& job, Deadline deadline) {
  return Fetcher(context, job, deadline).Run();
}

}  // namespace kvtrie
