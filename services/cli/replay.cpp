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
#include "services/replay/baselines.h"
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

  uint32_t block_tokens = 0;  // Zero leaves it to the trace.
  Engines engines;            // With no cache if none was given.

  std::string model;
  uint32_t layers = 0;  // Zero without a geometry.
  uint32_t heads = 0;
  uint32_t head_dim = 0;
  uint32_t value_bytes = 0;  // Zero if it was not given, as are the rates.
  uint32_t replicas = 1;
  double compression = 1;
  double prefill_rate = 0;
  double prefill_tflops = 0;
};

// Runs one trace at as many capacities as the options call for.
class ReplayStudy {
 public:
  ReplayStudy(const Trace& trace, const ReplayOptions& options, const std::optional<ModelSize>& model)
      : trace_(&trace), options_(&options), engine_hits_(trace.requests.size()) {
    report_ = {.trace = &trace,
               .policy = options.deployment.policy == PolicyChoice::kLru ? "lru" : "reuse",
               .nodes = options.deployment.nodes,
               .replicas = options.replicas,
               .model = model,
               .limit = HitRatioLimit(trace),
               .advised = options.deployment.capacity_blocks == 0};
    if (options.engines.cache_tokens > 0) {
      Hits hits = HitsOfEngines(trace, options.engines);
      report_.engines = options.engines;
      report_.engine_hit_ratio = HitRatio(trace, hits);
      report_.saved_by_engines = SavedBy(hits);
      engine_hits_ = std::move(hits);
    }
    const Hits most = MostHits(trace);
    report_.most_saved = SavedBy(most);
    // A request that is not stored whole leaves a state at the end of its prompt, and one at the end of its reply.
    for (size_t index = 0; index < most.size(); ++index) {
      if (most[index] < trace.requests[index].blocks.size()) states_per_block_ += 2.0 / trace.distinct_blocks;
    }
  }

  ReplayReport Run() && {
    if (report_.advised || !options_->plot.empty()) Sweep();
    report_.chosen = report_.advised ? Advise() : At(options_->deployment.capacity_blocks);
    return std::move(report_);
  }

 private:
  [[nodiscard]] Saving SavedBy(const Hits& hits) const {
    const PrefillWork work = report_.model ? report_.model->work.value_or(PrefillWork()) : PrefillWork();
    Saving saved = {PrefillSaved(*trace_, hits, engine_hits_, work)};
    if (options_->prefill_rate > 0) saved.seconds = static_cast<double>(saved.tokens) / options_->prefill_rate;
    if (options_->prefill_tflops > 0) saved.seconds = saved.flops / (options_->prefill_tflops * 1e12);
    return saved;
  }

  // By the shares of docs/storage.md, with a frame for each layer and a record that takes 1 KiB of memory or 2 KiB of
  // disk. Only rows shrink by the codec's ratio.
  [[nodiscard]] Purchase PurchaseFor(uint64_t blocks, const ModelSize& model) const {
    const double blocks_per_segment = double{kBlockTokens} / trace_->block_tokens;
    const double segments = static_cast<double>(blocks) * report_.replicas / blocks_per_segment;
    const auto framing = static_cast<double>(PayloadOffset({0, kBlockTokens}) + Blob::kOverheadBytes);
    const double frames = (model.row_bytes / options_->compression + model.index_bytes) * kBlockTokens +
                          model.state_bytes * states_per_block_ * blocks_per_segment + model.layers * framing;
    const auto index = static_cast<double>(Catalog::BytesFor(model.layers));
    const double nodes = report_.sized_nodes();
    constexpr double kMemoryShare = 1 - 1.0 / 8 - 1.0 / 32;
    return {.memory_alone = std::max(segments * (frames + 1024 + index) / kMemoryShare, nodes * kMinMemoryBytes),
            .disk = std::max(segments * (frames + 2048) / 0.7, nodes * kMinDiskBytes),
            .memory_with_disk = std::max(2 * segments * index / (kMemoryShare - 1.0 / 8), nodes * kGiB)};
  }

  [[nodiscard]] Hits HitsAt(uint64_t capacity) const {
    Deployment deployment = options_->deployment;
    deployment.capacity_blocks = capacity;
    return HitsOnCluster(*trace_, deployment);
  }

