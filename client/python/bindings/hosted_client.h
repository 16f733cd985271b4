#pragma once

#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include "client/api/checks.h"
#include "client/api/client.h"
#include "client/core/rank_shard.h"
#include "client/python/bindings/bindings.h"
#include "common/base/mutex.h"

namespace kvtrie::python {

using StateBytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// A client inside an interpreter, whose lock it never takes and which may fork.
class HostedClient {
 public:
  // Whether it is a warning, and the text.
  using LogLines = std::vector<std::pair<bool, std::string>>;

  explicit HostedClient(ClientOptions options)
      : geometry_(Checked(RankShard::Make(GeometryOfViews(options), options.rank)).geometry()) {
    options.log = [this](LogLevel level, const std::string& line) {
      const MutexLock lock(mutex_);
      log_.emplace_back(level == LogLevel::kWarning, line);
    };
    if (!options.published_checkpoint.empty()) {
      options.on_published = [this](std::optional<ProfileFile> file) {
        const MutexLock lock(mutex_);
        published_ = std::move(file).value_or(ProfileFile());
      };
    }
    options.leave_last_tokens = false;  // Each adapter must know before it loads.
    options.greeting_timeout = {};      // Engines fork after they have loaded a model.
    const nb::gil_scoped_release release;
    client_ = Checked(Client::Connect(std::move(options)));
  }

  HostedClient(const HostedClient&) = delete;
  HostedClient& operator=(const HostedClient&) = delete;
  ~HostedClient() = default;

  [[nodiscard]] Client& client() const { return *client_; }

  // Of the rank's own layers and heads.
  [[nodiscard]] const Geometry& geometry() const { return geometry_; }

  [[nodiscard]] std::string Metrics() const {
    return prometheus::TextSerializer().Serialize(client_->metrics().Collect());
  }

  LogLines TakeLog() {
    const MutexLock lock(mutex_);
    return std::exchange(log_, {});
  }

  // What has been published since the last call, if anything. It is empty if the last profile was rolled back.
  std::optional<ProfileFile> TakePublished() {
    const MutexLock lock(mutex_);
    return std::exchange(published_, {});
  }

 private:
  Geometry geometry_;
  Mutex mutex_;
  LogLines log_ KVTRIE_GUARDED_BY(mutex_);
  std::optional<ProfileFile> published_ KVTRIE_GUARDED_BY(mutex_);
  std::unique_ptr<Client> client_;
};

inline Deadline In(double seconds) {
  constexpr double kDay = 24 * 60 * 60;
  return After(std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(std::min(seconds, kDay))));
}

inline std::chrono::milliseconds TimeToLive(double seconds) {
  const std::chrono::duration<double> longest = std::chrono::years(100);
  return std::chrono::ceil<std::chrono::milliseconds>(std::min(std::chrono::duration<double>(seconds), longest));
}

}  // namespace kvtrie::python
