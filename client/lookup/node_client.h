// A client's way to one node, and what it has learned of that node's health.
#pragma once

#include <atomic>
#include <memory>

#include "common/base/mutex.h"
#include "common/rpc/channel.h"
#include "common/transport/transport.h"

namespace kvtrie {

// Any thread may call.
class NodeClient : public std::enable_shared_from_this<NodeClient> {
 public:
  // The breaker. A refusal is cheap to meet again, so it lapses after a moment. Silence costs a timeout, so it lasts
  // until a probe in the background is answered.
  enum class Health : uint8_t { kSound, kRefusing, kSilent };

  using LookupDone = std::function<void(Result<v1::LookupResponse>)>;

  NodeClient(std::shared_ptr<RpcLoop> loop, std::shared_ptr<Channel> channel, std::unique_ptr<Transport> transport,
             Clock::duration timeout)
      : loop_(std::move(loop)), channel_(std::move(channel)), transport_(std::move(transport)), timeout_(timeout) {}

  [[nodiscard]] Channel& channel() const { return *channel_; }
  [[nodiscard]] Transport& transport() const { return *transport_; }
  [[nodiscard]] std::string address() const { return channel_->node().ToString(); }

  // It takes the full timeout even if its caller has left, since only that tells a dead node from a hasty caller.
  void Lookup(const v1::LookupRequest& request, LookupDone done);

  // Sends a request whose loss does no harm.
  template <typename Response>
  void Tell(const google::protobuf::Message& request) {
    channel_->Tell<Response>(request, After(timeout_));
  }

  void NoteFailure(const Status& failure);
  Health health();

  // Since when it has owed an answer to a lookup and given none.
  Clock::time_point quiet_since();

  // How long a node is waited for when its replicas can stand in. One that has taken longer of late is slow.
  [[nodiscard]] Clock::duration grace() const { return timeout_ / 8; }
  void NoteSlow();
  bool slow();

  // What fetches know of it.
  void AddLoad(int64_t paths) { load_ += paths; }
  [[nodiscard]] int64_t load() const { return load_; }
  void NoteGap(Clock::duration between_frames);
  Clock::duration hedge_after();
  void NoteOutrun();
  bool suspect();

 private:
  void Probe();

  const std::shared_ptr<RpcLoop> loop_;  // The channel needs it, and findings may outlive their client.
  const std::shared_ptr<Channel> channel_;
  const std::unique_ptr<Transport> transport_;
  const Clock::duration timeout_;
  std::atomic<int64_t> load_ = 0;

  Mutex mutex_;
  Deadline refusing_until_ KVTRIE_GUARDED_BY(mutex_);
  Deadline outrun_until_ KVTRIE_GUARDED_BY(mutex_);
  Deadline slow_until_ KVTRIE_GUARDED_BY(mutex_);
  bool silent_ KVTRIE_GUARDED_BY(mutex_) = false;
  bool probing_ KVTRIE_GUARDED_BY(mutex_) = false;
  size_t unanswered_ KVTRIE_GUARDED_BY(mutex_) = 0;
  Clock::time_point quiet_since_ KVTRIE_GUARDED_BY(mutex_);
  Clock::duration usual_gap_ KVTRIE_GUARDED_BY(mutex_){};
};

using SharedNode = std::shared_ptr<NodeClient>;

}  // namespace kvtrie
