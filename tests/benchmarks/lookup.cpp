// Times the lookup of a stored 128,000-token prompt on three nodes with two replicas, interleaved with its hashing.
#include <ctime>
#include <iomanip>
#include <iostream>

#include "client/api/client.h"
#include "tests/benchmarks/measure.h"
#include "tests/support/checks.h"
#include "tests/support/node_process.h"
#include "tests/support/ports.h"
#include "tests/support/random.h"
#include "tests/support/waiting.h"

namespace kvtrie::test {
namespace {

constexpr uint32_t kTokens = 128'000;
constexpr size_t kRounds = 1000;

void Run() {
  std::vector<std::string> addresses(3);
  for (std::string& address : addresses) address = Concat("127.0.0.1:", ReservePort());
  const std::string peers = Concat(addresses[0], ',', addresses[1], ',', addresses[2]);
  const NodeProcess first({"--listen", addresses[0], "--peers", peers});
  const NodeProcess second({"--listen", addresses[1], "--peers", peers});
  const NodeProcess third({"--listen", addresses[2], "--peers", peers});
  std::this_thread::sleep_for(std::chrono::seconds(3));  // They meet, and find that they have nothing to move.

  const std::vector<Token> tokens = Random(1).Many<Token>(kTokens, 0, 128'000);
  std::vector<uint16_t> memory(kTokens);
  const Plane plane = {memory.data(), 1};
  const KvView kv = {.tokens = kTokens, .layers = {{plane, plane}}};
  ClientOptions options = {.address = addresses[0], .model = {.weights = "w", .geometry = {.layers = {{1, 1, 1}}}}};
  options.log = [](LogLevel /*level*/, const std::string& /*line*/) {};

  std::cout << std::fixed << std::setprecision(2);
  for (const auto lease : {options.lease, std::chrono::milliseconds(0)}) {
    options.lease = lease;
    const auto client = Must(Client::Connect(options));
    Must(Must(client->Put({{{tokens}, kv}}, Soon()).get()[0]).reason);
    std::vector<double> times;
    std::vector<double> cpu_times;  // Of all the client's threads.
    const auto look_up = [&] {
      std::vector<Prompt> prompts = {{tokens}};
      Outcome found;
      const std::clock_t began = std::clock();
      times.push_back(Seconds([&] { found = Must(client->Lookup(std::move(prompts), Soon()).get()[0]); }));
      Must(found.reason);
      found = {};  // It releases the leases.
      cpu_times.push_back(static_cast<double>(std::clock() - began) / CLOCKS_PER_SEC);
      return times.back();
    };
    const auto hash = [&tokens] {
      std::vector<Token> copy = tokens;
      return Seconds([&copy] { Must(KeyChain::Make({}, std::move(copy))); });
    };
    const Comparison result = Interleave(kRounds, look_up, hash);
    std::ranges::sort(times);
    std::cout << (lease.count() > 0 ? "with leases: " : "without:     ") << "median " << 1e3 * result.first
              << " ms, 90th percentile " << 1e3 * times[times.size() * 9 / 10] << " ms; " << result.ratio
              << "x its hashing, which takes " << 1e3 * result.second << " ms; " << 1e3 * Median(cpu_times)
              << " ms of CPU\n";
  }
}

}  // namespace
}  // namespace kvtrie::test

int main() try { kvtrie::test::Run(); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
