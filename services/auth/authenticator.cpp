#include "services/auth/authenticator.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>

#include "common/rpc/address.h"
#include "common/transport/ucx/options.h"
#include "services/auth/socket_owner.h"

namespace kvtrie {
namespace {

Result<std::vector<Ip>> LoopbackIpsOf(const std::string& listen) {
  const Result<Address> address = ParseAddress(listen);
  Result<std::vector<Ip>> ips = address.ok() ? Ip::Resolve(address->host) : address.status();
  if (!ips.ok()) return Invalid("cannot listen on ", listen, ": ", ips.status().message());
  if (std::ranges::all_of(*ips, &Ip::is_loopback)) return ips;
  return Invalid("--listen ", listen, " would let anyone who reaches it read and drop everything: give ",
                 "--tls-cert, --tls-key and --tls-ca, or else --allow-anonymous");
}

// RDMA goes around TLS.
Status CheckUcxSettings(const NodeSettings& settings) {
  const Result<std::string> rdma = RdmaTransportsIn(settings.ucx_transports);
  if (!rdma.ok()) return Invalid("--ucx-transports: ", rdma.status().message());
  if (rdma->empty())
    return settings.ucx_devices.empty() ? Status() : Invalid("--ucx-devices needs --ucx-transports, such as rc");
  if (settings.tls == Credentials() || settings.allow_plaintext_ucx) return {};
  return Invalid("with TLS, --ucx-transports needs --allow-plaintext-ucx");
}

Status CheckAccessSettings(const NodeSettings& settings) {
  const Credentials& tls = settings.tls;
  const bool encrypts = tls != Credentials();
  if (encrypts && (tls.tls_ca.empty() || tls.tls_cert.empty() || tls.tls_key.empty())) {
    return Invalid("TLS needs all of --tls-cert, --tls-key and --tls-ca");
  }
  if (!settings.tenants.empty()) {
    if (!encrypts) return Invalid("--tenants needs TLS: give --tls-cert, --tls-key and --tls-ca");
    if (settings.allow_anonymous) return Invalid("--allow-anonymous cannot be combined with --tenants");
  }
  if (encrypts && !settings.allow_anonymous && !settings.alone() && tls.tls_server_name.empty()) {
    return Invalid("a cluster with TLS needs --tls-server-name, by which nodes know each other from other callers");
  }
  return CheckUcxSettings(settings);
}

}  // namespace

Result<std::unique_ptr<Authenticator>> Authenticator::Open(const NodeSettings& settings, NodeMetrics& metrics) {
  KVTRIE_RETURN_IF_ERROR(CheckAccessSettings(settings));
  const bool own_user_only = settings.tls == Credentials() && !settings.allow_anonymous;
  Result<std::vector<Ip>> loopback = own_user_only ? LoopbackIpsOf(settings.listen) : std::vector<Ip>();
  KVTRIE_RETURN_IF_ERROR(loopback.status());
  Result<Tenants> tenants =
      settings.tenants.empty() ? Tenants() : Tenants::Read(settings.tenants, settings.tls.tls_server_name);
  if (!tenants.ok()) return Invalid("--tenants: ", tenants.status().message());
  return std::unique_ptr<Authenticator>(
      new Authenticator(settings, metrics, *std::move(tenants), *std::move(loopback)));
}

Authenticator::Authenticator(const NodeSettings& settings, NodeMetrics& metrics, Tenants tenants,
                             std::vector<Ip> loopback)
    : file_(settings.tenants),
      node_name_(CanonicalName(settings.tls.tls_server_name)),
      authenticates_(settings.tls != Credentials() && !settings.allow_anonymous),
      loopback_(std::move(loopback)),
      metrics_(&metrics),
      tenants_(std::make_shared<const Tenants>(std::move(tenants))) {
  metrics.tenants_file_valid.Set(1);
}

Result<Caller> Authenticator::Admit(const CallerCredentials& presented, Rights wanted, Deadline deadline) {
  const std::shared_ptr<const Tenants> known = tenants();
  const Result<Grant> grant = Identify(presented, *known);
  if (!grant.ok()) {
    metrics_->unauthenticated_callers.Increment();
    const MutexLock lock(mutex_);
    if (Passed(quiet_until_)) {
      spdlog::warn("refusing a caller: {}", grant.status().message());
      quiet_until_ = After(std::chrono::seconds(10));
    }
    return grant.status();
  }
  const auto share = known->shares.find(grant->tenant);
  Caller caller = {grant->tenant, deadline, grant->rights, share == known->shares.end() ? 0 : share->second};
  if (caller.HasAny(wanted)) return caller;
  if (file_.empty()) return Deny(caller, "call this without a certificate that has the nodes' --tls-server-name");
  return Deny(caller, wanted == kIsNode ? "act as a node" : "call this without the right " + NamesOf(wanted));
}

Result<bool> Authenticator::IsOwnUser(std::string_view peer) const {
  if (loopback_.empty()) return false;
  const Result<Address> address = ParseAddress(std::string(peer));
  const Result<std::vector<Ip>> ips = address.ok() ? Ip::Resolve(address->host) : address.status();
  if (!ips.ok()) return false;
  const Ip& ip = ips->front();
  bool found = false;
  for (const Ip& own : loopback_) {
    if (own.is_v6() != ip.is_v6()) continue;
    const Result<uid_t> owner = OwnerOfSocket({ip, address->port}, {own, port_});
    if (owner.status().code() == Code::kNotFound) continue;
    KVTRIE_RETURN_IF_ERROR(owner.status());
    if (*owner != geteuid()) return false;
    found = true;
  }
  return found;
}

Status Authenticator::Deny(const Caller& caller, std::string_view what) {
  metrics_->denied_callers.Increment();
  return Error(Code::kDenied, "a caller of the tenant ", caller.tenant, " may not ", what);
}

Result<Grant> Authenticator::Identify(const CallerCredentials& presented, const Tenants& tenants) const {
  const auto refuse = [](const auto&... pieces) { return Error(Code::kUnauthenticated, pieces...); };
  if (!file_.empty() && presented.token) {
    const auto found = tenants.by_token.find(*presented.token);
    if (found == tenants.by_token.end()) return refuse("the token is not that of any tenant");
    return found->second;
  }
  if (authenticates_ && presented.names.empty()) {
    return refuse("the node needs a client certificate", file_.empty() ? "" : " or a token");
  }
  KVTRIE_RETURN_IF_ERROR(presented.is_own_user.status());
  if (!loopback_.empty() && !*presented.is_own_user) {
    return refuse("without TLS, only the user that runs the node may call it, unless it has --allow-anonymous");
  }
  if (!authenticates_ || (!node_name_.empty() && std::ranges::count(presented.names, node_name_) > 0)) {
    return Grant{IsTenantName(presented.acts_for) ? presented.acts_for : kDefaultTenant, kAllRights};
  }
  if (file_.empty()) return Grant{kDefaultTenant, kMayRead | kMayWrite};
  Grant grant;
  for (const std::string& name : presented.names) {
    const auto found = tenants.by_certificate.find(name);
    if (found == tenants.by_certificate.end()) continue;
    if (grant.rights != 0 && grant.tenant != found->second.tenant) return refuse("the certificate names two tenants");
    grant = {found->second.tenant, grant.rights | found->second.rights};
  }
  if (grant.rights != 0) return grant;
  return refuse("the certificate of ", Printable(presented.names.front()), " is not that of any tenant");
}

bool Authenticator::Reload() {
  if (file_.empty()) return false;
  Result<Tenants> read = Tenants::Read(file_, node_name_);
  metrics_->tenants_file_valid.Set(read.ok() ? 1 : 0);
  if (std::exchange(complaint_, read.status().message()) != complaint_ && !read.ok()) {
    spdlog::error("keeping the previous tenants, since the file is invalid: {}", complaint_);
  }
  if (!read.ok() || *read == *tenants()) return false;
  spdlog::info("the tenants have changed, and are now {}", read->shares.size());
  const MutexLock lock(mutex_);
  tenants_ = std::make_shared<const Tenants>(*std::move(read));
  return true;
}

std::shared_ptr<const Tenants> Authenticator::tenants() {
  const MutexLock lock(mutex_);
  return tenants_;
}

}  // namespace kvtrie
