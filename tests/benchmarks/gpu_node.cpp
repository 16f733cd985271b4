// Puts and gets of KV that lies on the GPU, through a client with default options and a node on the same machine, at
// the geometry of Llama-3.1-8B. It needs `kvtrie` on the PATH.
//
// gpu_node_benchmark [MOST_TOKENS [ROUNDS [MOST_LAYERS]]]
#include <cstdio>

#include "client/api/client.h"
#include "tests/benchmarks/gpu_pages.h"
#include "tests/benchmarks/measure.h"
#include "tests/support/checks.h"
#include "tests/support/counters.h"
#include "tests/support/node_process.h"
#include "tests/support/real_shapes.h"
#include "tests/support/safetensors.h"
#include "tests/support/waiting.h"

namespace kvtrie::test {
namespace {

// Each round stores the same KV under other tokens, so that its products have new shapes. The first only warms up.
void TimePutsAndGets(Client& client, const char* name, const Geometry& geometry, uint32_t count, uint32_t rounds) {
  const GpuPages pages(geometry, count);
  const GpuPages target(geometry, count);
  std::vector<Token> tokens = RepetitiveTokens(count);
  std::vector<double> puts;
  std::vector<double> gets;
  Outcome outcome;
  const auto time = [&](const std::function<Client::Batch()>& call) {
    const double seconds = Seconds([&] { outcome = Must(call().get()[0]); });
    Must(outcome.reason);
    return seconds;
  };
  for (uint32_t round = 0; round <= rounds; ++round) {
    std::ranges::transform(tokens, tokens.begin(), [](Token token) { return token == 0 ? 1 : token - 1; });
    const Prompt prompt = {tokens, Concat(name, tokens.size(), ' ', round)};
    const double put = time([&] { return client.Put({{prompt, pages.view()}}, Soon()); });
    const double get = time([&] { return client.Get({{prompt, target.view()}}, Soon()); });
    if (round == 0) continue;
    puts.push_back(put);
    gets.push_back(get);
  }
  for (const char* series : {"kvtrie_client_host_frames_total", "kvtrie_client_fallback_frames_total"}) {
    if (CounterValue(client, series) > 0) Must(Invalid(series, " is not zero"));
  }
  std::printf("| %s | %zu | %.1fx | %.3g | %.3g | %.3g | %.3g |\n", name, tokens.size(),
              1e9 * pages.gigabytes() / static_cast<double>(outcome.bytes), 1e3 * Median(puts),
              pages.gigabytes() / Median(puts), 1e3 * Median(gets), pages.gigabytes() / Median(gets));
  std::fflush(stdout);
}

void RunAll(uint32_t most_tokens, uint32_t rounds, uint32_t most_layers) {
  if (GpuCount() == 0) Must(Invalid("there is no GPU"));
  const Geometry geometry = kLlama8B.MakeGeometry(most_layers);
  const TemporaryFolder folder;
  const ProfileSource profile = RandomProfile(geometry);
  std::ofstream(folder.path() / "profile") << AsText(SafetensorsOf(profile.tensors, profile.checkpoint));
  const NodeProcess node({"--listen", "127.0.0.1:0", "--memory", "8GiB", "--policy", "lru"});

  std::puts("| Quality, transport | Tokens | Smaller | Put, ms | GB/s | Get, ms | GB/s |");
  std::puts("| --- | --- | --- | --- | --- | --- | --- |");
  for (const TransportChoice transport : {TransportChoice::kAuto, TransportChoice::kGrpc}) {
    for (const Quality quality : {Quality::kHigh, Quality::kExact}) {
      const auto client = Must(Client::Connect({.address = node.address(),
                                                .model = {.weights = profile.checkpoint, .geometry = geometry},
                                                .quality = quality,
                                                .profile = quality == Quality::kExact ? "" : folder.path() / "profile",
                                                .leave_last_tokens = false,
                                                .transport = transport,
                                                .log = [](LogLevel /*level*/, const std::string& /*line*/) {}}));
      const std::string name =
          Concat(QualityName(quality), transport == TransportChoice::kAuto ? ", shared memory" : ", gRPC");
      for (const uint32_t tokens : {std::max(most_tokens / 8, 1U), most_tokens})
        TimePutsAndGets(*client, name.c_str(), geometry, tokens, rounds);
    }
  }
}

}  // namespace
}  // namespace kvtrie::test

int main(int count, char** arguments) try {
  const auto [tokens, rounds, layers] =
      kvtrie::test::Counts({arguments + 1, arguments + count}, std::array{8192U, 7U, kvtrie::kMaxLayers});
  kvtrie::test::RunAll(tokens, rounds, layers);
} catch (const std::exception& error) {
  std::fprintf(stderr, "gpu_node_benchmark [MOST_TOKENS [ROUNDS [MOST_LAYERS]]]: %s\n", error.what());
  return EXIT_FAILURE;
}
