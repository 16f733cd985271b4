#include "client/api/layerwise_get.h"

#include "client/read/layer_progress.h"
#include "common/base/fork.h"

namespace kvtrie {

LayerwiseGet::~LayerwiseGet() {
  if (!ForkedAfterFirstCall()) call_.wait();
}

Result<uint32_t> LayerwiseGet::AwaitLayer(uint32_t layer) const {
  if (layer >= layers_.size()) return Invalid("there is no layer ", layer, " among ", layers_.size());
  return ForkedAfterFirstCall() ? 0 : progress_->Await(layers_[layer]);
}

}  // namespace kvtrie
