// `kvtrie status`. The tables are drawn from the JSON, so that the two cannot differ.
#include <spdlog/fmt/fmt.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "client/api/descriptions.h"
#include "services/cli/display.h"
#include "services/cli/operations.h"

namespace kvtrie {
namespace {

using Json = nlohmann::ordered_json;

// Of its time, a node that is shown as slow has stalled for this much.
constexpr double kSlowRatio = 0.25;

uint64_t WholeSeries(const v1::ReportResponse& report, const std::string& name) {
  return static_cast<uint64_t>(SeriesOf(report, "kvtrie_" + name));
}

Json RateOf(uint64_t part, uint64_t whole) {
  return whole == 0 ? Json() : Json(static_cast<double>(part) / static_cast<double>(whole));
}

const char* StateOf(const InspectedNode& node) {
  if (!node.member) return "absent";
  if (!node.report.ok()) return "silent";
  if (node.member->draining())
    return node.member->unsettled() || !AnyMemberTakesBlocks(*node.report) ? "draining" : "drained";
  if (SeriesOf(*node.report, "kvtrie_stalled_ratio") >= kSlowRatio) return "slow";
  return node.member->unsettled() || SeriesOf(*node.report, "kvtrie_rebalancing") != 0 ? "moving" : "up";
}

Json NodeJson(const InspectedNode& node) {
  Json json = {{"address", node.address}, {"state", StateOf(node)}};
  if (node.member) json.update({{"name", node.member->name()}, {"weight", node.member->weight()}});
  if (!node.report.ok()) {
    json["trouble"] = node.report.status().message();
    return json;
  }
  const v1::ReportResponse& report = *node.report;
  const auto series = [&report](const char* name) { return WholeSeries(report, name); };
  if (!report.membership_error().empty()) {
    json["trouble"] = "it cannot read the list of nodes: " + report.membership_error();
  }
  json["release"] = report.greeting().release();
  json["uptime_seconds"] = report.uptime_seconds();
  for (const char* name : {"segments", "stored_bytes", "capacity_bytes"}) json[name] = series(name);
  json["hit_rate"] = RateOf(series("matched_tokens_total"), series("lookup_tokens_total"));
  json["memory"] = {{"bytes", series("memory_bytes")},
                    {"limit_bytes", series("memory_capacity_bytes")},
                    {"reads", series("memory_reads_total")}};
  json["disk"] =
      report.has_disk() ? Json{{"bytes", series("disk_bytes")}, {"reads", series("disk_reads_total")}} : Json();
  json["series"] = std::map<std::string, double>(report.series().begin(), report.series().end());
  return json;
}

Json ModelJson(const v1::ReportResponse::ModelUse& use) {
  Json fields = Json::object();
  for (const v1::Model::Field& field : use.model().fields()) fields[field.name()] = field.value();
  return {
      {"id", use.id()},         {"name", use.model().name()}, {"tenant", use.tenant()}, {"segments", use.segments()},
      {"tokens", use.tokens()}, {"bytes", use.bytes()},       {"fields", fields}};
}

double SumOf(const Inspection& inspection, const std::string& name) {
  double sum = 0;
  for (const InspectedNode& node : inspection.nodes) {
    if (node.report.ok()) sum += SeriesOf(*node.report, "kvtrie_" + name + "_total");
  }
  return sum;
}

Json ClusterJson(const Inspection& inspection) {
  const auto total = [&inspection](const char* name) { return static_cast<uint64_t>(SumOf(inspection, name)); };
  Json usage = {{"saved_prefill_seconds", SumOf(inspection, "saved_prefill_seconds")}};
  for (const char* name : {"prompt_tokens", "local_tokens", "reused_tokens", "hand_off_tokens", "missed_hand_offs"})
    usage[name] = total(name);
  Json nodes = Json::array();
  std::map<std::pair<std::string, std::string>, v1::ReportResponse::ModelUse> uses;
  for (const InspectedNode& node : inspection.nodes) {
    nodes.push_back(NodeJson(node));
    if (!node.report.ok()) continue;
    for (const v1::ReportResponse::ModelUse& use : node.report->models()) {
      if (use.model().name() == kDescriptionsLabel && use.model().fields().empty()) continue;
      const auto [entry, is_new] = uses.try_emplace({use.tenant(), use.id()}, use);
      if (is_new) continue;
      v1::ReportResponse::ModelUse& sum = entry->second;
      sum.set_segments(sum.segments() + use.segments());
      sum.set_tokens(sum.tokens() + use.tokens());
      sum.set_bytes(sum.bytes() + use.bytes());
    }
  }
  Json models = Json::array();
  for (const auto& [name, use] : uses) models.push_back(ModelJson(use));
  const v1::View& view = inspection.first.view();
  return {{"cluster", view.cluster().empty() ? Json() : Json(view.cluster())},
          {"replicas", view.replicas()},
          {"hit_rate", RateOf(total("matched_tokens"), total("lookup_tokens"))},
          {"usage", usage},
          {"nodes", nodes},
          {"models", models}};
}

std::string PercentText(const Json& rate) {
  return rate.is_null() ? "-" : fmt::format("{:.1f}%", 100 * rate.get<double>());
}

std::string UseText(const Json& bytes, const Json& limit) { return SizeText(bytes) + " / " + SizeText(limit); }

std::vector<std::string> NodeRow(const Json& node) {
  const std::string address = node.at("address");
  const std::string name = node.value("name", "");
  const std::string shown = name.empty() || name == address ? address : address + " (" + name + ')';
  if (!node.contains("series")) return {shown, node.at("state")};
  const Json& memory = node.at("memory");
  const Json& disk = node.at("disk");
  const uint64_t disk_reads = disk.is_null() ? 0 : disk.at("reads").get<uint64_t>();
  return {shown,
          node.at("state"),
          DurationText(node.at("uptime_seconds")),
          node.at("segments").dump(),
          UseText(node.at("stored_bytes"), node.at("capacity_bytes")),
          UseText(memory.at("bytes"), memory.at("limit_bytes")),
          disk.is_null() ? "-" : SizeText(disk.at("bytes")),
          PercentText(node.at("hit_rate")),
          PercentText(RateOf(disk_reads, disk_reads + memory.at("reads").get<uint64_t>()))};
}

std::vector<std::string> ModelRow(const Json& model) {
  const Json& fields = model.at("fields");
  const std::string name = model.at("name");
  return {model.at("id"),
          name.empty() ? fields.value("weights", "-") : name,
          model.at("tenant"),
          fields.value("dtype", "-"),
          fields.value("quality", "-"),
          model.at("segments").dump(),
          model.at("tokens").dump(),
          SizeText(model.at("bytes"))};
}

void PrintUsage(const Json& usage) {
  if (const uint64_t prompt = usage.at("prompt_tokens"); prompt > 0) {
    const uint64_t reused = usage.at("reused_tokens");
    const uint64_t local = usage.at("local_tokens");
    const double seconds = usage.at("saved_prefill_seconds");
    std::cout << "Prefill saved: " << reused << " of " << Counted(prompt, "prompt token") << " ("
              << PercentText(RateOf(reused, prompt)) << ')';
    if (seconds > 0) std::cout << fmt::format(", about {:.1f} s", seconds);
    if (local > 0) std::cout << "; the engines' own caches had another " << PercentText(RateOf(local, prompt));
    std::cout << '\n';
  }
  const uint64_t handed_off = usage.at("hand_off_tokens");
  const uint64_t missed = usage.at("missed_hand_offs");
  if (handed_off + missed > 0)
    std::cout << "Handed off: " << Counted(handed_off, "token") << "; " << Counted(missed, "hand-off") << " missed\n";
}

void PrintCluster(const Json& cluster, uint64_t members) {
  const uint64_t replicas = cluster.at("replicas");
  if (cluster.at("cluster").is_null()) {
    std::cout << "One node, in no cluster";
  } else {
    std::cout << "Cluster " << Printable(cluster.at("cluster").get<std::string>()) << ": " << Counted(members, "member")
              << ", " << Counted(replicas, "replica");
  }
  if (!cluster.at("hit_rate").is_null()) std::cout << "; " << PercentText(cluster.at("hit_rate")) << " of tokens hit";
  std::cout << '\n';
  PrintUsage(cluster.at("usage"));
  std::cout << '\n';

  TextTable nodes = {{"NODE", "STATE", "UP", "SEGMENTS", "STORED", "MEMORY", "DISK", "HITS", "FROM DISK"}};
  std::string notes = replicas > members ? "There are more replicas than members, so blocks have fewer copies.\n" : "";
  for (const Json& node : cluster.at("nodes")) {
    nodes.push_back(NodeRow(node));
    if (!node.contains("trouble")) continue;
    const std::string prefix = node.at("address").get<std::string>() + ": ";
    const std::string error = node.at("trouble");
    notes += Printable(error.starts_with(prefix) ? error : prefix + error) + '\n';
  }
  PrintTable(nodes, std::cout);
  std::cout << (notes.empty() ? "" : "\n") << notes << '\n';

  TextTable models = {{"MODEL", "NAME", "TENANT", "DTYPE", "QUALITY", "SEGMENTS", "TOKENS", "SIZE"}};
  for (const Json& model : cluster.at("models")) models.push_back(ModelRow(model));
  if (models.size() > 1) PrintTable(models, std::cout);
  if (models.size() == 1) std::cout << "No model is stored.\n";
}

}  // namespace

Status ShowStatus(const StatusOptions& options) {
  const Result<Inspection> inspection = Inspector(options.contact).AskAll();
  KVTRIE_RETURN_IF_ERROR(inspection.status());
  const Json cluster = ClusterJson(*inspection);
  if (options.json) {
    std::cout << cluster.dump(2, ' ', true, Json::error_handler_t::replace) << '\n';
  } else {
    PrintCluster(cluster, static_cast<uint64_t>(inspection->first.view().members_size()));
  }
  return {};
}

}  // namespace kvtrie
