#include "services/rpc/admission.h"

#include <numeric>

namespace kvtrie {
namespace {

uint64_t ShareOfMemory(const MemoryBudget& budget, uint64_t parts, uint64_t least_mib) {
  return std::max(budget.limit() / parts, least_mib * kMiB);
}

}  // namespace

Admission::Admission(MemoryBudget& budget, NodeMetrics& metrics)
    : budget_(&budget),
      metrics_(&metrics),
      limits_{ShareOfMemory(budget, 64, 4),
              ShareOfMemory(budget, 32, 4),
              ShareOfMemory(budget, 32, 4),
              ShareOfMemory(budget, 16, 32),
              ShareOfMemory(budget, 16, 48),
              256 * kMiB,
              512 * kThreadBytes} {}

Result<Admission::Slot> Admission::Enter(const Caller& caller, Kind kind, uint64_t bytes) {
  constexpr std::array kNames = {"writes", "hand-offs", "reads", "connections", "rings", "messages", "slow calls"};
  const auto index = static_cast<size_t>(kind);
  const bool is_transfer = kind <= Kind::kRead || kind == Kind::kGrpcThread;
  MutexLock lock(mutex_);
  if (closed_ && kind != Kind::kGrpcMessage) return Error(Code::kUnavailable, "the node is stopping");
  uint64_t& own = by_tenant_[caller.tenant][index];
  if (!caller.MayTake(own + bytes - 1, all_[index] + bytes - 1, limits_[index])) {
    if (is_transfer) metrics_->refused_transfers.Increment();
    return Error(Code::kExhausted, "the node's ", kNames[index], " take ", all_[index], " of the ", limits_[index],
                 " bytes that they may, ", own, " of them this tenant's");
  }
  own += bytes;
  all_[index] += bytes;
  if (is_transfer) ++transfers_;
  Charge();
  lock.unlock();
  return Slot(&own, [this, index, bytes, is_transfer](uint64_t* amount) {
    const MutexLock leaving(mutex_);
    *amount -= bytes;
    all_[index] -= bytes;
    Charge();
    if (is_transfer && --transfers_ == 0) left_.notify_all();
  });
}

void Admission::Charge() {
  const uint64_t taken =
      std::accumulate(all_.begin(), all_.begin() + static_cast<size_t>(Kind::kGrpcMessage), uint64_t{0});
  metrics_->transfer_bytes.Set(static_cast<double>(taken));
  const uint64_t before = std::exchange(charged_, taken - std::min(taken, kUnchargedBytes));
  if (charged_ > before) budget_->Overdraw(charged_ - before);
  if (charged_ < before) budget_->Give(before - charged_);
}

bool Admission::Close(Deadline deadline) {
  const MutexLock lock(mutex_);
  closed_ = true;
  while (transfers_ > 0 && !Passed(deadline)) left_.wait_until(mutex_, deadline);
  return transfers_ == 0;
}

}  // namespace kvtrie
