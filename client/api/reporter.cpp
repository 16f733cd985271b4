#include "client/api/reporter.h"

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "common/base/random_id.h"

namespace kvtrie {
namespace {

// A node that is down fails every request of a busy engine.
constexpr auto kQuietAfterWarning = std::chrono::seconds(1);

void LogToStandardError(LogLevel level, const std::string& message) {
  static spdlog::logger logger("kvtrie", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger.log(level == LogLevel::kInfo ? spdlog::level::info : spdlog::level::warn, "{}", message);
}

uint64_t BytesOfKv(const Geometry& geometry, uint32_t tokens) {
  uint64_t values = 0;
  for (const LayerGeometry& layer : geometry.layers) {
    values += uint64_t{layer.width()} * (layer.window == 0 ? tokens : std::min(tokens, layer.window));
  }
  return values * ElementBytes(geometry.dtype);
}

}  // namespace

std::shared_ptr<const LogSink> Reporter::SinkOrDefault(const LogSink& log) {
  return std::make_shared<const LogSink>(log ? log : LogToStandardError);
}

Reporter::Reporter(std::shared_ptr<const LogSink> log, Geometry loaded)
    : log_(std::move(log)),
      loaded_(std::move(loaded)),
      counters_(registry_),
      loaded_bytes_(
          &AddCounter(registry_, "kvtrie_client_loaded_kv_bytes_total", "The KV that gets gave, uncompressed.")),
      reused_tokens_(&AddCounter(registry_, "kvtrie_client_reused_tokens_total",
                                 "Tokens that the engine loaded in place of prefilling them.")),
      hand_off_tokens_(&AddCounter(registry_, "kvtrie_client_hand_off_tokens_total",
                                   "Tokens that it loaded after a prefill elsewhere.")),
      next_node_(RandomId()) {
  AddBuildInfo(registry_, "kvtrie_client_build_info");
  const auto family = [this](const char* name, const char* help) -> auto& {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry_);
  };
  auto& asked = family("kvtrie_client_asked_tokens_total", "Tokens of the prompts that were passed.");
  auto& served = family("kvtrie_client_served_tokens_total", "Tokens that were found, loaded or left stored.");
  auto& bytes = family("kvtrie_client_frame_bytes_total", "Bytes of frames that moved.");
  auto& requests = family("kvtrie_client_requests_total", "Requests that have ended.");
  auto& seconds = family("kvtrie_client_request_seconds_total", "The time that their calls took.");
  for (const auto& [operation, name] : {std::pair{Operation::kLookup, "lookup"},
                                        {Operation::kGet, "get"},
                                        {Operation::kPut, "put"},
                                        {Operation::kPin, "pin"},
                                        {Operation::kUnpin, "unpin"},
                                        {Operation::kGetObject, "get_object"},
                                        {Operation::kPutObject, "put_object"}}) {
    const prometheus::Labels labels = {{"operation", name}};
    series_[operation] = {
        name, &asked.Add(labels), &served.Add(labels), &bytes.Add(labels), &requests.Add(labels), &seconds.Add(labels)};
  }
  auto& failures = family("kvtrie_client_failures_total", "Requests that trouble in the cache cut short.");
  for (const Code code : {Code::kInvalidArgument, Code::kDamaged, Code::kUnavailable, Code::kDeadlineExceeded,
                          Code::kExhausted, Code::kIncompatible, Code::kUnauthenticated, Code::kDenied}) {
    causes_[code] = {&failures.Add({{"cause", CodeName(code)}}), {}};
  }
}

void Reporter::Report(Operation operation, size_t prompt_tokens, const Outcome& outcome) {
  const Series& series = series_.at(operation);
  Count(*series.asked_tokens, prompt_tokens);
  const bool of_object = operation == Operation::kGetObject || operation == Operation::kPutObject;
  if (!of_object) Count(*series.served_tokens, outcome.tokens);
  Count(*series.bytes, outcome.bytes);
  series.requests->Increment();
  series.seconds->Increment(outcome.seconds);
  if (operation == Operation::kGet) Count(*loaded_bytes_, BytesOfKv(loaded_, outcome.tokens));

  const auto cause = causes_.find(outcome.reason.code());
  if (cause == causes_.end()) return;
  cause->second.failures->Increment();
  {
    const MutexLock lock(mutex_);
    if (!Passed(cause->second.quiet_until)) return;
    cause->second.quiet_until = After(kQuietAfterWarning);
  }
  const std::string ending =
      of_object ? " failed" : Concat(" stopped at token ", outcome.tokens, " of ", prompt_tokens);
  Log(LogLevel::kWarning, Concat(series.name, ending, " (", CodeName(cause->first), "): ", outcome.reason.message()));
}

void Reporter::ReportUsage(const PromptUsage& usage, Router& router) {
  Count(*reused_tokens_, usage.reused_tokens);
  Count(*hand_off_tokens_, usage.hand_off_tokens);
  v1::ReportUsageRequest request;
  request.set_prompt_tokens(usage.prompt_tokens);
  request.set_local_tokens(usage.local_tokens);
  request.set_reused_tokens(usage.reused_tokens);
  request.set_hand_off_tokens(usage.hand_off_tokens);
  request.set_missed_hand_off(usage.missed_hand_off);
  if (usage.saved_seconds > 0)
    request.set_saved_microseconds(static_cast<uint32_t>(std::min<double>(usage.saved_seconds * 1e6, UINT32_MAX)));
  const std::shared_ptr<const Topology> topology = router.topology();
  for (size_t left = topology->links.size(); left > 0; --left) {
    NodeClient& node = *topology->links[next_node_++ % topology->links.size()];
    if (node.health() != NodeClient::Health::kSound) continue;
    node.Tell<v1::ReportUsageResponse>(request);
    return;
  }
}

}  // namespace kvtrie
