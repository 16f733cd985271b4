// From a frame's summed transforms to its symbols, and to what the guard judges them by. It is the twin of
// codecs/predictive/encoder.cpp and importance.cpp.
#include "kernels/backends/backend.h"
#include "kernels/codecs/predictive/costs.h"
#include "kernels/cuda/device/column_walk.cuh"
#include "kernels/cuda/device/predictive_encode.h"

namespace kvtrie::cuda {
namespace {

__device__ const float* TransformedRow(const EncodeArgs& args, uint32_t group, uint32_t row) {
  return args.transformed + (size_t{group} * gridDim.y * kBlockTokens + RowIndex(row)) * args.encoder.stride;
}

__device__ bool IsAttempted(const EncodeArgs& args) { return args.boosts[blockIdx.y].factor != 0; }

__device__ float RaisedCost(const EncodeArgs& args, size_t index) {
  return args.costs[index] * args.boosts[blockIdx.y].factor + args.boosts[blockIdx.y].lift;
}

__device__ uint8_t LevelOfCost(float cost) {
  using predictive::kLevels;
  const int octaves = __float2int_rn(Clamp<float>(log2f(cost), -kLevels, kLevels));
  return static_cast<uint8_t>(Clamp(octaves + predictive::kUnitLevel, 0, kLevels - 1));
}

// In the units of the coefficients.
__device__ float QuarterSize(const SpanTables& span, const RowPlan& plan) {
  return span.step * static_cast<float>(plan.quarter) / predictive::kTicksPerStep;
}

__device__ float ProbeOf(const EncodeArgs& args, uint32_t group, uint32_t row, uint32_t probe) {
  const uint32_t column = predictive::kHiddenUnits + probe;
  return TransformedRow(args, group, row)[column] * args.encoder.groups[group].survey_scale[column];
}

__device__ uint8_t ClassifyEnergy(const EncodeArgs& args, const RowPlan& plan, const uint8_t* spread) {
  using predictive::kVarianceFloor;
  const int shift = 2 * (plan.header.level - predictive::kUnitLevel) - predictive::kUnitSpread;
  float usual = 0;
  const auto energy = SumOver<float>(plan.columns, [&](uint32_t column) {
    const float weight = 1 / (exp2f(static_cast<float>(spread[column] + shift) / 2) + kVarianceFloor);
    const float symbol = args.symbols[plan.symbols + column];
    usual += 1 - kVarianceFloor * weight;
    return weight * symbol * symbol;
  });
  const float halves = roundf(2 * log2f(energy / WarpSum(usual)));
  return static_cast<uint8_t>(Clamp<float>(halves + predictive::kUsualEnergy, 0, predictive::kEnergies - 1));
}

// Rounding leaves at most two quarters, and such errors are summed in fixed point, which is one instruction.
__device__ float WarpSumOfSquares(float error) {
  constexpr float kUnit = 1 << 20;
  const float square = error * error;
  if (Vote(!(square < 32)) != 0) return WarpSum(square);
  return static_cast<float>(__reduce_add_sync(kAllLanes, __float2int_rn(square * kUnit))) / kUnit;
}

}  // namespace

__global__ void WeighTokens(EncodeArgs args) {
  constexpr uint32_t kUnitsPerLane = predictive::kHiddenUnits / kWarpThreads;
  const Frame& frame = args.batch.frames[blockIdx.y];
  const uint32_t row = WarpInGrid();
  if (row >= CodedRows(frame)) return;
  const uint32_t token = frame.first_token + SkippedRows(frame) + row;
  const float position = log2f(static_cast<float>(Min(token, predictive::kLastWeighedPosition)));
  const float factor = predictive::CostFactor(static_cast<Quality>(args.span.quality), args.batch.dtype);
  std::array<float, kUnitsPerLane> hidden{};
#pragma unroll
  for (uint32_t index = 0; index < kUnitsPerLane; ++index) {
    const uint32_t unit = index * kWarpThreads + Lane();
    hidden[index] = static_cast<float>(args.token_hidden[RowIndex(row) * predictive::kHiddenUnits + unit]) *
                        args.encoder.token_importance_scale[unit] +
                    position * args.encoder.position_importance[unit];
  }
  for (uint32_t group = 0; group < args.span.group_count; ++group) {
    const AnalysisTables& model = args.encoder.groups[group];
    const float* const survey = TransformedRow(args, group, row);
    const float squares = survey[args.encoder.energy_column];
    if (!std::isfinite(squares) && Lane() == 0) args.batch.reports[blockIdx.y].status = FrameStatus::kRefused;
    const float energy = log2f(Max(sqrtf(squares / static_cast<float>(args.span.groups[group].width)), kFaintestRms));
    float octaves = 0;
#pragma unroll
    for (uint32_t index = 0; index < kUnitsPerLane; ++index) {
      const uint32_t unit = index * kWarpThreads + Lane();
      hidden[index] += survey[unit] * model.survey_scale[unit] + energy * model.energy[unit] + model.bias[unit];
      octaves += Max(hidden[index], 0.0F) * model.output[unit];
    }
    octaves = Clamp<float>(WarpSum(octaves) + model.offset, -predictive::kMostOctaves, predictive::kMostOctaves);
    const uint32_t distance = Min(args.terms[blockIdx.y].first_distance - row, model.distances - 1);
    const float cost = factor * (exp2f(octaves) + model.floor) * model.by_distance[distance];
    if (Lane() == 0) args.costs[PlanIndex(args.span, group, row)] = cost;
  }
}

__global__ void ChooseLevels(EncodeArgs args) {
  __shared__ std::array<uint32_t, kBlockTokens> ids;
  if (!IsAttempted(args)) return;
  const uint32_t row = threadIdx.x;
  RowPlan plan = FindRepeat(args.ids[RowIndex(row)] & ~kStandInBit, ids);
  if (row >= CodedRows(args.batch.frames[blockIdx.y])) return;
  for (uint32_t group = 0; group < args.span.group_count; ++group) {
    const size_t index = PlanIndex(args.span, group, row);
    SetLevel(args.span.groups[group], LevelOfCost(RaisedCost(args, index)), plan);
    plan.symbols = static_cast<uint32_t>(index * args.sum_stride);
    args.plans[index] = plan;
    args.levels[index] = plan.header.level;
  }
}

__global__ void Quantise(EncodeArgs args) {
  using predictive::kMaxQuarters;
  __shared__ ColumnWalk::Shared shared;
  if (!IsAttempted(args)) return;
  const uint32_t column = ThreadInGrid();
  const AnalysisTables& analysis = args.encoder.groups[args.group];
  const float scale = column < args.span.groups[args.group].widest ? analysis.analysis_scale[column] : 0;
  const float to_ticks = scale * predictive::kTicksPerStep / args.span.step;
  const float* const coefficients = args.coefficients + column;
  int16_t* const symbols = args.symbols + column;
  float* const errors = args.warp_errors + column / kWarpThreads;
  ColumnWalk walk(args, args.group, CodedRows(args.batch.frames[blockIdx.y]), shared, [&](uint32_t row) {
    const size_t position =
        args.positions == nullptr ? RowIndex(row) : args.positions[PlanIndex(args.span, args.group, row)];
    return static_cast<uint32_t>(position * args.coefficient_stride);
  });
  walk.Run([&](const RowTerms& row) { return coefficients[row.input] * (to_ticks * row.per_quarter); },
           [&](const RowTerms& row, float coefficient, int32_t guess) {
             const float steps = (Clamp<float>(coefficient, -kMaxQuarters, kMaxQuarters) - static_cast<float>(guess)) /
                                 predictive::kQuartersPerStep;
             const int32_t symbol = __float2int_rn(steps);
             symbols[row.symbols] = static_cast<int16_t>(symbol);
             return symbol;
           },
           [&](const RowTerms& row, float coefficient, int32_t quarters) {
             const float squares = WarpSumOfSquares(coefficient - static_cast<float>(quarters));
             if (Lane() == 0) errors[row.symbols / kWarpThreads] = squares;
           });
}

__global__ void AssessRows(EncodeArgs args) {
  const uint32_t row = WarpInGrid();
  const uint32_t group = blockIdx.z;
  if (!IsAttempted(args) || row >= CodedRows(args.batch.frames[blockIdx.y])) return;
  const size_t index = PlanIndex(args.span, group, row);
  const AnalysisTables& analysis = args.encoder.groups[group];
  const RowPlan plan = args.plans[index];
  const uint8_t energy = ClassifyEnergy(args, plan, args.span.groups[group].spread);

  const uint32_t sent_probes = plan.columns / kWarpThreads;
  const auto rounding =
      SumOver<float>(sent_probes, [&](uint32_t warp) { return args.warp_errors[plan.symbols / kWarpThreads + warp]; });
  const auto others = SumOver<float>(analysis.probes, [&](uint32_t probe) {
    const float sample = ProbeOf(args, group, row, probe);
    return sample * sample * (probe < sent_probes ? analysis.rounding_noise[probe] : +predictive::kDroppedWeight);
  });
  const float quarter = QuarterSize(args.span, plan);
  const float error = (rounding * quarter * quarter + others) / (args.span.step * args.span.step);
  const auto bits = static_cast<float>(8 * args.span.groups[group].width * args.batch.element_bytes);
  if (Lane() > 0) return;
  args.plans[index].header.energy = energy;
  args.errors[index] = RaisedCost(args, index) * error <= predictive::kErrorPerBit * bits ? Max(error, 0.0F) : -1;
}

__global__ void FindSharedError(EncodeArgs args) {
  __shared__ std::array<uint32_t, kBlockTokens> first_dropped;  // Of the probes.
  __shared__ std::array<float, kBlockWarps> by_warp;
  if (!IsAttempted(args)) return;
  const uint32_t group = blockIdx.x;
  const uint32_t rows = CodedRows(args.batch.frames[blockIdx.y]);
  const uint32_t probes = args.encoder.groups[group].probes;
  for (uint32_t row = threadIdx.x; row < rows; row += kBlockThreads) {
    const size_t index = PlanIndex(args.span, group, row);
    first_dropped[row] = args.errors[index] < 0 ? probes : args.plans[index].columns / kWarpThreads;
  }
  __syncthreads();
  const float per_step = 1 / args.span.step;
  float between_tokens = 0;
  for (uint32_t probe = threadIdx.x; probe < probes; probe += kBlockThreads) {
    const uint32_t column = predictive::kHiddenUnits + probe;
    const float* const samples = TransformedRow(args, group, 0) + column;
    const float scale = args.encoder.groups[group].survey_scale[column] * per_step;
    float sum = 0;
#pragma unroll 16
    for (uint32_t row = 0; row < rows; ++row) {
      const float loaded = samples[size_t{row} * args.encoder.stride];  // With no branch, so that the loads overlap.
      const float sample = probe < first_dropped[row] ? 0 : loaded * scale;
      between_tokens += 2 * sum * sample;
      sum += sample;
    }
  }
  between_tokens = WarpSum(between_tokens);
  if (Lane() == 0) by_warp[WarpInBlock()] = between_tokens;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (uint32_t warp = 1; warp < kBlockWarps; ++warp) between_tokens += by_warp[warp];
  args.shared_errors[blockIdx.y * args.span.group_count + group] =
      Max(between_tokens, 0.0F) / static_cast<float>(rows + predictive::kDoubtTokens);
}

// It also lays out the exact rows. Those past the guard's limit get no place, since their frame will be refused.
__global__ void SumFindings(EncodeArgs args) {
  if (!IsAttempted(args)) return;
  const Frame& frame = args.batch.frames[blockIdx.y];
  const uint32_t rows = CodedRows(frame);
  const uint32_t most_exact = predictive::MostExactRows(args.span.group_count, frame.rows);
  Findings found = {.streams_at = args.terms[blockIdx.y].exact_rows_at + 2,
                    .refined = args.boosts[blockIdx.y].factor != 1};
  uint32_t symbols = 0;
  for (uint32_t group = 0; group < args.span.group_count; ++group) {
    const uint32_t row_bytes = kExactRowHeadBytes + args.span.groups[group].width * args.batch.element_bytes;
    for (uint32_t row = Lane(); row - Lane() < rows; row += kWarpThreads) {
      const size_t index = PlanIndex(args.span, group, row);
      const float error = row < rows ? args.errors[index] : 0;
      const uint32_t votes = Vote(error < 0);
      const bool placed = error < 0 && found.exact_rows + VotesBefore(votes) < most_exact;
      args.exact_at[index] = placed ? found.streams_at + VotesBefore(votes) * row_bytes + kExactRowHeadBytes : 0;
      found.exact_rows += CountBits(votes);
      found.streams_at += CountBits(votes) * row_bytes;
      if (row >= rows) continue;
      symbols += args.plans[index].columns;
      if (error < 0) continue;
      found.error += args.costs[index] * error;
      found.allowed += args.costs[index] * args.encoder.groups[group].allowed_error[LevelOfCost(args.costs[index])];
    }
    found.shared_error += args.shared_errors[blockIdx.y * args.span.group_count + group];
  }
  found.error = WarpSum(found.error);
  found.allowed = WarpSum(found.allowed);
  found.streams = predictive::StreamsFor(WarpSum(symbols));
  if (Lane() == 0) args.findings[blockIdx.y] = found;
}

}  // namespace kvtrie::cuda
