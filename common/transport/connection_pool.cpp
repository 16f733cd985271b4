#include "common/transport/connection_pool.h"

namespace kvtrie {
namespace {

std::atomic<size_t> pools_made = 0;

}  // namespace

ConnectionPool::ConnectionPool(std::shared_ptr<Channel> node, DirectOptions options)
    : node_(std::move(node)), options_(std::move(options)), first_loop_(pools_made++) {}

void ConnectionPool::Prepare(v1::Traffic traffic) {
  const MutexLock lock(mutex_);
  if (std::ranges::none_of(by_traffic_.at(traffic).open, &ClientConnection::usable)) StartDialing(traffic);
}

Task<std::shared_ptr<ClientConnection>> ConnectionPool::Take(v1::Traffic traffic, Deadline give_up,
                                                             const std::stop_token& stop) {
  const auto opened = std::make_shared<Signal>();
  const std::stop_callback wake(stop, [&opened] { opened->Notify(); });
  give_up = std::min(give_up, After(options_.connect_wait));
  while (true) {
    Deadline until = give_up;
    std::shared_ptr<ClientConnection> connection = Pick(traffic, opened, until);
    if (connection || Passed(until) || stop.stop_requested()) {
      Complain(connection != nullptr);
      co_return connection;
    }
    co_await opened->Wait(until);
  }
}

std::shared_ptr<ClientConnection> ConnectionPool::Pick(v1::Traffic traffic, const std::shared_ptr<Signal>& waiter,
                                                       Deadline& until) {
  const MutexLock lock(mutex_);
  const auto any_refused = [](const Connections& some) {
    return std::ranges::any_of(some.open, &ClientConnection::refused);
  };
  if (std::ranges::any_of(by_traffic_, any_refused)) {
    for (Connections& some : by_traffic_)
      std::ranges::for_each(std::exchange(some.open, {}), &ClientConnection::Retire);
  }
  Connections& own = by_traffic_.at(traffic);
  std::erase_if(own.open, [](const auto& connection) { return !connection->usable(); });
  const auto best = std::ranges::min_element(own.open, {}, &ClientConnection::load);
  // Open hand-offs are mostly idle, so their number says nothing of the need for another connection.
  const size_t most = traffic == v1::TRAFFIC_HAND_OFF ? 1 : EventLoop::SharedCount();
  if (own.open.empty() || ((*best)->load() > 0 && own.open.size() < most)) StartDialing(traffic);
  if (!own.open.empty()) return *best;
  until = std::min(until, own.dialing_since ? *own.dialing_since + options_.connect_wait : Deadline());
  if (!Passed(until)) own.waiters.push_back(waiter);
  return nullptr;
}

// The ticket is asked for here, since the channel may not be used once its client is gone.
void ConnectionPool::StartDialing(v1::Traffic traffic) {
  Connections& own = by_traffic_.at(traffic);
  if (own.dialing_since || !Passed(retry_at_)) return;
  EventLoop& loop = EventLoop::Shared(first_loop_ + own.open.size());
  const DialOptions options = {node_->node(), node_->encrypts(), traffic,
                               Passed(rings_off_until_) ? options_.choice : TransportChoice::kTcp,
                               closing_.get_token()};
  tasks_.Spawn(loop, Open(shared_from_this(), options, AskForTicket(*node_)));
  own.dialing_since = Clock::now();
}

Task<> ConnectionPool::Open(std::shared_ptr<ConnectionPool> self, DialOptions options,
                            std::shared_ptr<TicketBox> ticket) {
  Dialed dialed;
  try {
    dialed = co_await Dial(options, ticket);
  } catch (const std::exception& error) {
    dialed.failure = Error(Code::kExhausted, error.what());
  }
  const std::shared_ptr<ClientConnection> connection = self->Note(options.traffic, std::move(dialed));
  self.reset();
  if (!connection) co_return;
  const std::stop_callback retire(options.stop, [&connection] { connection->Retire(); });
  co_await connection->Run();
}

std::shared_ptr<ClientConnection> ConnectionPool::Note(v1::Traffic traffic, Dialed dialed) {
  const MutexLock lock(mutex_);
  Connections& own = by_traffic_.at(traffic);
  own.dialing_since.reset();
  for (const std::weak_ptr<Signal>& waiter : std::exchange(own.waiters, {})) {
    if (const auto signal = waiter.lock()) signal->Notify();
  }
  if (Passed(rings_off_until_)) no_ring_ = dialed.no_ring;
  if (dialed.connection) {
    pause_ = kFirstPause;
    return own.open.emplace_back(
        std::make_shared<ClientConnection>(std::move(dialed.connection), node_->node().ToString()));
  }
  if (dialed.ring_failed) {
    rings_off_until_ = After(kLongestPause);
    return nullptr;
  }
  if (dialed.failure.code() == Code::kNotFound) obstacle_ = dialed.failure.message();
  retry_at_ = After(pause_);
  pause_ = std::min(2 * pause_, kLongestPause);
  return nullptr;
}

void ConnectionPool::Complain(bool has_connection) {
  MutexLock lock(mutex_);
  std::string line;
  if (!has_connection && !obstacle_.empty() && !std::exchange(told_obstacle_, true)) {
    line = "falling back to gRPC for " + obstacle_;
  } else if (options_.choice == TransportChoice::kUcx && !no_ring_.empty() && Passed(quiet_until_)) {
    line = Concat("RDMA was asked for, but frames go by TCP to ", node_->node().ToString(), ": ", no_ring_);
    quiet_until_ = After(std::chrono::minutes(1));
  }
  lock.unlock();
  if (!line.empty() && options_.say) options_.say(Printable(line));
}

void ConnectionPool::Close() {
  closing_.request_stop();
  if (EventLoop::Current() == nullptr) tasks_.Wait(After(std::chrono::seconds(1)));
}

}  // namespace kvtrie
