#pragma once

#include <future>
#include <memory>
#include <vector>

#include "client/types/requests.h"

namespace kvtrie {

class LayerProgress;

// A get that runs beside the forward pass that uses it. Any thread may call.
//
// A later layer may hold fewer tokens than an earlier one did. So what the model computes on top of a prefix must be
// neither used nor stored until Wait has given that many tokens.
class LayerwiseGet {
 public:
  LayerwiseGet(std::shared_ptr<LayerProgress> progress, std::vector<uint32_t> layers,
               std::future<std::vector<Result<Outcome>>> call)
      : progress_(std::move(progress)), layers_(std::move(layers)), call_(call.share()) {}
  LayerwiseGet(const LayerwiseGet&) = delete;
  LayerwiseGet& operator=(const LayerwiseGet&) = delete;

  // Waits until the destination is no longer written.
  ~LayerwiseGet();

  // Waits, until the get's deadline at most, and returns how many tokens this layer of the view holds. The layer is
  // then written no more, and any stream may use it. Those without full attention come with the get's end.
  [[nodiscard]] Result<uint32_t> AwaitLayer(uint32_t layer) const;

  // Whether Wait would return at once.
  [[nodiscard]] bool done() const { return call_.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }

  // As for a get.
  [[nodiscard]] Result<Outcome> Wait() const { return call_.get().front(); }

 private:
  std::shared_ptr<LayerProgress> progress_;
  std::vector<uint32_t> layers_;  // The model's number for each.
  std::shared_future<std::vector<Result<Outcome>>> call_;
};

}  // namespace kvtrie
