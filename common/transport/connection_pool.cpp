#include "common/transport/connection_pool.h"

#include <utility>

#include "common/transport/dialer.h"

namespace kvtrie {

std::unique_ptr<Connection> ConnectionPool::Take(const Wait& wait) {
  const Deadline now = Clock::now();
  const Deadline give_up = now + std::min(options_.connect_wait, (wait.deadline - now) / 2);
  std::unique_lock lock(mutex_);
  for (bool waiting = true; waiting;) {
    while (!idle_.empty() && idle_.front().stale_at < now) idle_.pop_front();
    while (!idle_.empty()) {
      std::unique_ptr<Connection> connection = std::move(idle_.back().connection);
      idle_.pop_back();
      if (connection->pipe().Quiet()) return connection;
    }
    if (!dialing_) {
      if (now < retry_at_) break;
      dialed_at_ = Clock::now();
      dialer_ = std::jthread([this](const std::stop_token& stop) { Open(stop); });
      dialing_ = true;
    }
    waiting = changed_.wait_until(lock, wait.stop, std::min(give_up, dialed_at_ + options_.connect_wait),
                                  [this] { return !idle_.empty() || !dialing_; });
  }
  if (obstacle_.empty() || std::exchange(said_, true) || !options_.say) return nullptr;
  const std::string line = "falling back to gRPC for " + Printable(obstacle_);
  lock.unlock();
  options_.say(line);
  return nullptr;
}

void ConnectionPool::Give(std::unique_ptr<Connection> connection) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back({std::move(connection), After(kIdleLimit / 2)});
  changed_.notify_all();
}

void ConnectionPool::DropIdle() {
  std::deque<Idle> dropped;
  const std::scoped_lock lock(mutex_);
  dropped.swap(idle_);
}

Status ConnectionPool::Blame(const Status& failure, Deadline deadline) const {
  if (failure.code() == Code::kUnavailable && Passed(deadline)) {
    return Error(Code::kDeadlineExceeded, node_->node().ToString(), ": the deadline passed");
  }
  return failure.ok() ? failure : Error(failure.code(), node_->node().ToString(), ": ", failure.message());
}

void ConnectionPool::Open(const std::stop_token& stop) {
  const auto dial = [&]() -> Result<std::unique_ptr<Connection>> {
    try {
      return Dial(*node_, options_.shared_memory, stop);
    } catch (const std::exception& error) {
      return Error(Code::kExhausted, error.what());
    }
  };
  Result<std::unique_ptr<Connection>> connection = dial();
  const std::scoped_lock lock(mutex_);
  if (connection.ok()) {
    idle_.push_back({*std::move(connection), After(kIdleLimit / 2)});
    pause_ = kFirstPause;
  } else {
    if (connection.status().code() == Code::kNotFound) obstacle_ = connection.status().message();
    retry_at_ = After(pause_);
    pause_ = std::min(2 * pause_, kLongestPause);
  }
  dialing_ = false;
  changed_.notify_all();
}

}  // namespace kvtrie
