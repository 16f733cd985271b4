// What passes between an engine and its hand-off while prefill runs.
#pragma once

#include <bitset>
#include <condition_variable>
#include <functional>
#include <optional>
#include <stop_token>

#include "common/async/signal.h"
#include "common/base/deadline.h"
#include "common/base/geometry.h"

namespace kvtrie {

// Any thread may call.
class Readiness {
 public:
  // The model's layers, and one more for the state.
  using Layers = std::bitset<kMaxLayers + 1>;
  static constexpr Part kState = {kMaxLayers, kMaxLayers + 1};

  static bool Covers(const Layers& ready, const Part& part) {
    uint32_t layer = part.layer_begin;
    while (layer < part.layer_end && ready[layer]) ++layer;
    return layer == part.layer_end;
  }

  static Status GivenUp() { return {Code::kNotFound, "the hand-off was given up"}; }

  // For KV on a GPU: the first hears of layers before the put does. It is called before any other.
  void Watch(std::function<void(const Layers&)> on_mark, std::function<void()> on_cancel) {
    on_mark_ = std::move(on_mark);
    on_cancel_ = std::move(on_cancel);
  }

  void Mark(const Layers& layers) {
    if (on_mark_) on_mark_(layers);
    const MutexLock lock(mutex_);
    ready_ |= layers;
    changed_->Notify();
  }

  void Cancel() {
    cancel_.request_stop();
    changed_->Notify();
    if (on_cancel_) on_cancel_();
  }

  // Waits until more is ready than `seen`. One task may call.
  Task<Result<Layers>> AwaitMore(Layers seen, Deadline deadline) {
    while (true) {
      const Layers now = ready();
      if (cancelled()) co_return GivenUp();
      if (now != seen) co_return now;
      if (Passed(deadline))
        co_return Error(Code::kDeadlineExceeded, "the deadline passed before all layers were ready");
      co_await changed_->Wait(deadline);
    }
  }

  [[nodiscard]] bool cancelled() const { return cancel_.stop_requested(); }
  [[nodiscard]] std::stop_token stop_token() const { return cancel_.get_token(); }

  // Notified of marks and of a cancel. That same task may wait on it for other things too.
  [[nodiscard]] const std::shared_ptr<Signal>& changed() const { return changed_; }

  // Says whether readers can find the whole prompt now, or why the request is wrong.
  // Only the first call counts.
  void Announce(const Result<bool>& found) {
    const MutexLock lock(mutex_);
    announced_ = announced_.value_or(found);
    announcement_.notify_all();
  }

  Result<bool> AwaitAnnouncement() {
    const MutexLock lock(mutex_);
    while (!announced_) announcement_.wait(mutex_);
    return *announced_;
  }

 private:
  Layers ready() {
    const MutexLock lock(mutex_);
    return ready_;
  }

  std::function<void(const Layers&)> on_mark_;
  std::function<void()> on_cancel_;
  std::stop_source cancel_;
  const std::shared_ptr<Signal> changed_ = std::make_shared<Signal>();
  Mutex mutex_;
  std::condition_variable_any announcement_;
  Layers ready_ KVTRIE_GUARDED_BY(mutex_);
  std::optional<Result<bool>> announced_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
