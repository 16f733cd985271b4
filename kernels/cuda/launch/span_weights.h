// One rank's share of a profile on the GPU, for one quality and one direction.
#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/device/predictive_encode.h"
#include "kernels/cuda/launch/queue.h"
#include "kernels/format/profile.h"
#include "kernels/parallel/accelerator.h"

namespace kvtrie::cuda {

// Products take whole multiples of this, in each direction.
inline constexpr uint32_t kProductUnit = 32;

struct GroupWeights {
  GroupTables tables;
  DeviceMatrix chain;
  DeviceMatrix synthesis;  // Only for a decoder.
  DeviceMatrix predictor;  // These two only for an encoder.
  DeviceMatrix analysis;   // The survey comes first.

  [[nodiscard]] uint32_t survey_columns() const { return analysis.outputs - tables.widest; }
};

struct SpanWeights {
  const Profile* profile = nullptr;
  std::vector<Part> own;
  SpanTables tables;
  std::vector<GroupWeights> groups;  // None for a span of another pipeline stage.

  uint32_t lead = 0;  // As in DecodeArgs.

  EncoderTables encoder;
  DeviceMatrix token_importance;
  DeviceMatrix signature;

  [[nodiscard]] uint32_t Most(uint32_t GroupTables::* field) const {
    uint32_t most = 0;
    for (const GroupWeights& group : groups) most = std::max(most, group.tables.*field);
    return most;
  }
};

// Gives one for each span, in the arena. It is no launcher: it waits for the queue after each piece, and rewinds it.
// With a rehearsal and an empty arena, it only counts.
std::vector<SpanWeights> LoadSpanWeights(const CodecSpec& codec, Direction direction, const AcceleratorOptions& rank,
                                         Arena& arena, Queue& queue);

}  // namespace kvtrie::cuda
