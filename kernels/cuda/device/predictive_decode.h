// The kernels that decode the codec predictive, in the order in which they run. Each launch serves all spans of a
// batch.
//
// One product gives a group's values. A row of its left matrix is, in half precision: the token's features, two
// constants that bring in the mean, the refinements, and the coefficients in steps. Rows are sorted by level, so that
// each run of them takes only the columns that it sends. Symbols are decoded into their coefficients' places.
#pragma once

#include "kernels/cuda/device/predictive.h"

namespace kvtrie::cuda {

inline constexpr uint32_t kMeanRows = 2;
inline constexpr float kMeanFactor = 1 << 14;

// Where one frame's rows of one level go in one group.
struct LevelPlace {
  uint32_t rows = 0;
  uint32_t first_position = 0;  // In the sorted order.
  uint32_t first_factor = 0;
  uint32_t padded_columns = 0;
};

struct OpenedFrame {
  uint32_t streams = 0;  // None if it is not to be decoded.
  std::array<uint32_t, predictive::kMaxStreams> stream_at{};

  // The first stream, after the headers.
  std::array<uint32_t, rans::kLanes> states{};
  uint32_t words_taken = 0;
  uint32_t escapes_taken = 0;
};

struct DecodeArgs : SpanBatch {
  OpenedFrame* opened = nullptr;       // They start as zeros, as does exact_at.
  const LevelPlace* levels = nullptr;  // [frame][group][level]
  uint32_t* positions = nullptr;       // [frame][group][row]. A row that is stored as it is has none.
  uint32_t frames = 0;
  uint32_t lead = 0;              // The factors before a row's coefficients.
  const float* values = nullptr;  // [position][own_stride]
};

// In a grid, z counts the spans, and y the frames of the one that has most.
struct DecodePass {
  const DecodeArgs* spans = nullptr;
  uint32_t group = 0;
};

inline constexpr uint32_t kScatterRows = 16;

__global__ void OpenFrames(DecodePass pass);     // One warp.
__global__ void PlaceRows(DecodePass pass);      // One block, with a thread for each row.
__global__ void DecodeStreams(DecodePass pass);  // A warp for each stream.
__global__ void FillLeads(DecodePass pass);      // A warp for each row. It fills the turns too.

// For `group`.
__global__ void Dequantise(DecodePass pass);     // A thread for each column.
__global__ void ScatterValues(DecodePass pass);  // A thread for each pair of octets and kScatterRows rows.

}  // namespace kvtrie::cuda
