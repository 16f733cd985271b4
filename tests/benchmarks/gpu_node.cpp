// Puts and gets of KV that lies on the GPU, through a client with default options and a node on the same machine, at
// the geometry of Llama-3.1-8B. It needs `kvtrie` on the PATH, and on the host four times the bytes of the longest KV.
// Built as null_gpu_benchmark, it times the host's side alone, against a GPU that does nothing.
//
// gpu_node_benchmark [MOST_TOKENS [ROUNDS [MOST_LAYERS]]]
#include <cstdio>

#include "client/api/client.h"
#include "tests/benchmarks/gpu_load.h"
#include "tests/benchmarks/gpu_pages.h"
#include "tests/benchmarks/measure.h"
#include "tests/emulation/null_gpu.h"
#include "tests/support/checks.h"
#include "tests/support/counters.h"
#include "tests/support/h100_estimate.h"
#include "tests/support/node_process.h"
#include "tests/support/owned_kv.h"
#include "tests/support/real_shapes.h"
#include "tests/support/safetensors.h"

namespace kvtrie::test {
namespace {

#ifdef KVTRIE_NULL_GPU
constexpr bool kNullGpu = true;
#else
constexpr bool kNullGpu = false;
#endif

constexpr std::array kLengths = {1024U, 8192U, 32768U, 128'000U};
constexpr uint32_t kPromptsInNode = 3;  // Of the longest, as raw KV.

// The times are medians, in seconds.
struct Row {
  Quality quality = Quality::kExact;
  const char* transport = nullptr;
  const char* gpu = nullptr;
  uint32_t tokens = 0;
  double kv_bytes = 0;
  double wire_bytes = 0;
  double put = 0;
  double get = 0;
  double raw_get = 0;  // Of the codec raw, into the host's memory.
};

void PrintHeading() {
  std::printf(
      "| Quality, transport | Tokens | GPU | Smaller | Put, ms | GB/s | Get, ms | GB/s | GB/s on the wire "
      "| Raw get, GB/s | Get over raw | On the wire |%s\n"
      "| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |%s\n",
      kNullGpu ? " Estimate for an H100, GB/s: encode | decode | put | get |" : "",
      kNullGpu ? " --- | --- | --- | --- |" : "");
}

// The host, PCIe and the GPU overlap, but for one batch.
void PrintEstimates(const Row& row, uint32_t layers) {
  constexpr double kPcieBytesPerSecond = 50e9;
  const auto device = [&](Direction direction, uint32_t tokens) {
    return EstimatedH100Seconds(row.quality == Quality::kExact ? CodecId::kExact : CodecId::kPredictive, direction,
                                tokens, layers);
  };
  const auto whole = [&](Direction direction, double host) {
    return std::max(device(direction, row.tokens), std::max(host, row.wire_bytes / kPcieBytesPerSecond) +
                                                       device(direction, std::min(row.tokens, kLengths[0])));
  };
  for (const double seconds : {device(Direction::kEncode, row.tokens), device(Direction::kDecode, row.tokens),
                               whole(Direction::kEncode, row.put), whole(Direction::kDecode, row.get)})
    std::printf(" %.3g |", row.kv_bytes / 1e9 / seconds);
}

void Print(const Row& row, uint32_t layers) {
  const double kv = row.kv_bytes / 1e9;
  const double smaller = row.kv_bytes / row.wire_bytes;
  std::printf("| %s, %s | %u | %s | %.1fx | %.4g | %.3g | %.4g | %.3g | %.3g | %.3g | %.2f | %.2f |",
              Concat(QualityName(row.quality)).c_str(), row.transport, row.tokens, row.gpu, smaller, 1e3 * row.put,
              kv / row.put, 1e3 * row.get, kv / row.get, kv / smaller / row.get, kv / row.raw_get,
              row.raw_get / row.get, row.raw_get / row.get / smaller);
  if (kNullGpu) PrintEstimates(row, layers);
  std::puts("");
  std::fflush(stdout);
}

// By heads, which is where a raw get is fastest.
OwnedKv GaussiansOnHost(const Geometry& geometry, uint32_t tokens) {
  OwnedKv kv(geometry, tokens, Layout::kHeadsFirst);
  Random random(1);
  std::vector<uint16_t> values(1'000'003);
  for (uint16_t& value : values) value = FloatToBFloat16(random.Normal(1));
  for (Bytes& buffer : kv.memory()) {
    for (size_t at = 0; at < buffer.size(); at += 2 * values.size())
      std::memcpy(&buffer[at], values.data(), std::min(2 * values.size(), buffer.size() - at));
  }
  return kv;
}

Outcome Await(Client::Batch batch) {
  Outcome outcome = Must(batch.get()[0]);
  Must(outcome.reason);
  return outcome;
}

Outcome Put(Client& client, const Prompt& prompt, KvView kv) {
  kv.tokens = static_cast<uint32_t>(prompt.tokens.size());
  return Await(client.Put({{prompt, kv}}, After(std::chrono::hours(1))));
}

Outcome Get(Client& client, const Prompt& prompt, KvView kv) {
  kv.tokens = static_cast<uint32_t>(prompt.tokens.size());
  return Await(client.Get({{prompt, kv}}, After(std::chrono::hours(1))));
}

class Benchmark {
 public:
  // Nothing touches the pages of a GPU that does nothing, so they may repeat.
  Benchmark(uint32_t most_tokens, uint32_t rounds, uint32_t most_layers)
      : most_tokens_(most_tokens),
        rounds_(rounds),
        geometry_(kLlama8B.MakeGeometry(most_layers)),
        source_(geometry_, most_tokens, kNullGpu ? kBlockTokens : most_tokens),
        target_(geometry_, most_tokens, kNullGpu ? kBlockTokens : most_tokens),
        host_(GaussiansOnHost(geometry_, most_tokens)),
        node_({"--listen", "127.0.0.1:0", "--policy", "lru", "--memory",
               Concat(kPromptsInNode * geometry_.BytesOf(geometry_.whole(), most_tokens) / kMiB + 256, "MiB")}) {
    const ProfileSource profile = RandomProfile(geometry_, Guarding::kRefinesFirstSpan);
    checkpoint_ = profile.checkpoint;
    std::ofstream(folder_.path() / "profile") << AsText(SafetensorsOf(profile.tensors, profile.checkpoint));
  }

  void Run() {
    FillNode();
    PrintHeading();
    for (const Quality quality : {Quality::kHigh, Quality::kExact}) {
      RunClient({quality, "shared memory"}, TransportChoice::kAuto);
      RunClient({quality, "TCP"}, TransportChoice::kTcp);
      RunClient({quality, "gRPC"}, TransportChoice::kGrpc);
    }
  }

 private:
  [[nodiscard]] std::unique_ptr<Client> Connect(TransportChoice transport, Quality quality,
                                                std::optional<CodecId> codec = std::nullopt) const {
    ClientOptions options = {.address = node_.address(),
                             .model = {.weights = checkpoint_, .geometry = geometry_},
                             .quality = quality,
                             .profile = quality == Quality::kExact ? "" : folder_.path() / "profile",
                             .leave_last_tokens = false,
                             .transport = transport,
                             .log = [](LogLevel /*level*/, const std::string& /*line*/) {}};
    options.codec = codec;
    return Must(Client::Connect(options));
  }

  // Or the first rows' puts would pay for the node's page faults.
  void FillNode() {
    const auto raw = Connect(TransportChoice::kAuto, Quality::kExact, CodecId::kRaw);
    for (uint32_t count = 0; count <= kPromptsInNode; ++count) Put(*raw, {tokens_, Concat(++puts_)}, host_.view());
  }

  void RunClient(Row row, TransportChoice transport) {
    const auto client = Connect(transport, row.quality);
    const auto raw = Connect(transport, Quality::kExact, CodecId::kRaw);
    const auto run_lengths = [&](const char* gpu) {
      row.gpu = gpu;
      row.tokens = 0;
      for (const uint32_t length : kLengths) {
        if (row.tokens == most_tokens_) break;
        row.tokens = std::min(length, most_tokens_);
        Print(Timed(row, *client, *raw), static_cast<uint32_t>(geometry_.layers.size()));
      }
    };
    run_lengths(kNullGpu ? "null" : "idle");
    if constexpr (!kNullGpu) {
      const LoopingProduct product(SizeOf<size_t>(4096, 32));
      run_lengths("busy");
    }
  }

  // Each round stores the same KV under other tokens, so that its products have new shapes. The first only warms up.
  Row Timed(Row row, Client& client, Client& raw) {
    const std::vector<Token> fixed(tokens_.begin(), tokens_.begin() + row.tokens);
    const Prompt raw_prompt = {fixed, "raw"};
    const Prompt cpu_prompt = {fixed, "written by the CPU"};
    const auto store_what_is_missing = [&] {
      if (kNullGpu) StoreRealFrames(client, cpu_prompt);
      Put(raw, raw_prompt, host_.view());
    };
    store_what_is_missing();

    std::vector<Token> tokens = fixed;
    double put_bytes = 0;
    std::vector<double> puts;
    std::vector<double> gets;
    std::vector<double> raw_gets;
    for (uint32_t round = 0; round <= rounds_; ++round) {
      std::ranges::transform(tokens, tokens.begin(), [](Token token) { return token == 0 ? 1 : token - 1; });
      const Prompt prompt = {tokens, Concat(++puts_)};
      puts.push_back(Seconds([&] { put_bytes = static_cast<double>(Put(client, prompt, source_.view()).bytes); }));
      store_what_is_missing();
      for (const uint32_t turn : {round, round + 1}) {
        if (turn % 2 == 0) {
          raw_gets.push_back(Seconds([&] { Get(raw, raw_prompt, host_.view()); }));
        } else {
          gets.push_back(Seconds([&] {
            row.wire_bytes = static_cast<double>(Get(client, kNullGpu ? cpu_prompt : prompt, target_.view()).bytes);
          }));
        }
      }
    }
    for (const char* series : {"kvtrie_client_host_frames_total", "kvtrie_client_fallback_frames_total"}) {
      if (CounterValue(client, series) > 0) Must(Invalid(series, " is not zero"));
    }
    if (std::abs(put_bytes / row.wire_bytes - 1) > 0.2) Must(Invalid("the put and the get differ in their bytes"));
    row.kv_bytes = static_cast<double>(geometry_.BytesOf(geometry_.whole(), row.tokens));
    row.put = Median({puts.begin() + 1, puts.end()});
    row.get = Median({gets.begin() + 1, gets.end()});
    row.raw_get = Median({raw_gets.begin() + 1, raw_gets.end()});
    return row;
  }

  // The frames of a GPU that does nothing could not be parsed. They get the mean size of the CPU's.
  void StoreRealFrames(Client& client, const Prompt& prompt) const {
    const double before = CounterValue(client, "kvtrie_client_encoded_frames_total");
    const auto bytes = static_cast<double>(Put(client, prompt, host_.view()).bytes);
    const double frames = CounterValue(client, "kvtrie_client_encoded_frames_total") - before;
    if constexpr (kNullGpu) {
      if (frames > 0) emulation::SetPayloadBytes(static_cast<uint32_t>(bytes / frames));
    }
  }

  const uint32_t most_tokens_;
  const uint32_t rounds_;
  const Geometry geometry_;
  const std::vector<Token> tokens_ = RepetitiveTokens(most_tokens_);
  const GpuPages source_;
  const GpuPages target_;
  const OwnedKv host_;
  const TemporaryFolder folder_;
  const NodeProcess node_;
  std::string checkpoint_;
  uint32_t puts_ = 0;
};

}  // namespace
}  // namespace kvtrie::test

int main(int count, char** arguments) try {
  using namespace kvtrie::test;
  const auto [tokens, rounds, layers] =
      Counts({arguments + 1, arguments + count}, std::array{kLengths.back(), 7U, kvtrie::kMaxLayers});
  if (GpuCount() == 0) throw std::runtime_error("there is no GPU");
  Benchmark(std::min(tokens, kLengths.back()), rounds, layers).Run();
} catch (const std::exception& error) {
  std::fprintf(stderr, "gpu_node_benchmark [MOST_TOKENS [ROUNDS [MOST_LAYERS]]]: %s\n", error.what());
  return EXIT_FAILURE;
}