  [[nodiscard]] ReplayPoint At(uint64_t capacity) const {
    const Trace& trace = *trace_;
    Hits hits = HitsAt(capacity);
    ReplayPoint point = {.capacity_blocks = capacity,
                         .hit_ratio = HitRatio(trace, hits),
                         .s3_fifo = HitRatio(trace, HitsOfS3Fifo(trace, capacity, report_.nodes)),
                         .arc = HitRatio(trace, HitsOfArc(trace, capacity, report_.nodes)),
                         .belady = ReplayBelady(trace, capacity),
                         .saved = SavedBy(hits)};
    const bool is_lru = options_->deployment.policy == PolicyChoice::kLru;
    point.lru = is_lru ? point.hit_ratio : Replay(trace, {capacity, PolicyChoice::kLru, report_.nodes});
    std::ranges::transform(hits, engine_hits_, hits.begin(), std::ranges::max);
    point.with_engines = HitRatio(trace, hits);
    if (report_.model) point.purchase = PurchaseFor(capacity, *report_.model);
    return point;
  }

  // At 1, 2 and 5 times the powers of ten, from a thousandth of the blocks until nothing more is to be had.
  void Sweep() {
    for (uint64_t power = 1;; power *= 10) {
      for (const uint64_t capacity : {power, 2 * power, 5 * power}) {
        if (capacity < trace_->distinct_blocks / 1000) continue;
        const ReplayPoint& point = report_.curve.emplace_back(At(capacity));
        if (std::min(point.hit_ratio, point.lru) >= report_.limit) return;
      }
    }
  }

  // Between two points of the curve, to within a tenth.
  [[nodiscard]] ReplayPoint Advise() const {
    const auto suffices = [this](const Saving& saved) {
      return static_cast<double>(saved.blocks) >=
             ReplayReport::kEnough * static_cast<double>(report_.most_saved.blocks);
    };
    const auto first = std::ranges::find_if(report_.curve, suffices, &ReplayPoint::saved);
    uint64_t enough = first->capacity_blocks;
    uint64_t too_few = first == report_.curve.begin() ? 0 : std::prev(first)->capacity_blocks;
    while (enough - too_few > std::max<uint64_t>(enough / 10, 1)) {
      const uint64_t middle = (too_few + enough) / 2;
      (suffices(SavedBy(HitsAt(middle))) ? enough : too_few) = middle;
    }
    return At(enough);
  }

  const Trace* trace_;
  const ReplayOptions* options_;
  Hits engine_hits_;
  double states_per_block_ = 0;
  ReplayReport report_;
};

Status FileError(const char* verb, const std::string& path) {
  return Invalid("cannot ", verb, ' ', path, ": ", std::generic_category().message(errno));
}

Status RunReplay(const ReplayOptions& options) {
  if (!std::isfinite(options.compression) || options.compression < 0.5) {
    return Invalid("--compression says how many times smaller the stored KV is, such as 1.5 or 50");
  }
  std::optional<ModelSize> model;
  if (!options.model.empty()) {
    const Result<ModelSize> size = SizeModel(options.model, options.value_bytes);
    if (!size.ok()) return Invalid("cannot size ", options.model, ": ", size.status().message());
    if (options.prefill_tflops > 0 && !size->work) {
      return Invalid("the FLOPs of ", options.model, " are not known, so give --prefill-rate instead");
    }
    model = *size;
  } else if (options.layers > 0) {
    const uint32_t value_bytes = options.value_bytes > 0 ? options.value_bytes : 2;
    model = ModelSize{options.layers, 2.0 * options.layers * options.heads * options.head_dim * value_bytes};
  } else if (options.value_bytes > 0 || options.compression != 1 || options.replicas > 1) {
    return Invalid("each of --value-bytes, --compression and --replicas requires --model or --layers");
  }
  std::ifstream file(options.trace, std::ios::binary);
  if (!file || (file.peek(), file.bad())) return FileError("read", options.trace);
  const Result<Trace> trace = ReadTrace(file, options.block_tokens);
  if (!trace.ok()) return Invalid(options.trace, ": ", trace.status().message());
  std::ofstream plot;
  if (!options.plot.empty()) {
    if (std::error_code absent; std::filesystem::equivalent(options.plot, options.trace, absent)) {
      return Invalid("--plot would overwrite the trace");
    }
    plot.open(options.plot);
    if (!plot) return FileError("write", options.plot);
  }

  const ReplayReport report = ReplayStudy(*trace, options, model).Run();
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
  CLI::Option* model =
      command.add_option("--model", options.model, "A folder, a config.json, or a name in the Hugging Face cache")
          ->check(NotEmpty("it is empty"))
          ->type_name("MODEL");
  CLI::Option* layers = AddCount(command, "--layers", options.layers, kMaxLayers, "Or else the model's layers");
  CLI::Option* heads = AddCount(command, "--heads", options.heads, kMaxHeads, "The KV heads of a layer");
  CLI::Option* head_dim = AddCount(command, "--head-dim", options.head_dim, kMaxLayerValues, "The width of a head");
  layers->needs(heads->needs(layers), head_dim->needs(layers))->excludes(model);
  AddCount(command, "--value-bytes", options.value_bytes, 4, "1 for an fp8 cache; without it, the model's own or 2");
  command.add_option("--compression", options.compression, "The codec's ratio")
      ->type_name("RATIO")
      ->capture_default_str();
  AddCount(command, "--replicas", options.replicas, kMaxReplicas, "How many nodes hold each block")
      ->capture_default_str();
}

