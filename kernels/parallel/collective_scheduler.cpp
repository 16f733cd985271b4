#include "kernels/parallel/collective_scheduler.h"

#include <algorithm>
#include <utility>

namespace kvtrie {
namespace {

constexpr size_t kRememberedDrops = 4096;

template <typename Range, typename Value>
bool Lists(const Range& range, const Value& value) {
  return std::ranges::find(range, value) != range.end();
}

}  // namespace

Status CollectiveScheduler::Attend(const CollectiveOp& op, Deadline deadline,
                                   const std::function<Status(Team&)>& action) {
  const MutexLock lock(mutex_);
  const auto request = requests_.insert(requests_.end(), {op, deadline, &action});
  const auto is_over = [&]() KVTRIE_REQUIRES(mutex_) {
    return request->result || !error_.ok() || Lists(dropped_, op.job);
  };
  changed_.wait_until(mutex_, deadline, is_over);
  request->withdrawn = true;
  changed_.wait(mutex_, [&]() KVTRIE_REQUIRES(mutex_) { return !request->listed; });
  const bool late = !is_over();
  const std::optional<Status> result = std::move(request->result);
  requests_.erase(request);
  if (result) return *result;
  if (late) return Error(Code::kDeadlineExceeded, "the deadline passed before all ranks were ready at one step");
  return error_.ok() ? Error(Code::kUnavailable, "another rank has dropped the request") : error_;
}

void CollectiveScheduler::Drop(uint64_t job) {
  const MutexLock lock(mutex_);
  if (Lists(dropped_, job)) return;
  Remember(job);
  if (to_drop_.size() < kRememberedDrops) to_drop_.push_back(job);
}

Status CollectiveScheduler::error() {
  const MutexLock lock(mutex_);
  return error_;
}

Status CollectiveScheduler::Step(Deadline puts_until) {
  KVTRIE_RETURN_IF_ERROR(error());
  puts_until_ = puts_until;
  std::vector<Request*> listed;
  Status status;
  try {
    const Result<std::vector<Bytes>> heard = team_->Exchange(ListOwn(listed));
    status = heard.status();
    std::vector<List> lists(status.ok() ? heard->size() : 0);
    for (size_t rank = 0; rank < lists.size(); ++rank) {
      FieldReader reader((*heard)[rank]);
      lists[rank].ops = reader.ReadArray<CollectiveOp>(reader.Read<uint32_t>());
      lists[rank].dropped = reader.ReadArray<uint64_t>(reader.Read<uint32_t>());
    }
    if (status.ok()) {
      Hold(lists, listed);
      status = team_->status();
    }
  } catch (const std::exception& error) {
    // The others are somewhere in a collective op's collectives, and will time out.
    status = Error(Code::kExhausted, "this rank ran out of memory in a step: ", error.what());
  }
  const MutexLock lock(mutex_);
  for (Request* request : listed) request->listed = false;
  changed_.notify_all();
  return error_ = status;
}

Bytes CollectiveScheduler::ListOwn(std::vector<Request*>& listed) {
  const MutexLock lock(mutex_);
  for (Request& request : requests_) {
    // A job that is asked for twice at once would be held twice on one rank and once on another.
    const auto same_job = [&](const Request* other) { return other->op.job == request.op.job; };
    if (request.result || request.withdrawn || Lists(dropped_, request.op.job)) continue;
    if (std::ranges::any_of(listed, same_job)) continue;
    listed.push_back(&request);
    request.listed = true;
  }
  std::ranges::stable_sort(listed, {}, &Request::deadline);  // Puts that took turns might all end late.
  Bytes message;
  AppendField(message, static_cast<uint32_t>(listed.size()));
  for (const Request* request : listed) AppendField(message, request->op);
  AppendField(message, static_cast<uint32_t>(to_drop_.size()));
  AppendBytes(message, BytesOf(std::span(to_drop_)));
  to_drop_.clear();
  return message;
}

// What is held depends only on what the ranks have exchanged.
void CollectiveScheduler::Hold(const std::vector<List>& lists, std::span<Request* const> listed) {
  std::vector<uint64_t> dropped;
  for (const List& list : lists) dropped.insert(dropped.end(), list.dropped.begin(), list.dropped.end());
  bool has_held_put = false;
  bool has_time = true;
  for (const CollectiveOp& op : lists.front().ops) {
    size_t present = 0;
    for (const List& list : lists) {
      const auto same = std::ranges::find(list.ops, op.job, &CollectiveOp::job);
      if (same != list.ops.end()) *same == op ? void(++present) : dropped.push_back(op.job);
    }
    if (present < lists.size()) continue;
    if (op.is_put && std::exchange(has_held_put, true)) {
      has_time = has_time && AllHaveTime();
      if (!has_time) continue;
    }
    Request& request = **std::ranges::find(listed, op, &Request::op);
    Status result = (*request.action)(*team_);
    const MutexLock lock(mutex_);
    request.result = std::move(result);
  }
  const MutexLock lock(mutex_);
  for (const uint64_t job : dropped) Remember(job);
}

bool CollectiveScheduler::AllHaveTime() {
  const Result<std::vector<Bytes>> late = team_->Exchange(Bytes(Passed(puts_until_) ? 1 : 0));
  return late.ok() && std::ranges::all_of(*late, [](const Bytes& one) { return one.empty(); });
}

void CollectiveScheduler::Remember(uint64_t job) {
  dropped_.push_back(job);
  if (dropped_.size() > kRememberedDrops) dropped_.pop_front();
  changed_.notify_all();
}

}  // namespace kvtrie
