#include <spdlog/fmt/fmt.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "services/cli/display.h"
#include "services/cli/replay.h"

namespace kvtrie {
namespace {

uint64_t WholeBytes(double bytes) { return static_cast<uint64_t>(std::min(std::ceil(bytes), 1e19)); }

const char* RoutingName(Routing routing) { return routing == Routing::kPrefix ? "prefix" : "round-robin"; }

Purchase ForEachNode(const Purchase& buy, uint32_t nodes) {
  return {buy.memory_alone / nodes, buy.disk / nodes, buy.memory_with_disk / nodes};
}

std::string PurchaseText(const Purchase& buy) {
  return fmt::format("{} of memory, or {} of disk with at least {} of memory", SizeText(buy.memory_alone),
                     SizeText(buy.disk), SizeText(buy.memory_with_disk));
}

std::string SavingText(const Saving& saved, const Trace& trace) {
  const uint64_t tokens = trace.requested_tokens();
  std::string text = fmt::format("{} of {} prompt tokens ({:.1f}%)", saved.tokens, tokens,
                                 100 * static_cast<double>(saved.tokens) / static_cast<double>(tokens));
  if (saved.flops > 0) text += fmt::format(", or {:.3g} FLOPs", saved.flops);
  if (saved.seconds) text += fmt::format(", or {:.1f} s of an engine's time", *saved.seconds);
  return text;
}

void PrintReplayInputs(const ReplayReport& report, std::ostream& out) {
  const Trace& trace = *report.trace;
  out << fmt::format("{} over {}, for {} of {}; {} are distinct, so at most {:.4f} can hit\nPolicy {} on {}\n",
                     Counted(trace.requests.size(), "request"), DurationText(trace.seconds),
                     Counted(trace.requested_blocks(), "block"), Counted(trace.block_tokens, "token"),
                     trace.distinct_blocks, report.limit, report.policy, Counted(report.nodes, "node"));
  if (const std::optional<ModelSize>& model = report.model) {
    out << fmt::format("A token has {} of KV in {}\n", SizeText(model->row_bytes + model->index_bytes),
                       Counted(model->layers, "layer"));
    if (model->state_bytes > 0) {
      out << fmt::format("A recurrent state has {}. A hit must end at one, so it may be shorter than is counted here\n",
                         SizeText(model->state_bytes));
    }
  }
  if (const std::optional<Engines>& engines = report.engines) {
    out << fmt::format("With {} of {} each and {} routing, the engines' own caches hit {:.4f}\n",
                       Counted(engines->count, "engine"), Counted(engines->cache_tokens, "token"),
                       RoutingName(engines->routing), report.engine_hit_ratio);
  }
}

void PrintReplayTable(const ReplayReport& report, std::ostream& out) {
  TextTable table = {{"BLOCKS", "HIT RATIO", "LRU", "S3-FIFO", "ARC", "BELADY"}};
  if (report.engines) table[0].emplace_back("WITH ENGINES");
  if (report.model) table[0].insert(table[0].end(), {"MEMORY ALONE", "OR DISK", "WITH MEMORY"});
  for (const ReplayPoint& point : report.advised ? report.curve : std::vector{report.chosen}) {
    std::vector<std::string>& cells = table.emplace_back(1, std::to_string(point.capacity_blocks));
    for (const double ratio : {point.hit_ratio, point.lru, point.s3_fifo, point.arc, point.belady}) {
      cells.push_back(fmt::format("{:.4f}", ratio));
    }
    if (report.engines) cells.push_back(fmt::format("{:.4f}", point.with_engines));
    if (const std::optional<Purchase>& buy = point.purchase) {
      cells.insert(cells.end(), {SizeText(buy->memory_alone), SizeText(buy->disk), SizeText(buy->memory_with_disk)});
    }
  }
  PrintTable(table, out);
}

void AddPurchase(const Purchase& buy, nlohmann::ordered_json& json) {
  json["memory_alone_bytes"] = WholeBytes(buy.memory_alone);
  json["disk_bytes"] = WholeBytes(buy.disk);
  json["memory_with_disk_bytes"] = WholeBytes(buy.memory_with_disk);
}

void AddSaving(const Saving& saved, const ReplayReport& report, nlohmann::ordered_json& json) {
  json["saved_tokens"] = saved.tokens;
  if (report.model && report.model->work) json["saved_flops"] = saved.flops;
  if (saved.seconds) json["saved_seconds"] = *saved.seconds;
}

nlohmann::ordered_json JsonOfPoint(const ReplayPoint& point, const ReplayReport& report) {
  nlohmann::ordered_json json;
  json["hit_ratio"] = point.hit_ratio;
  json["lru_hit_ratio"] = point.lru;
  json["s3fifo_hit_ratio"] = point.s3_fifo;
  json["arc_hit_ratio"] = point.arc;
  json["belady_hit_ratio"] = point.belady;
  if (report.engines) json["with_engines_hit_ratio"] = point.with_engines;
  json["capacity_blocks"] = point.capacity_blocks;
  AddSaving(point.saved, report, json);
  if (point.purchase) {
    AddPurchase(*point.purchase, json);
    AddPurchase(ForEachNode(*point.purchase, report.sized_nodes()), json["each_node"]);
  }
  return json;
}

}  // namespace

void PrintReplay(const ReplayReport& report, std::ostream& out) {
  PrintReplayInputs(report, out);
  out << '\n';
  PrintReplayTable(report, out);
  out << '\n';
  if (!report.can_help()) {
    out << (report.limit == 0 ? "No block is asked for twice, so no cache can help.\n"
                              : "The engines' own caches hit all that can be hit, so a cluster adds nothing.\n");
    return;
  }
  const ReplayPoint& chosen = report.chosen;
  const double share = 100 * static_cast<double>(chosen.saved.blocks) / static_cast<double>(report.most_saved.blocks);
  const std::string blocks = Counted(chosen.capacity_blocks, "block");
  if (report.engines) {
    out << fmt::format("With {} the cluster adds {:.4f} to the engines' hit ratio, which is {:.0f}% of the most.\n",
                       blocks, chosen.with_engines - report.engine_hit_ratio, share);
    out << fmt::format("Beyond their caches, it saves {}.\n", SavingText(chosen.saved, *report.trace));
  } else {
    out << fmt::format("With {} the hit ratio is {:.4f}, which is {:.0f}% of the most.\n", blocks, chosen.hit_ratio,
                       share);
    out << fmt::format(
        "It saves {}.\nGive --engine-tokens and --engines to leave out what the engines' own caches would hit.\n",
        SavingText(chosen.saved, *report.trace));
  }
  if (!chosen.purchase) {
    out << "Give --model and --compression to see that in memory and disk.\n";
    return;
  }
  out << fmt::format("In all, with {}, that takes {}.\n", Counted(report.replicas, "replica"),
                     PurchaseText(*chosen.purchase));
  if (const uint32_t nodes = report.sized_nodes(); nodes > 1) {
    out << fmt::format("Each of {} nodes needs {}.\n", nodes, PurchaseText(ForEachNode(*chosen.purchase, nodes)));
  }
}

void PrintReplayJson(const ReplayReport& report, std::ostream& out) {
  nlohmann::ordered_json json = JsonOfPoint(report.chosen, report);
  json["policy"] = report.policy;
  json["nodes"] = report.nodes;
  json["replicas"] = report.replicas;
  json["unlimited_hit_ratio"] = report.limit;
  json["requests"] = report.trace->requests.size();
  json["block_tokens"] = report.trace->block_tokens;
  json["requested_tokens"] = report.trace->requested_tokens();
  json["requested_blocks"] = report.trace->requested_blocks();
  json["distinct_blocks"] = report.trace->distinct_blocks;
  if (const std::optional<ModelSize>& model = report.model) {
    json["token_bytes"] = WholeBytes(model->row_bytes + model->index_bytes);
    json["state_bytes"] = WholeBytes(model->state_bytes);
  }
  if (const std::optional<Engines>& engines = report.engines) {
    json["engines"] = {{"count", engines->count},
                       {"cache_tokens", engines->cache_tokens},
                       {"routing", RoutingName(engines->routing)},
                       {"hit_ratio", report.engine_hit_ratio}};
    AddSaving(report.saved_by_engines, report, json["engines"]);
  }
  for (const ReplayPoint& point : report.curve) json["curve"].push_back(JsonOfPoint(point, report));
  out << json.dump() << '\n';
}

}  // namespace kvtrie
