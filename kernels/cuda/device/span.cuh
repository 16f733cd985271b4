// The steps that encoding and decoding a span have in common.
#pragma once

#include <numbers>

#include "kernels/cuda/device/bytes.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/cuda/device/predictive.h"

namespace kvtrie::cuda {

// A sequence's first token is not coded.
__device__ inline uint32_t SkippedRows(const Frame& frame) { return frame.first_token == 0 && frame.rows > 0 ? 1 : 0; }
__device__ inline uint32_t CodedRows(const Frame& frame) { return frame.rows - SkippedRows(frame); }
__device__ inline uint32_t WantedRows(const Frame& frame) {
  return frame.wanted_rows - Min(SkippedRows(frame), frame.wanted_rows);
}

// Indices for the block's frame, into what is laid out as [frame][row] and as [frame][group][row].
__device__ inline size_t RowIndex(uint32_t row) { return size_t{blockIdx.y} * kBlockTokens + row; }
__device__ inline size_t PlanIndex(const SpanTables& span, uint32_t group, uint32_t row) {
  return (size_t{blockIdx.y} * span.group_count + group) * kBlockTokens + row;
}

__device__ inline uint32_t StreamInGrid() { return blockIdx.x * kBlockStreams + WarpInBlock(); }

__device__ inline bool FrameIsSound(const Batch& batch) { return batch.reports[blockIdx.y].status == FrameStatus::kOk; }

// An id is out of range only if it was to come from a rank that has failed.
__device__ inline const int8_t* FeaturesOf(const SpanTables& span, uint32_t id) {
  return span.features + size_t{Min(id & ~kStandInBit, span.vocabulary - 1)} * span.feature_count;
}

constexpr uint64_t PackQuarters(size_t first) {
  uint64_t packed = 0;
  for (size_t index = 0; index < predictive::kLevels / 2; ++index)
    packed |= static_cast<uint64_t>(predictive::kQuarterTicks[first + index]) << 10 * index;
  return packed;
}

inline constexpr uint64_t kCoarseQuarters = PackQuarters(0);
inline constexpr uint64_t kFineQuarters = PackQuarters(predictive::kLevels / 2);

__device__ inline void SetLevel(const GroupTables& group, uint8_t level, RowPlan& plan) {
  constexpr int kHalf = predictive::kLevels / 2;
  plan.header.level = level;
  plan.columns = group.columns[level];
  plan.quarter =
      static_cast<int16_t>((level < kHalf ? +kCoarseQuarters : +kFineQuarters) >> 10 * (level % kHalf) & 1023);
}

// The latest earlier row that ends the longest repeat. Each thread of a block takes one row, and all must call.
__device__ inline RowPlan FindRepeat(uint32_t id, std::array<uint32_t, kBlockTokens>& ids) {
  constexpr uint32_t kLongest = predictive::kMatchLengths - 1;
  const uint32_t row = threadIdx.x;
  ids[row] = id;
  __syncthreads();
  RowPlan plan;
  for (uint32_t first = 0; first <= row; first += kWarpThreads) {
    uint32_t same = 0;
#pragma unroll
    for (uint32_t index = 0; index < kWarpThreads; ++index) same |= ids[first + index] == id ? 1U << index : 0;
    if (row - first < kWarpThreads) same &= (1U << (row - first)) - 1;
    for (; same != 0; same &= same - 1) {
      const uint32_t earlier = first + static_cast<uint32_t>(__ffs(static_cast<int>(same))) - 1;
      uint32_t length = 1;
      while (length < kLongest && length <= earlier && ids[earlier - length] == ids[row - length]) ++length;
      if (length < plan.match_length) continue;
      plan.match = static_cast<uint8_t>(earlier);
      plan.match_length = static_cast<uint8_t>(length);
    }
  }
  return plan;
}

__device__ inline uint32_t SymbolTable(int32_t offset, uint8_t spread) {
  return static_cast<uint32_t>(Clamp(spread + offset, 0, predictive::kLastSymbolTable));
}

// By one warp.
__device__ inline void FillTurnsOfRow(const SpanBatch& args, const Frame& frame, uint32_t row) {
  for (uint32_t pair = Lane(); pair < args.span.pairs && row < WantedRows(frame); pair += kWarpThreads) {
    // In single precision, as models compute it. sincosf would reduce a long angle in local memory.
    const float angle =
        __fmul_rn(static_cast<float>(frame.first_token + SkippedRows(frame) + row), args.span.frequencies[pair]);
    const double halves = angle * std::numbers::inv_pi;
    Turn turn;
    sincospif(static_cast<float>(halves - 2 * rint(halves / 2)), &turn.sine, &turn.cosine);
    args.turns[RowIndex(row) * args.span.pairs + pair] = turn;
  }
}

// What a value becomes under RoPE, given the other of its pair. `direction` is -1 to undo it.
__device__ inline float TurnValue(const Column& column, Turn turn, float direction, float own, float other) {
  return own * turn.cosine + other * turn.sine * (column.apart > 0 ? -direction : direction);
}

}  // namespace kvtrie::cuda
