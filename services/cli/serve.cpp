#include <absl/synchronization/mutex.h>
#include <malloc.h>
#include <pthread.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "services/cli/commands.h"
#include "services/cli/logging.h"
#include "services/cli/settings_sources.h"
#include "services/cli/values.h"
#include "services/rpc/node.h"

namespace kvtrie {
namespace {

// Runs a node until SIGTERM or SIGINT.
Status Serve(const NodeSettings& settings, const LogSettings& log) {
  StartLogging(log, settings.name.empty() ? settings.listen : settings.name);
  umask(S_IRWXG | S_IRWXO);  // RocksDB would let everyone read its files.
#ifdef __GLIBC__
  // Frames are freed by other threads than made them. With an arena for each thread, every arena would grow to the
  // limit.
  mallopt(M_ARENA_MAX, 1);  // NOLINT(concurrency-mt-unsafe): no other thread has started.
#endif

  // Debian's abseil looks for deadlocks even in a release build, at every lock that gRPC takes.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  // Each client has a few connections.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }

  // Blocked before any thread starts, so that only this one sees them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  {
    const Result<std::unique_ptr<Node>> node = Node::Start(settings);
    KVTRIE_RETURN_IF_ERROR(node.status());
    if (settings.data_dirs.empty()) spdlog::info("there is no --data-dir, so nothing outlasts this process");
    spdlog::info("listening on {}", (*node)->address().ToString());
    int received = 0;
    sigwait(&stop_signals, &received);
    spdlog::info("stopping");
    (*node)->Drain();
  }
  spdlog::info("stopped");
  return {};
}

void AddNodeOptions(CLI::App& serve, NodeSettings& settings) {
  serve.add_option("--listen", settings.listen, "Where to serve; port 0 takes a free one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  const auto set_folders = [&settings](const std::vector<std::string>& names) {
    settings.data_dirs.assign(names.begin(), names.end());
  };
  serve
      .add_option_function<std::vector<std::string>>(
          "--data-dir", set_folders,
          "A folder for the disk tier, once for each drive; without one, nothing outlasts the node")
      ->allow_extra_args(false)
      ->check(NotEmpty("the name is empty"))
      ->type_name("DIR");
  AddSize(serve, "--memory", settings.memory_bytes, "The limit on memory, index included")->default_str("1GiB");
  AddSize(serve, "--disk", settings.disk_bytes, "The limit on all data folders together, garbage included")
      ->default_str("10GiB");
  AddPath(serve, "--disk-key", settings.disk_key, "Encrypts the data folders; it holds 64 hexadecimal digits");
  serve.add_flag("--allow-missing-drives", settings.allow_missing_drives,
                 "Give up the drives that no --data-dir holds any more");
  AddDuration(serve, "--ttl", settings.ttl, "How long a block lives after its last write, unless its writer says");
  AddPolicy(serve, settings.policy);
}

void AddAccessOptions(CLI::App& serve, NodeSettings& settings) {
  serve.option_defaults()->group("Access");
  AddPath(serve, "--tls-cert", settings.tls.tls_cert, "The node's certificate, as a server and as a client");
  AddPath(serve, "--tls-key", settings.tls.tls_key, "Its key");
  AddPath(serve, "--tls-ca", settings.tls.tls_ca, "Who signs the certificates of nodes and callers");
  serve
      .add_option("--tls-server-name", settings.tls.tls_server_name,
                  "The name in the certificates of nodes and operators, and in no other")
      ->type_name("NAME");
  AddPath(serve, "--tenants", settings.tenants, "The tenants, with their callers, rights and quotas");
  serve.add_flag("--allow-anonymous", settings.allow_anonymous, "Give every right to anyone who reaches --listen");
  serve.add_flag("--allow-plaintext-ucx", settings.allow_plaintext_ucx,
                 "Allow --ucx-transports beside TLS, which RDMA goes around");
}

void AddProcessOptions(CLI::App& serve, NodeSettings& settings, LogSettings& log) {
  serve.option_defaults()->group("Process");
  serve.add_option("--config", "Settings in TOML, for what flags and KVTRIE_SERVE_* variables leave out")
      ->type_name("FILE");
  serve.add_option("--metrics-listen", settings.metrics_listen, "Where to serve Prometheus metrics")
      ->type_name("HOST:PORT");
  serve.add_option("--health-listen", settings.health_listen, "Where to answer gRPC health checks, without TLS")
      ->type_name("HOST:PORT");
  const auto add_choice = [&serve](const char* flag, std::string& choice, const std::vector<std::string>& names,
                                   const char* help) {
    serve.add_option(flag, choice, help)
        ->transform(CLI::IsMember(names, CLI::ignore_case))
        ->type_name("NAME")
        ->capture_default_str();
  };
  add_choice("--log-format", log.format, {"text", "json"}, "Of the log, on standard error");
  add_choice("--log-level", log.level, {"debug", "info", "warning", "error"}, "The least that is logged");
  AddDuration(serve, "--stop-hand-over", settings.stop_hand_over, "On SIGTERM, how long to hand blocks to other nodes")
      ->default_str("0s");
  AddDuration(serve, "--stop-refill", settings.stop_refill,
              "Without that, how long to go on copying blocks to nodes that have just started")
      ->default_str("30s");
  AddDuration(serve, "--stop-grace", settings.stop_grace, "How long transfers under way then have to end")
      ->default_str("5s");
}

void AddTransportOptions(CLI::App& serve, NodeSettings& settings) {
  serve.option_defaults()->group("Transports");
  serve
      .add_option("--direct-connections", settings.direct_connections,
                  "The limit on connections through shared memory and RDMA; 0 leaves only gRPC")
      ->check(CLI::Range(0, 4096))
      ->type_name("N")
      ->capture_default_str();
  serve.add_option("--ucx-transports", settings.ucx_transports, "Turns RDMA on; as in UCX_TLS, such as rc")
      ->check(NotEmpty("it is empty"))
      ->type_name("LIST");
  serve.add_option("--ucx-devices", settings.ucx_devices, "The RDMA devices, as in UCX_NET_DEVICES")->type_name("LIST");
}

void AddClusterOptions(CLI::App& serve, NodeSettings& settings) {
  serve.option_defaults()->group("Cluster");
  const auto add_text = [&serve](const char* flag, std::string& text, const char* kind, const char* help) {
    return serve.add_option(flag, text, help)->check(NotEmpty("it is empty"))->type_name(kind);
  };
  add_text("--peers", settings.peers, "HOST:PORT,...", "Every node, this one included");
  add_text("--peers-dns", settings.peers_dns, "NAME:PORT",
           "A name with every node's address, such as a headless Service");
  add_text("--etcd", settings.etcd, "HOST:PORT,...", "The etcd servers at which the nodes register");
  serve.add_option("--replicas", settings.replicas, "How many nodes hold each block")->type_name("N")->default_str("2");
  add_text("--cluster", settings.cluster, "NAME", "Nodes join only those that give the same")->capture_default_str();
  add_text("--advertise", settings.advertise, "HOST:PORT", "Where others reach this node");
  add_text("--name", settings.name, "NAME", "Keeps the node's blocks with it when its address changes");
  // Empty ones are taken, since Kubernetes gives a label that is missing so.
  serve.add_option("--zone", settings.zone, "The node's zone or rack; replicas lie in different ones")
      ->type_name("NAME");
  serve.add_option("--host", settings.host, "The node's machine; replicas in one zone lie on different ones")
      ->type_name("NAME");
  serve.add_option("--weight", settings.weight, "The node's share of the blocks; by default its capacity in GiB")
      ->type_name("NUMBER");
  AddDuration(serve, "--member-timeout", settings.member_timeout, "How long a silent node stays a member")
      ->default_str("10s");
  AddSize(serve, "--move-rate", settings.move_bytes_per_second, "The most that it copies to other nodes each second")
      ->default_str("100MiB");
}

}  // namespace

Command DefineServe(CLI::App& command) {
  const auto settings = std::make_shared<NodeSettings>();
  AddNodeOptions(command, *settings);
  AddTransportOptions(command, *settings);
  AddClusterOptions(command, *settings);
  const auto log = std::make_shared<LogSettings>();
  AddAccessOptions(command, *settings);
  AddProcessOptions(command, *settings, *log);
  return [&command, settings, log] {
    Status status = CompleteOptions(command, "KVTRIE_SERVE_");
    for (const char* flag : {"--disk", "--disk-key"}) {
      if (status.ok() && command.count(flag) > 0 && settings->data_dirs.empty())
        status = Invalid(flag, " requires --data-dir");
    }
    if (status.ok()) status = Serve(*settings, *log);
    if (!status.ok()) std::cerr << "kvtrie serve: " << status.message() << '\n';
    return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
  };
}

}  // namespace kvtrie
