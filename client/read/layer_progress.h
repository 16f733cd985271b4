#pragma once

#include <condition_variable>
#include <vector>

#include "common/base/geometry.h"
#include "common/base/mutex.h"

namespace kvtrie {

// How far a get has come through the model's layers. Any thread may call.
class LayerProgress {
 public:
  // The layers before `layer_end` are written no more. Those that were not released before hold `tokens`.
  void Release(uint32_t layer_end, uint32_t tokens) {
    const MutexLock lock(mutex_);
    if (layer_end > tokens_.size()) tokens_.resize(layer_end, tokens);
    released_.notify_all();
  }

  void ReleaseAll(uint32_t tokens) { Release(kMaxLayers, tokens); }

  // Returns the layer's tokens once it is released.
  uint32_t Await(uint32_t layer) {
    const MutexLock lock(mutex_);
    released_.wait(mutex_, [&]() KVTRIE_REQUIRES(mutex_) { return layer < tokens_.size(); });
    return tokens_[layer];
  }

 private:
  Mutex mutex_;
  std::condition_variable_any released_;
  std::vector<uint32_t> tokens_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
