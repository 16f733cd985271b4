#include "common/transport/ucx/context.h"

#include <map>
#include <memory>
#include <mutex>

namespace kvtrie {
namespace {

using UcxConfig = std::map<std::string, std::string>;

// Nodes choose a client's transports, so their number needs a bound.
constexpr size_t kMaxContexts = 16;

UcxConfig ConfigFor(const Ip& own, const std::string& device, const UcxOptions& options) {
  const bool rdma = !options.devices.empty();
  UcxConfig config = {
      {"TLS", options.transports},
      {"NET_DEVICES", rdma ? device + ',' + options.devices : device},
      {"SOCKADDR_TLS_PRIORITY", "tcp"},
      {"MAX_EAGER_RAILS", "1"},  // Messages then stay in order.
      {"MEMTYPE_CACHE", "n"},
      // Without "thp", which marks a piece of malloc's heap for huge pages. The mark outlasts the connection.
      {"ALLOC_PRIO", "md:sysv,md:posix,huge,mmap,heap"},
      {"WARN_INVALID_CONFIG", rdma ? "y" : "n"},  // It also reports a device that does not exist.
      // Each of the rest goes to the transports that know its name.
      {"AF_PRIO", own.is_v6() ? "inet6" : "inet"},
      {"PUT_ENABLE", "n"},
      // A whole message fits TCP's receive buffer, and is used from there.
      {"RX_SEG_SIZE", std::to_string(kMaxBodyBytes + 2048)},
  };
  // Or UCX's own shared memory is silently left out.
  if (options.transports.find("sysv") != std::string::npos) config["MM_ERROR_HANDLING"] = "y";
  if (!rdma) {
    config["RX_BUFS_GROW"] = options.transports == "tcp" ? "1" : "64";
    config["ZCOPY_THRESH"] = "1";  // A send then ends only when the kernel has all of it.
  }
  return config;
}

Result<ucp_context_h> StartUcx(const Ucp& ucp, const UcxConfig& settings) {
  ucp_config_t* config = nullptr;
  KVTRIE_RETURN_IF_ERROR(ucp.Check(ucp.config_read(nullptr, nullptr, &config), "read its settings"));
  const std::unique_ptr<ucp_config_t, decltype(ucp.config_release)> owner(config, ucp.config_release);
  for (const auto& [name, value] : settings) {
    KVTRIE_RETURN_IF_ERROR(ucp.Check(ucp.config_modify(config, name.c_str(), value.c_str()), "set " + name));
  }
  const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                               .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
                               .mt_workers_shared = 1};
  ucp_context_h context = nullptr;
  KVTRIE_RETURN_IF_ERROR(
      ucp.Check(ucp.init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context),
                Printable(Concat("start with transports ", settings.at("TLS"), " on ", settings.at("NET_DEVICES")))));
  return context;
}

}  // namespace

Result<UcxContext> UcxContextFor(const Ip& own, const UcxOptions& options, bool is_node) {
  const Result<std::string> device = own.Device();
  KVTRIE_RETURN_IF_ERROR(device.status());
  const Result<const Ucp*> ucp = LoadUcp(is_node && !options.devices.empty());
  KVTRIE_RETURN_IF_ERROR(ucp.status());
  const UcxConfig config = ConfigFor(own, *device, options);

  static std::mutex mutex;
  static auto* const contexts = new std::map<UcxConfig, ucp_context_h>;
  const std::scoped_lock lock(mutex);
  if (!contexts->contains(config)) {
    if (contexts->size() == kMaxContexts) {
      return Error(Code::kUnavailable, "UCX is past the limit of ", kMaxContexts, " different settings");
    }
    const Result<ucp_context_h> context = StartUcx(**ucp, config);
    KVTRIE_RETURN_IF_ERROR(context.status());
    contexts->emplace(config, *context);
  }
  return UcxContext{*ucp, contexts->at(config)};
}

}  // namespace kvtrie
