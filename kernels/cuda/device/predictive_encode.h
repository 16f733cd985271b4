// The kernels that encode the codec predictive, in the order in which they run.
//
// Some run on all frames and the rank's own heads, and leave sums that ranks add up. The others run on the frames that
// the rank finishes, and need no KV.
#pragma once

#include "kernels/cuda/device/predictive.h"

namespace kvtrie::cuda {

// What only an encoder needs of a group. A row of its sums is the survey, padded, then in a team the coefficients, and
// at `energy_column` the residual's sum of squares.
struct AnalysisTables {
  // A residual is a sum of these three terms. They are for the rank's own columns.
  const float* by_value = nullptr;
  const float* by_prediction = nullptr;
  const float* offset_of_residual = nullptr;

  const float* survey_scale = nullptr;
  const float* analysis_scale = nullptr;
  const float* rounding_noise = nullptr;
  const float* allowed_error = nullptr;
  uint32_t probes = 0;

  const float* bias = nullptr;  // The rest is as in GroupImportance.
  const float* energy = nullptr;
  const float* output = nullptr;
  const float* by_distance = nullptr;
  uint32_t distances = 0;
  float offset = 0;
  float floor = 0;
};

struct EncoderTables {
  const AnalysisTables* groups = nullptr;
  uint32_t energy_column = 0;
  uint32_t stride = 0;  // Of a row of sums.

  const float* token_importance_scale = nullptr;
  const float* position_importance = nullptr;
  const float* signature_scale = nullptr;
  const uint8_t* token_signatures = nullptr;  // As Weights.
  const int32_t* token_penalty = nullptr;
};

// What the host knows of a frame beforehand.
struct FrameTerms {
  uint32_t first_distance = 0;  // From its first coded token to the prompt's last.
  uint32_t stand_ins = 0;
  uint32_t exact_rows_at = 0;  // Where their count lies in the payload.
};

// The guard's word for the next attempt at a frame: a token's cost counts as cost * factor + lift.
struct Boost {
  float factor = 0;  // Zero if the frame is settled.
  float lift = 0;
};

// What the guard judges an attempt by.
struct Findings {
  float error = 0;
  float shared_error = 0;
  float allowed = 0;
  uint32_t exact_rows = 0;

  uint32_t streams = 0;
  uint32_t streams_at = 0;  // In the payload.
  bool refined = false;
};

// A stream is written from its end, in a stretch of its own.
struct WrittenStream {
  std::array<uint32_t, rans::kLanes> states{};
  const uint16_t* words = nullptr;
  const uint16_t* escapes = nullptr;
  uint32_t word_count = 0;
  uint32_t escape_count = 0;
};

struct EncodeArgs : SpanBatch {
  EncoderTables encoder;
  uint32_t group = 0;

  int8_t* features = nullptr;  // [frame][row][feature_stride]
  uint32_t feature_stride = 0;
  const int32_t* predicted = nullptr;  // [frame][row][own_stride]
  uint16_t* residuals = nullptr;       // Likewise, as bfloat16.
  float* partial = nullptr;            // [frame][row][stride]
  uint8_t* verbatim = nullptr;         // [frame][verbatim_stride]: zeros, but for the KV that payloads hold as it is.
  uint32_t verbatim_stride = 0;

  const FrameTerms* terms = nullptr;
  const float* signatures = nullptr;      // [frame][row][kSignatureUnits]
  const int32_t* token_hidden = nullptr;  // [frame][row][kHiddenUnits]
  const float* transformed = nullptr;     // [group][frame][row][stride]
  const Boost* boosts = nullptr;
  uint8_t* levels = nullptr;            // [frame][group][row]
  const uint32_t* positions = nullptr;  // Likewise, in the next two. Null if rows keep their order.
  uint16_t* sorted = nullptr;           // The residuals of `group`.
  const float* coefficients = nullptr;  // Of `group`.
  uint32_t coefficient_stride = 0;
  float* costs = nullptr;          // [frame][group][row]
  float* errors = nullptr;         // Likewise. Negative for a row that is stored as it is.
  float* warp_errors = nullptr;    // [frame][group][row][sum_stride / 32]
  float* shared_errors = nullptr;  // [frame][group]
  Findings* findings = nullptr;

  uint16_t* words = nullptr;  // [frame][word_stride]
  size_t word_stride = 0;
  WrittenStream* streams = nullptr;  // [frame][kMaxStreams]
};

// The room of one of a frame's streams, for its words or for its escapes. One place at least is spare.
constexpr size_t StreamRoom(size_t rows, size_t streams, size_t widest) {
  return (rows + streams - 1) / streams * widest + rows + rans::kLanes;
}

inline constexpr uint32_t kStandInsAtOnce = 8;
inline constexpr uint32_t kGatherRows = 32;

// On all frames.
__global__ void FillTurns(EncodeArgs args);     // A warp for each row.
__global__ void FillFeatures(EncodeArgs args);  // Likewise.
__global__ void GatherResiduals(
    EncodeArgs args);                             // For `group`, a thread for each pair of octets and kGatherRows rows.
__global__ void SumResiduals(EncodeArgs args);    // For `group`, a warp for each row.
__global__ void GatherVerbatim(EncodeArgs args);  // A thread for each column; z counts the groups.

// On the rank's own frames.
__global__ void ChooseStandIns(EncodeArgs args);  // A block for each kStandInsAtOnce rows.
__global__ void WeighTokens(EncodeArgs args);     // A warp for each row.

// An attempt.
__global__ void ChooseLevels(EncodeArgs args);     // One block, with a thread for each row.
__global__ void SortResiduals(EncodeArgs args);    // For `group`, a warp for each row.
__global__ void Quantise(EncodeArgs args);         // For `group`, a thread for each column.
__global__ void AssessRows(EncodeArgs args);       // A warp for each row; z counts the groups.
__global__ void FindSharedError(EncodeArgs args);  // A block for each group.
__global__ void SumFindings(EncodeArgs args);      // One warp.

__global__ void EncodeStreams(EncodeArgs args);  // A warp for each stream.
__global__ void WritePayloads(EncodeArgs args);  // A block for each stream, and one more.

}  // namespace kvtrie::cuda
