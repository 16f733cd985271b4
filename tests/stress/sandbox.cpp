#include "tests/stress/sandbox.h"

#include "common/cluster/greeting.h"
#include "common/transport/dialer.h"
#include "kvtrie/v1/cluster.pb.h"
#include "tests/support/blocking.h"
#include "tests/support/checks.h"

namespace kvtrie::test {
namespace {

constexpr const char* kClientsIp = "10.42.0.254";

template <typename... Pieces>
void Shell(const Pieces&... pieces) {
  const std::string command = Concat(pieces...);
  // NOLINTNEXTLINE(bugprone-command-processor,concurrency-mt-unsafe): the commands are this file's own.
  if (std::system(command.c_str()) != 0) throw std::runtime_error("this failed: " + command);
}

}  // namespace

Sandbox::Sandbox(Sizes sizes) : sizes_(sizes) {
  Shell("mount --no-mtab -t tmpfs tmpfs /run && ip link set lo up && ip link add name hub up type bridge");
  Shell("ip link add name uplink up master hub type veth peer name clients && ip link set clients up");
  Shell("ip address add ", kClientsIp, "/24 dev clients");
  for (size_t host = 0; host < kHosts; ++host) {
    const std::string name = IpOf(host);
    Shell("ip netns add ", name, " && ip link add name link", host, " up master hub type veth peer name eth0 netns ",
          name);
    Shell("ip -n ", name, " address add ", name, "/24 dev eth0");
    Shell("ip -n ", name, " link set eth0 up && ip -n ", name, " link set lo up");
    Shell("mkdir ", VolumeOf(host), " && mount --no-mtab -t tmpfs -o size=", sizes.disk_bytes + 32 * kMiB, " tmpfs ",
          VolumeOf(host));
  }
}

void Sandbox::Launch(size_t host, const std::vector<std::string>& flags) {
  std::string peers = AddressOf(0);
  for (size_t peer = 1; peer < kHosts; ++peer) peers += ',' + AddressOf(peer);
  std::vector<std::string> words = {"--listen", AddressOf(host), "--peers", peers, "--data-dir", DataDirOf(host)};
  words.insert(words.end(), {"--memory", Concat(sizes_.memory_bytes / kMiB, "MiB")});
  words.insert(words.end(), {"--disk", Concat(sizes_.disk_bytes / kMiB, "MiB")});
  words.insert(words.end(), {"--member-timeout", "2s", "--allow-anonymous"});
  words.insert(words.end(), flags.begin(), flags.end());
  auto node = std::make_unique<NodeProcess>(words, std::vector<std::string>{"ip", "netns", "exec", IpOf(host)});
  const std::scoped_lock lock(mutex_);
  nodes_.at(host) = std::move(node);
}

void Sandbox::Stop(size_t host, int signal) {
  const int status = nodes_.at(host)->End(signal);
  if (status != (signal == SIGKILL ? SIGKILL : 0))
    throw std::runtime_error(Concat("node ", host, " ended with the status ", status));
  const std::scoped_lock lock(mutex_);
  nodes_.at(host).reset();
}

void Sandbox::SetCut(size_t host, Side side, bool cut) {
  std::vector<std::string> others = {kClientsIp};
  if (side == Side::kPeers) {
    others.clear();
    for (size_t peer = 1; peer < kHosts; ++peer) others.push_back(IpOf((host + peer) % kHosts));
  }
  // The host sends to a hardware address that nobody has.
  for (const std::string& other : others) {
    Shell("ip -n ", IpOf(host), " neighbour ", cut ? "replace " : "del ", other, " dev eth0",
          cut ? " lladdr 02:00:00:00:00:00 nud permanent" : "");
  }
}

std::map<std::string, double> Sandbox::SeriesOf(size_t host) {
  v1::ReportRequest request;
  *request.mutable_greeting() = GreetingFor("");
  const auto channel = std::make_shared<Channel>(Must(ParseAddress(AddressOf(host))), loop_);
  const auto report = channel->Ask<v1::ReportResponse>(request, After(std::chrono::seconds(10))).get();
  if (!report.ok()) return {};
  return {report->series().begin(), report->series().end()};
}

std::string Sandbox::LaneTo(size_t host, TransportChoice choice) {
  const auto channel = std::make_shared<Channel>(Must(ParseAddress(AddressOf(host))), loop_);
  const DialOptions options = {.node = channel->node(), .choice = choice};
  const std::shared_ptr<TicketBox> ticket = AskForTicket(*channel);
  std::string lane;
  const auto dial = [&]() -> Task<> {
    const Dialed dialed = co_await Dial(options, ticket);
    if (dialed.connection) lane = dialed.connection->stream().name();
  };
  RunOnLoop(dial());
  return lane;
}

std::string Sandbox::LastLogs() {
  constexpr size_t kTailBytes = 4000;
  const std::scoped_lock lock(mutex_);
  std::string logs;
  for (size_t host = 0; host < kHosts; ++host) {
    const std::string log = nodes_.at(host) ? nodes_.at(host)->Log() : "";
    logs += Concat("--- node ", host, '\n', log.substr(log.size() - std::min(log.size(), kTailBytes)));
  }
  return logs;
}

}  // namespace kvtrie::test
