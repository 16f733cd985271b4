// `kvtrie bench`.
#include <prometheus/registry.h>
#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "client/api/client.h"
#include "common/base/random_id.h"
#include "kernels/codecs/registry.h"
#include "services/cli/bench_load.h"
#include "services/cli/display.h"
#include "services/cli/operations.h"
#include "services/metrics_endpoint.h"

namespace kvtrie {
namespace {

constexpr const char* kBenchModel = "kvtrie-bench";

// For the puts and the lookups, beside the time that the gets take.
constexpr auto kSpareLife = std::chrono::minutes(10);

// What the calls of one operation came to.
struct PhaseTally {
  std::vector<double> latencies;  // In seconds.
  uint64_t tokens = 0;
  uint64_t frame_bytes = 0;
  uint64_t wrong = 0;
  std::map<std::string, uint64_t> shortfalls;  // By reason.
  double seconds = 0;

  void Add(const PhaseTally& other) {
    latencies.insert(latencies.end(), other.latencies.begin(), other.latencies.end());
    tokens += other.tokens;
    frame_bytes += other.frame_bytes;
    wrong += other.wrong;
    for (const auto& [reason, count] : other.shortfalls) shortfalls[reason] += count;
  }

  // Makes one call of one request, and returns the tokens that it gave.
  uint32_t Time(const std::function<Client::Batch()>& call) {
    const Clock::time_point start = Clock::now();
    const Result<Outcome> result = std::move(call().get().front());
    latencies.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    const Status reason = result.ok() ? result->reason : result.status();
    if (!reason.ok()) ++shortfalls[CodeName(reason.code())];
    if (!result.ok()) return 0;
    tokens += result->tokens;
    frame_bytes += result->bytes;
    return result->tokens;
  }
};

class Bench {
 public:
  Bench(const BenchOptions& options, const Geometry& geometry, Client& client)
      : options_(&options),
        client_(&client),
        load_(geometry, options.prompts, options.tokens,
              options.salt.empty() ? std::to_string(RandomId()) : options.salt) {}

  PhaseTally Put() {
    std::atomic<uint32_t> next = 0;
    return OnEachThread([&](PhaseTally& tally) {
      for (uint32_t number = next++; number < options_->prompts; number = next++) {
        const PutRequest request = {
            .prompt = load_.PromptOf(number), .kv = load_.KvOf(number), .ttl = 2 * options_->duration + kSpareLife};
        tally.Time([&] { return client_->Put({request}, NextDeadline()); });
      }
    });
  }

  PhaseTally Lookup() {
    return OnEachThread([this](PhaseTally& tally) {
      ForDuration([&](uint32_t number) {
        const Prompt prompt = load_.PromptOf(number);
        tally.Time([&] { return client_->Lookup({prompt}, NextDeadline()); });
      });
    });
  }

  PhaseTally Get() {
    std::vector<std::vector<uint16_t>> memories(options_->concurrency);
    for (std::vector<uint16_t>& memory : memories) memory.resize(load_.values() + BenchLoad::kStep / 2);
    std::atomic<size_t> next = 0;
    return OnEachThread([&](PhaseTally& tally) {
      const std::span<uint16_t> own = memories[next++];
      ForDuration([&](uint32_t number) {
        // Every other read lands half a step on, so that what the last one left cannot pass for it.
        const std::span<uint16_t> memory = own.subspan(tally.latencies.size() % 2 * BenchLoad::kStep / 2);
        const GetRequest request = {load_.PromptOf(number), load_.ViewOf(memory)};
        const uint32_t tokens = tally.Time([&] { return client_->Get({request}, NextDeadline()); });
        if (!load_.Matches(memory, number, tokens)) ++tally.wrong;
      });
    });
  }

 private:
  [[nodiscard]] Deadline NextDeadline() const { return After(options_->contact.timeout); }

  PhaseTally OnEachThread(const std::function<void(PhaseTally&)>& work) const {
    std::vector<PhaseTally> tallies(options_->concurrency);
    std::vector<std::jthread> threads;
    threads.reserve(tallies.size());
    const Clock::time_point start = Clock::now();
    for (PhaseTally& tally : tallies) threads.emplace_back(work, std::ref(tally));
    threads.clear();
    PhaseTally sum = {.seconds = std::chrono::duration<double>(Clock::now() - start).count()};
    for (const PhaseTally& tally : tallies) sum.Add(tally);
    std::ranges::sort(sum.latencies);
    return sum;
  }

  // With prompts drawn evenly, and once at least.
  void ForDuration(const std::function<void(uint32_t)>& step) const {
    std::mt19937_64 random(RandomId());
    const Deadline end = After(options_->duration);
    do {
      step(static_cast<uint32_t>(random() % options_->prompts));
    } while (!Passed(end));
  }

  const BenchOptions* options_;
  Client* client_;
  BenchLoad load_;
};

class ClientSeries final : public prometheus::Collectable {
 public:
  explicit ClientSeries(const Client& client) : client_(&client) {}
  [[nodiscard]] std::vector<prometheus::MetricFamily> Collect() const override { return client_->metrics().Collect(); }

