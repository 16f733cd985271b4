#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "client/api/options.h"
#include "client/core/counters.h"
#include "client/lookup/router.h"
#include "client/types/requests.h"
#include "common/base/deadline.h"
#include "common/base/mutex.h"

namespace kvtrie {

// Counts what a client's calls came to, and logs their trouble. Any thread may call.
class Reporter {
 public:
  enum class Operation : uint8_t { kLookup, kGet, kPut, kPin, kUnpin, kGetObject, kPutObject };

  static std::shared_ptr<const LogSink> SinkOrDefault(const LogSink& log);

  // `loaded` is what a get fills.
  Reporter(std::shared_ptr<const LogSink> log, Geometry loaded);

  void Report(Operation operation, size_t prompt_tokens, const Outcome& outcome);
  void ReportUsage(const PromptUsage& usage, Router& router);
  void Log(LogLevel level, const std::string& message) const { (*log_)(level, message); }

  [[nodiscard]] const prometheus::Registry& registry() const { return registry_; }
  [[nodiscard]] const PipelineCounters& counters() const { return counters_; }

 private:
  struct Series {
    const char* name;
    prometheus::Counter* asked_tokens;
    prometheus::Counter* served_tokens;
    prometheus::Counter* bytes;
    prometheus::Counter* requests;
    prometheus::Counter* seconds;
  };

  struct Cause {
    prometheus::Counter* failures;
    Deadline quiet_until;
  };

  std::shared_ptr<const LogSink> log_;
  const Geometry loaded_;
  prometheus::Registry registry_;
  const PipelineCounters counters_;
  prometheus::Counter* loaded_bytes_;
  prometheus::Counter* reused_tokens_;
  prometheus::Counter* hand_off_tokens_;
  std::atomic<size_t> next_node_;
  std::map<Operation, Series> series_;
  Mutex mutex_;  // Guards each cause's quiet_until.
  std::map<Code, Cause> causes_;
};

}  // namespace kvtrie
