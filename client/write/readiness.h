// What passes between an engine and its hand-off while prefill runs.
#pragma once

#include <bitset>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>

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

  // For KV on a GPU: the first hears of layers before the put does. It is called before any other.
  void Watch(std::function<void(const Layers&)> on_mark, std::function<void()> on_cancel) {
    on_mark_ = std::move(on_mark);
    on_cancel_ = std::move(on_cancel);
  }

  void Mark(const Layers& layers) {
    if (on_mark_) on_mark_(layers);
    Change([&] { ready_ |= layers; });
  }

  void Cancel() {
    Change([this] { cancelled_ = true; });
    if (on_cancel_) on_cancel_();
  }

  // Waits until more is ready than `seen`.
  Result<Layers> AwaitMore(const Layers& seen, Deadline deadline) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline, [&] { return cancelled_ || ready_ != seen; });
    if (cancelled_) return Error(Code::kNotFound, "the hand-off was given up");
    if (ready_ == seen) return Error(Code::kDeadlineExceeded, "the deadline passed before all layers were ready");
    return ready_;
  }

  [[nodiscard]] bool cancelled() {
    const std::scoped_lock lock(mutex_);
    return cancelled_;
  }

  // Says whether readers can find the whole prompt now, or why the request is wrong.
  // Only the first call counts.
  void Announce(const Result<bool>& found) {
    Change([&] { announced_ = announced_.value_or(found); });
  }

  Result<bool> AwaitAnnouncement() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return announced_.has_value(); });
    return announced_.value_or(false);
  }

 private:
  template <typename Action>
  void Change(const Action& action) {
    const std::scoped_lock lock(mutex_);
    action();
    changed_.notify_all();
  }

  std::function<void(const Layers&)> on_mark_;
  std::function<void()> on_cancel_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Layers ready_;
  bool cancelled_ = false;
  std::optional<Result<bool>> announced_;
};

}  // namespace kvtrie
