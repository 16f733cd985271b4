#include "client/api/hand_off.h"

#include "client/write/readiness.h"
#include "common/base/fork.h"

namespace kvtrie {

HandOff::~HandOff() {
  if (ForkedAfterFirstCall()) return;
  Cancel();
  call_.wait();
}

Status HandOff::LayerReady(uint32_t layer) {
  if (layer >= layers_.size()) return Invalid("there is no layer ", layer, " among ", layers_.size());
  readiness_->Mark(Readiness::Layers().set(layers_[layer]));
  return {};
}

void HandOff::AllReady() { readiness_->Mark(~Readiness::Layers()); }

void HandOff::Cancel() { readiness_->Cancel(); }

Result<bool> HandOff::AwaitAnnouncement() { return readiness_->AwaitAnnouncement(); }

}  // namespace kvtrie
