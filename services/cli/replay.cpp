// `kvtrie replay`.
#include "services/cli/replay.h"
#include "common/frame/frame.h"

#include <cerrno>
#include <cmath>
#include <fstream>
#include <iostream>

#include "common/cluster/view.h"
#include "services/cli/commands.h"
#include "services/cli/values.h"
#include "services/settings.h"
#include "services/shard/catalog.h"
#include "services/storage/blob.h"

namespace kvtrie {
namespace {

struct ReplayOptions {
  std::string trace;
  Deployment deployment;  // With a capacity of zero if none was given.
  std::string plot;
  bool json = false;

  uint32_t layers = 0;  // Zero without a geometry.
  uint32_t heads = 0;
  uint32_t head_dim = 0;
  uint32_t value_bytes = 2;
  uint32_t block_tokens = 512;
  uint32_t replicas = 1;
  double compression = 1;
};

// By the shares of docs/storage.md, with a frame for each layer and a record that takes 1 KiB of memory or 2 KiB of
// disk.
Purchase PurchaseFor(uint64_t blocks, const ReplayOptions& options) {
  const double segments = static_cast<double>(blocks) * options.replicas * options.block_tokens / kBlockTokens;
  const double values = 2.0 * options.layers * options.heads * options.head_dim * kBlockTokens;
  const auto framing = static_cast<double>(PayloadOffset({0, kBlockTokens}) + Blob::kOverheadBytes);
  const double frames = values * options.value_bytes / options.compression + options.layers * framing;
  const auto index = static_cast<double>(Catalog::BytesFor(options.layers));
  const double nodes = options.deployment.nodes;
  constexpr double kMemoryShare = 1 - 1.0 / 8 - 1.0 / 32;
  return {.memory_alone = std::max(segments * (frames + 1024 + index) / kMemoryShare, nodes * kMinMemoryBytes),
          .disk = std::max(segments * (frames + 2048) / 0.7, nodes * kMinDiskBytes),
          .memory_with_disk = std::max(2 * segments * index / (kMemoryShare - 1.0 / 8), nodes * kGiB)};
}

ReplayPoint ReplayAt(uint64_t capacity, const Trace& trace, const ReplayOptions& options) {
  Deployment deployment = options.deployment;
  deployment.capacity_blocks = capacity;
  ReplayPoint point = {capacity, Replay(trace, deployment)};
  point.lru = std::exchange(deployment.policy, PolicyChoice::kLru) == PolicyChoice::kLru ? point.hit_ratio
                                                                                         : Replay(trace, deployment);
  point.belady = ReplayBelady(trace, capacity);
  if (options.layers > 0) point.purchase = PurchaseFor(capacity, options);
  return point;
}

// At 1, 2 and 5 times the powers of ten, from a thousandth of the blocks until nothing more is to be had.
std::vector<ReplayPoint> Sweep(const Trace& trace, const ReplayOptions& options) {
  std::vector<ReplayPoint> curve;
  for (uint64_t power = 1;; power *= 10) {
    for (const uint64_t capacity : {power, 2 * power, 5 * power}) {
      if (capacity < trace.distinct_blocks / 1000) continue;
      const ReplayPoint& point = curve.emplace_back(ReplayAt(capacity, trace, options));
      if (std::min(point.hit_ratio, point.lru) >= HitRatioLimit(trace)) return curve;
    }
  }
}

// Between two points of the curve, to within a tenth.
ReplayPoint Advise(const ReplayReport& report, const ReplayOptions& options) {
  const auto suffices = [&](const ReplayPoint& point) {
    return point.hit_ratio >= ReplayReport::kEnough * report.limit;
  };
  const auto first = std::ranges::find_if(report.curve, suffices);
  ReplayPoint enough = *first;
  uint64_t too_few = first == report.curve.begin() ? 0 : std::prev(first)->capacity_blocks;
  while (enough.capacity_blocks - too_few > std::max<uint64_t>(enough.capacity_blocks / 10, 1)) {
    const ReplayPoint middle = ReplayAt((too_few + enough.capacity_blocks) / 2, *report.trace, options);
    if (suffices(middle)) {
      enough = middle;
    } else {
      too_few = middle.capacity_blocks;
    }
  }
  return enough;
}

Status FileError(const char* verb, const std::string& path) {
  return Invalid("cannot ", verb, ' ', path, ": ", std::generic_category().message(errno));
}

Status RunReplay(const ReplayOptions& options) {
  if (!std::isfinite(options.compression) || options.compression < 0.5) {
    return Invalid("--compression says how many times smaller the stored KV is, such as 1.5 or 50");
  }
  std::ifstream file(options.trace, std::ios::binary);
  if (!file || (file.peek(), file.bad())) return FileError("read", options.trace);
  const Result<Trace> trace = ReadTrace(file);
  if (!trace.ok()) return Invalid(options.trace, ": ", trace.status().message());
  std::ofstream plot;
  if (!options.plot.empty()) {
    if (std::error_code absent; std::filesystem::equivalent(options.plot, options.trace, absent)) {
      return Invalid("--plot would overwrite the trace");
    }
    plot.open(options.plot);
    if (!plot) return FileError("write", options.plot);
  }

  const uint64_t capacity = options.deployment.capacity_blocks;
  ReplayReport report = {.trace = &*trace,
                         .policy = options.deployment.policy == PolicyChoice::kLru ? "lru" : "reuse",
                         .nodes = options.deployment.nodes,
                         .limit = HitRatioLimit(*trace),
                         .advised = capacity == 0};
  if (report.advised || plot.is_open()) report.curve = Sweep(*trace, options);
  report.chosen = report.advised ? Advise(report, options) : ReplayAt(capacity, *trace, options);
  (options.json ? PrintReplayJson : PrintReplay)(report, std::cout);
  if (!plot.is_open()) return {};
  PlotReplay(report, plot);
  return plot.flush() ? Status() : FileError("write", options.plot);
}

template <typename Count>
CLI::Option* AddCount(CLI::App& command, const char* flag, Count& count, uint64_t most, const char* help) {
  return command.add_option(flag, count, help)
      ->check(CLI::Range(int64_t{1}, static_cast<int64_t>(most)).description(""))
      ->type_name("N");
}

void AddSizingOptions(CLI::App& command, ReplayOptions& options) {
  command.option_defaults()->group("To size memory and disk");
  CLI::Option* layers = AddCount(command, "--layers", options.layers, kMaxLayers, "The model's layers");
  CLI::Option* heads = AddCount(command, "--heads", options.heads, kMaxHeads, "The KV heads of a layer");
  CLI::Option* head_dim = AddCount(command, "--head-dim", options.head_dim, kMaxLayerValues, "The width of a head");
  layers->needs(heads->needs(layers), head_dim->needs(layers));
  for (CLI::Option* option :
       {AddCount(command, "--value-bytes", options.value_bytes, 4, "2 for bfloat16, 1 for fp8"),
        command.add_option("--compression", options.compression, "The codec's ratio")->type_name("RATIO"),
        AddCount(command, "--block-tokens", options.block_tokens, kMaxPromptTokens, "The tokens of a trace's block"),
        AddCount(command, "--replicas", options.replicas, kMaxReplicas, "How many nodes hold each block")}) {
    option->needs(layers)->capture_default_str();
  }
}

}  // namespace

Command DefineReplay(CLI::App& command) {
  const auto options = std::make_shared<ReplayOptions>();
  command.add_option("TRACE", options->trace, "Requests in Mooncake's format, one on each line")
      ->required()
      ->type_name("");
  AddCount(command, "--capacity-blocks", options->deployment.capacity_blocks, uint64_t{1} << 40,
           "One capacity, in the trace's blocks; without it, many are tried and one is advised");
  AddPolicy(command, options->deployment.policy);
  AddCount(command, "--nodes", options->deployment.nodes, kMaxNodes, "Shard the capacity over this many nodes")
      ->capture_default_str();
  command.add_option("--plot", options->plot, "Draw hit ratio against capacity, as SVG")
      ->check(NotEmpty("it is empty"))
      ->type_name("FILE");
  command.add_flag("--json", options->json, "Print JSON");
  AddSizingOptions(command, *options);
  return [options] {
    const Status status = RunReplay(*options);
    if (!status.ok()) std::cerr << "kvtrie replay: " << Printable(status.message()) << '\n';
    return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
  };
}

}  // namespace kvtrie