 private:
  const Client* client_;
};

nlohmann::ordered_json PhaseJson(const PhaseTally& tally, uint32_t prompt_tokens) {
  const auto calls = static_cast<double>(tally.latencies.size());
  const auto percentile = [&](double share) {
    return tally.latencies[static_cast<size_t>(std::ceil(share * calls)) - 1];
  };
  return {{"calls", tally.latencies.size()},
          {"seconds", tally.seconds},
          {"calls_per_second", calls / tally.seconds},
          {"tokens_per_second", static_cast<double>(tally.tokens) / tally.seconds},
          {"frame_bytes_per_second", static_cast<double>(tally.frame_bytes) / tally.seconds},
          {"hit_rate", static_cast<double>(tally.tokens) / calls / prompt_tokens},
          {"latency_seconds",
           {{"p50", percentile(0.5)}, {"p90", percentile(0.9)}, {"p99", percentile(0.99)}, {"max", percentile(1)}}},
          {"shortfalls", tally.shortfalls}};
}

void PrintPhases(const nlohmann::ordered_json& phases, double token_bytes) {
  TextTable table = {{"CALL", "COUNT", "A SECOND", "KV", "FRAMES", "TOKENS", "P50", "P90", "P99", "MAX", "CUT SHORT"}};
  for (const auto& [name, phase] : phases.items()) {
    const auto speed = [moves = name != "lookup"](double bytes) { return moves ? SizeText(bytes) + "/s" : "-"; };
    std::vector<std::string> row = {name,
                                    phase.at("calls").dump(),
                                    fmt::format("{:.0f}", phase.at("calls_per_second").get<double>()),
                                    speed(phase.at("tokens_per_second").get<double>() * token_bytes),
                                    speed(phase.at("frame_bytes_per_second")),
                                    fmt::format("{:.1f}%", 100 * phase.at("hit_rate").get<double>())};
    for (const double seconds : phase.at("latency_seconds")) row.push_back(fmt::format("{:.2f} ms", seconds * 1000));
    std::string shortfalls;
    for (const auto& [reason, count] : phase.at("shortfalls").items()) {
      shortfalls += Concat(shortfalls.empty() ? "" : ", ", count.dump(), ' ', reason);
    }
    row.push_back(shortfalls.empty() ? "-" : shortfalls);
    table.push_back(std::move(row));
  }
  PrintTable(table, std::cout);
}

Result<std::unique_ptr<Client>> ConnectForBench(const BenchOptions& options, const Geometry& geometry) {
  const Result<CodecId> codec = ParseCodec(options.codec);
  KVTRIE_RETURN_IF_ERROR(codec.status());
  const Result<TransportChoice> transport = ParseTransport(options.transport);
  KVTRIE_RETURN_IF_ERROR(transport.status());
  // A client would take a dead address for a cache that misses.
  KVTRIE_RETURN_IF_ERROR(Inspector(options.contact).AskContact().status());
  return Client::Connect({.address = options.contact.address,
                          .model = {.weights = kBenchModel, .geometry = geometry},
                          .codec = *codec,
                          .credentials = options.contact.credentials,
                          .transport = *transport,
                          .model_name = kBenchModel});
}

}  // namespace

Status RunBench(const BenchOptions& options) {
  const Geometry geometry = {DType::kBFloat16, {options.layers, {options.heads, options.head_dim, options.head_dim}}};
  KVTRIE_RETURN_IF_ERROR(Validate(geometry));
  if (options.duration > std::chrono::hours(1))
    return Invalid("--duration is past the limit of 1h, since every latency is kept");
  const uint64_t token_bytes = geometry.Width(0, options.layers) * sizeof(uint16_t);
  const auto prompt_bytes = static_cast<double>(token_bytes * options.tokens);
  const double needed = prompt_bytes * (options.concurrency + 1);
  if (needed > static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)) / 2) {
    return Invalid("it would take ", SizeText(needed),
                   ", which is over half of this machine's memory: lower --tokens or --concurrency");
  }
  const Result<std::unique_ptr<Client>> client = ConnectForBench(options, geometry);
  KVTRIE_RETURN_IF_ERROR(client.status());
  const auto series = std::make_shared<ClientSeries>(**client);
  const Result<std::unique_ptr<prometheus::Exposer>> exposer = options.metrics_listen.empty()
                                                                   ? std::unique_ptr<prometheus::Exposer>()
                                                                   : ExposeMetrics(options.metrics_listen, series);
  KVTRIE_RETURN_IF_ERROR(exposer.status());

  Bench bench(options, geometry, **client);
  nlohmann::ordered_json phases;
  if (!options.read_only) phases["put"] = PhaseJson(bench.Put(), options.tokens);
  phases["lookup"] = PhaseJson(bench.Lookup(), options.tokens);
  const PhaseTally gets = bench.Get();
  phases["get"] = PhaseJson(gets, options.tokens);

  if (options.json) {
    phases.update({{"token_bytes", token_bytes}, {"wrong_reads", gets.wrong}});
    std::cout << phases.dump(2) << '\n';
  } else {
    std::cout << Counted(options.prompts, "prompt") << " of " << Counted(options.tokens, "token") << " and "
              << SizeText(prompt_bytes) << " each, by the codec " << options.codec << ", " << options.concurrency
              << " at a time\n\n";
    PrintPhases(phases, static_cast<double>(token_bytes));
    std::cout << "\nEvery byte read was checked: " << Counted(gets.wrong, "wrong read") << ".\n";
  }
  if (gets.wrong > 0) return Damaged(Counted(gets.wrong, "read"), " gave other KV than was written");
  return gets.tokens > 0 ? Status() : Error(Code::kNotFound, "no read gave any KV");
}

}  // namespace kvtrie
