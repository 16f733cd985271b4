// A client's picture of the cluster.
#pragma once

#include <functional>
#include <vector>

#include "client/lookup/node_client.h"
#include "client/lookup/split_cache.h"
#include "common/async/signal.h"
#include "common/base/mutex.h"
#include "common/cluster/view.h"
#include "common/rpc/credentials.h"

namespace kvtrie {

using TransportMaker = std::function<Result<std::unique_ptr<Transport>>(std::shared_ptr<Channel>)>;

struct Topology {
  View view;                      // Empty until a node has answered.
  std::vector<SharedNode> links;  // One for each member, or until then for each seed.

  [[nodiscard]] bool known() const { return view.fingerprint() != 0; }
};

// Any thread may call.
class Router {
 public:
  // `seeds` is one address or more, with commas between. It sends nothing yet.
  static Result<std::unique_ptr<Router>> Make(std::string_view seeds, const Credentials& credentials,
                                              TransportMaker make_transport, Clock::duration lookup_timeout);

  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;
  ~Router() { loop_->Stop(); }

  [[nodiscard]] Clock::duration lookup_timeout() const { return lookup_timeout_; }
  [[nodiscard]] SplitCache& splits() { return splits_; }
  std::shared_ptr<const Topology> topology();

  // Takes up the view that `source` gave.
  void Adopt(View view, const SharedNode& source);

  // Asks the seeds and a few members for their view, in the background. For when the owners of a placement range are
  // all gone. The signal comes with a new view, or when all have answered. It is null if they were asked just now.
  std::shared_ptr<Signal> Refresh();

 private:
  Router(TransportMaker make_transport, Clock::duration lookup_timeout)
      : make_transport_(std::move(make_transport)), lookup_timeout_(lookup_timeout) {}

  [[nodiscard]] Result<SharedNode> NewNode(Address address) const;

  const TransportMaker make_transport_;
  const Clock::duration lookup_timeout_;
  const std::shared_ptr<RpcLoop> loop_ = std::make_shared<RpcLoop>();
  std::shared_ptr<Keyring> keyring_;
  std::vector<SharedNode> seeds_;
  SplitCache splits_;

  Mutex mutex_;
  std::shared_ptr<const Topology> topology_ KVTRIE_GUARDED_BY(mutex_);
  Deadline next_refresh_ KVTRIE_GUARDED_BY(mutex_);
  size_t next_member_ KVTRIE_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvtrie
