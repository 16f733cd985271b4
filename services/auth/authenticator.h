#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "common/base/mutex.h"
#include "common/rpc/ip.h"
#include "services/auth/tenants.h"
#include "services/metrics.h"
#include "services/settings.h"

namespace kvtrie {

// What a caller has shown.
struct CallerCredentials {
  std::vector<std::string> names;  // Of a certificate that TLS has verified.
  std::optional<Digest> token;
  std::string acts_for;  // The tenant whose blocks a node moves. It counts only from one with all rights.
  Result<bool> is_own_user = false;
};

// Says who a caller is, and what it may do. Any thread may call.
class Authenticator {
 public:
  // It fails for settings that would let strangers in unasked.
  static Result<std::unique_ptr<Authenticator>> Open(const NodeSettings& settings, NodeMetrics& metrics);

  // It fails unless the caller has one of the rights.
  Result<Caller> Admit(const CallerCredentials& presented, Rights wanted, Deadline deadline);

  // Whether the connection from this HOST:PORT is of the user that runs the node. It is asked only where nothing else
  // identifies a caller, and is false until the node has said its port.
  [[nodiscard]] Result<bool> IsOwnUser(std::string_view peer) const;
  void SetPort(uint16_t port) { port_ = port; }

  // Counts a refusal.
  Status Deny(const Caller& caller, std::string_view what);

  // Reads the file of tenants again, and returns whether they have changed. One thread calls it.
  bool Reload();

  [[nodiscard]] bool authenticates() const { return authenticates_; }
  Shares shares() { return tenants()->shares; }

 private:
  Authenticator(const NodeSettings& settings, NodeMetrics& metrics, Tenants tenants, std::vector<Ip> loopback);

  std::shared_ptr<const Tenants> tenants();
  [[nodiscard]] Result<Grant> Identify(const CallerCredentials& presented, const Tenants& tenants) const;

  const std::filesystem::path file_;
  const std::string node_name_;
  const bool authenticates_;
  const std::vector<Ip> loopback_;  // Where it listens, if only its own user may call.
  std::atomic<uint16_t> port_ = 0;
  NodeMetrics* metrics_;
  std::string complaint_;  // About the file, as it was last logged.

  Mutex mutex_;
  std::shared_ptr<const Tenants> tenants_ KVTRIE_GUARDED_BY(mutex_);
  Deadline quiet_until_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
