// Gets the ranks of an engine to run the same collectives in the same order, whatever goes wrong on one of them.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>

#include "common/base/mutex.h"
#include "kernels/parallel/accelerator.h"

namespace kvtrie {

// One turn of one job that the ranks do together.
struct CollectiveOp {
  uint64_t job = 0;
  std::array<uint8_t, 16> subject{};  // Ranks that differ in it mean different things by the job, which is dropped.
  uint64_t turn = 0;
  bool is_put = false;  // It may wait for a step that has time for it.

  bool operator==(const CollectiveOp&) const = default;
};

// A job's own thread asks for a collective op, and waits. At each step the ranks compare their lists, and hold the
// collective ops that all have asked for, by rank 0's deadlines. So no collective starts that a rank could miss.
class CollectiveScheduler {
 public:
  // The team must outlive it.
  explicit CollectiveScheduler(Team& team) : team_(&team) {}

  // Waits until a step has run `action`, and gives its result. Any thread may call. It fails without the action if the
  // deadline passes between steps, if a rank has dropped the job, or if the team has broken up.
  Status Attend(const CollectiveOp& op, Deadline deadline, const std::function<Status(Team&)>& action);

  // This rank will attend no more collective ops of the job. The others learn so at the next step.
  void Drop(uint64_t job);

  // All ranks call it equally often, from one thread each. Once `puts_until` has passed on any, no put's collective op
  // begins but the step's first. After a failure it returns at once.
  Status Step(Deadline puts_until = Deadline::max());

  // That of the step under way, for its actions.
  [[nodiscard]] Deadline puts_until() const { return puts_until_; }

  [[nodiscard]] const Team& team() const { return *team_; }

  // Why the team has broken up, if it has.
  [[nodiscard]] Status error();

 private:
  struct Request {
    CollectiveOp op;
    Deadline deadline;
    const std::function<Status(Team&)>* action = nullptr;
    bool listed = false;     // A step has told the others of it, so it stays until that step ends.
    bool withdrawn = false;  // No later step lists it.
    std::optional<Status> result;
  };

  struct List {
    std::vector<CollectiveOp> ops;
    std::vector<uint64_t> dropped;
  };

  Bytes ListOwn(std::vector<Request*>& listed);
  void Hold(const std::vector<List>& lists, std::span<Request* const> listed);
  bool AllHaveTime();
  void Remember(uint64_t job) KVTRIE_REQUIRES(mutex_);

  Team* team_;
  Deadline puts_until_;
  Mutex mutex_;
  std::condition_variable_any changed_;
  std::list<Request> requests_ KVTRIE_GUARDED_BY(mutex_);
  std::vector<uint64_t> to_drop_ KVTRIE_GUARDED_BY(mutex_);
  std::deque<uint64_t> dropped_
      KVTRIE_GUARDED_BY(mutex_);  // The latest, for a job that comes here after it was dropped elsewhere.
  Status error_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