void AddEngineOptions(CLI::App& command, ReplayOptions& options) {
  command.option_defaults()->group("The engines");
  CLI::Option* cache = AddCount(command, "--engine-tokens", options.engines.cache_tokens, uint64_t{1} << 40,
                                "What each one's own cache holds, which vLLM logs as its KV cache size");
  AddCount(command, "--engines", options.engines.count, 10'000, "How many compute prompts")
      ->needs(cache)
      ->capture_default_str();
  const auto route = [&options](const std::string& name) {
    options.engines.routing = name == "prefix" ? Routing::kPrefix : Routing::kRoundRobin;
  };
  command.add_option_function<std::string>("--routing", route, "To the longest cached prefix, or to each in turn")
      ->transform(CLI::IsMember({"prefix", "round-robin"}, CLI::ignore_case))
      ->type_name("NAME")
      ->default_str("prefix")
      ->needs(cache);
  const auto add_rate = [&command](const char* flag, double& rate, const char* help) {
    const auto check = [](const std::string& text) {
      const double value = std::strtod(text.c_str(), nullptr);
      return std::isnormal(value) && value > 0 ? "" : "it must be a number above zero";
    };
    return command.add_option(flag, rate, help)->check(check)->type_name("RATE");
  };
  CLI::Option* rate =
      add_rate("--prefill-rate", options.prefill_rate, "The prompt tokens that one computes in a second");
  add_rate("--prefill-tflops", options.prefill_tflops, "Or else the TFLOP/s that one reaches in prefill")
      ->needs("--model")
      ->excludes(rate);
}

}  // namespace

Command DefineReplay(CLI::App& command) {
  const auto options = std::make_shared<ReplayOptions>();
  command.add_option("TRACE", options->trace, "Requests in Mooncake's format, one on each line")
      ->required()
      ->type_name("");
  AddCount(command, "--capacity-blocks", options->deployment.capacity_blocks, uint64_t{1} << 40,
           "One capacity, in the trace's blocks; without it, many are tried and one is advised");
  AddCount(command, "--block-tokens", options->block_tokens, kMaxPromptTokens,
           "The tokens of a block; without it, what suits a trace that has block_size, or 512");
  AddPolicy(command, options->deployment.policy);
  AddCount(command, "--nodes", options->deployment.nodes, kMaxNodes, "Shard the capacity over this many nodes")
      ->capture_default_str();
  command.add_option("--plot", options->plot, "Draw hit ratio against capacity, as SVG")
      ->check(NotEmpty("it is empty"))
      ->type_name("FILE");
  command.add_flag("--json", options->json, "Print JSON");
  AddSizingOptions(command, *options);
  AddEngineOptions(command, *options);
  return [options] {
    const Status status = RunReplay(*options);
    if (!status.ok()) std::cerr << "kvtrie replay: " << Printable(status.message()) << '\n';
    return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
  };
}

}  // namespace kvtrie
