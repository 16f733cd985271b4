#include "common/async/byte_budget.h"

namespace kvtrie {

Task<Result<ByteBudget::Grant>> ByteBudget::Take(uint64_t bytes, Deadline deadline, std::stop_token stop) {
  Waiter waiter;
  waiter.bytes = std::min(bytes, limit_);
  if (!Join(waiter)) {
    const std::stop_callback wake(std::move(stop), [&waiter] { waiter.signal.Notify(); });
    co_await waiter.signal.Wait(deadline);
    if (!Leave(waiter)) co_return Error(Code::kExhausted, "other transfers kept all ", limit_, " bytes in flight");
  }
  const auto give_back = [taken = waiter.bytes](ByteBudget* budget) {
    const MutexLock lock(budget->mutex_);
    budget->free_ += taken;
    budget->Serve();
  };
  co_return Grant(this, give_back);
}

bool ByteBudget::Join(Waiter& waiter) {
  const MutexLock lock(mutex_);
  waiters_.push_back(&waiter);
  Serve();
  return waiter.granted;
}

bool ByteBudget::Leave(Waiter& waiter) {
  const MutexLock lock(mutex_);
  if (waiter.granted) return true;
  waiters_.remove(&waiter);
  Serve();
  return false;
}

void ByteBudget::Serve() {
  for (; !waiters_.empty() && waiters_.front()->bytes <= free_; waiters_.pop_front()) {
    free_ -= waiters_.front()->bytes;
    waiters_.front()->granted = true;
    waiters_.front()->signal.Notify();
  }
}

}  // namespace kvtrie
