#include "common/transport/ucx/context.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <vector>

#include "common/base/mutex.h"

namespace kvtrie {
namespace {

// Nodes name a client's transports, so their number needs a bound.
constexpr size_t kMaxContexts = 16;

std::vector<std::string> ItemsOf(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream text(list);
  for (std::string item; std::getline(text >> std::ws, item, ',');) items.push_back(item);
  return items;
}

Result<ucp_context_h> StartUcx(const Ucp& ucp, const UcxOptions& options) {
  ucp_config_t* config = nullptr;
  KVTRIE_RETURN_IF_ERROR(ucp.Check(ucp.config_read(nullptr, nullptr, &config), "read its settings"));
  const std::unique_ptr<ucp_config_t, decltype(ucp.config_release)> owner(config, ucp.config_release);
  std::map<std::string, std::string> settings = {
      {"TLS", options.transports},
      {"MAX_EAGER_RAILS", "1"},  // Messages then stay in order.
      {"WARN_INVALID_CONFIG", "n"},
      // The socket tells of a peer's death. With a lane for it, UCX 1.13 aborts if one dies while it connects.
      {"KEEPALIVE_INTERVAL", "inf"},
      // Without "thp", which marks a piece of malloc's heap for huge pages. The mark outlasts the connection.
      {"ALLOC_PRIO", "md:sysv,md:posix,mmap,heap"}};
  if (!options.devices.empty()) settings["NET_DEVICES"] = options.devices;
  for (const auto& [name, value] : settings)
    KVTRIE_RETURN_IF_ERROR(ucp.Check(ucp.config_modify(config, name.c_str(), value.c_str()), "set " + name));
  // A cache of registrations could merge one peer's ring with another's. Releases without this setting keep none here.
  ucp.config_modify(config, "RCACHE_ENABLE", "n");
  if (options.transports == "sysv") {
    ucp.config_modify(config, "MM_ERROR_HANDLING", "y");  // Or it is silently left out.
  } else {
    ucp.config_modify(config, "IB_ALLOC", "md,mmap,heap");  // As ALLOC_PRIO, for its own pools.
    // Every message goes by rendezvous, so a worker's own queues can be short. At their defaults they take 45 MiB.
    for (const char* name : {"IB_RX_QUEUE_LEN", "IB_RX_BUFS_GROW", "IB_TX_BUFS_GROW"})
      ucp.config_modify(config, name, "128");
  }

  // Without UCP_FEATURE_RMA, whose emulation would copy a peer's bytes to any address that it names.
  const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                               .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
                               .mt_workers_shared = 1};
  ucp_context_h context = nullptr;
  KVTRIE_RETURN_IF_ERROR(ucp.Check(ucp.init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context),
                                   Printable("start with transports " + options.transports)));
  return context;
}

}  // namespace

Result<std::string> RdmaTransportsIn(const std::string& list) {
  constexpr std::array kKnown = {"rc", "rc_v", "rc_verbs", "rc_x", "rc_mlx5", "dc", "dc_x", "dc_mlx5",
                                 "ud", "ud_v", "ud_verbs", "ud_x", "ud_mlx5", "ib", "srd",  "sysv"};
  std::string kept;
  for (const std::string& name : ItemsOf(list)) {
    if (name == "tcp") continue;
    if (std::ranges::find(kKnown, name) == kKnown.end())
      return Invalid("'", Printable(name), "' is not one of UCX's transports for RDMA, such as rc or dc");
    kept += (kept.empty() ? "" : ",") + name;
  }
  return kept;
}

std::string Printed(const std::function<void(FILE*)>& print) {
  std::string text(size_t{64} * 1024, '\0');
  if (FILE* const stream = fmemopen(text.data(), text.size() - 1, "w"); stream != nullptr) {
    print(stream);
    static_cast<void>(std::fclose(stream));
  }
  text.resize(text.find('\0'));
  return text;
}

Result<UcxContext> UcxContextFor(const UcxOptions& options) {
  const Result<std::string> transports = RdmaTransportsIn(options.transports);
  KVTRIE_RETURN_IF_ERROR(transports.status());
  if (transports->empty()) return Invalid("no transport for RDMA is named");
  const Result<const Ucp*> ucp = LoadUcp();
  KVTRIE_RETURN_IF_ERROR(ucp.status());

  static Mutex mutex;
  static auto* const contexts = new std::map<std::pair<std::string, std::string>, ucp_context_h>;
  const MutexLock lock(mutex);
  const std::pair key = {*transports, options.devices};
  if (!contexts->contains(key)) {
    if (contexts->size() == kMaxContexts)
      return Error(Code::kUnavailable, "UCX is past the limit of ", kMaxContexts, " different settings");
    const Result<ucp_context_h> context = StartUcx(**ucp, {*transports, options.devices});
    KVTRIE_RETURN_IF_ERROR(context.status());
    contexts->emplace(key, *context);
  }
  const UcxContext context = {*ucp, contexts->at(key)};
  const std::string resources = Printed([&](FILE* out) { context.ucp->context_print_info(context.handle, out); });
  for (const std::string& device : ItemsOf(options.devices)) {
    if (device != "all" && resources.find('/' + device + '\n') == std::string::npos)
      return Error(Code::kUnavailable, "UCX finds no device ", Printable(device), " for ", *transports);
  }
  return context;
}

}  // namespace kvtrie
