// From symbols to the factors of a group's product, and from that product into the pages.
#include "kernels/cuda/device/column_walk.cuh"
#include "kernels/cuda/device/octets.cuh"
#include "kernels/cuda/device/predictive_decode.h"

namespace kvtrie::cuda {
namespace {

__device__ uint16_t* FactorsOf(const DecodeArgs& args, const RowPlan& plan) {
  return reinterpret_cast<uint16_t*>(args.symbols + plan.symbols);
}

// Returns a bit for each row of the tile that it has left, since the payload holds it as it is.
template <DType Type>
__device__ uint32_t ScatterOctet(const DecodeArgs& args, const Frame& frame, const OctetTile& tile) {
  constexpr uint32_t kRowsAhead = 4;
  const uint32_t stride = args.span.groups[args.group].own_stride;
  const float inverse_scale = 1 / tile.slot.scale;
  uint32_t exact_rows = 0;
  for (uint32_t first = 0; first < tile.rows; first += kRowsAhead) {
    // The compiler may not move a load past a store to the pages, so several rows are loaded first.
    std::array<Eight<float>, kRowsAhead> values;
    std::array<RowPlace, kRowsAhead> places{};
#pragma unroll
    for (uint32_t ahead = 0; ahead < kRowsAhead; ++ahead) {
      const uint32_t in_tile = Min(first + ahead, tile.rows - 1);
      const uint32_t row = tile.first_row + in_tile;
      const size_t index = PlanIndex(args.span, args.group, row);
      const float* const own = args.values + size_t{args.positions[index]} * stride + tile.first;
      values[ahead] = TurnOctet(tile.column, args.turns + RowIndex(row) * args.span.pairs, 1,
                                [own](int32_t apart) { return LoadEight(own + apart); });
      places[ahead] = PlaceOf(frame, tile.slot, SkippedRows(frame) + row);
      exact_rows |= (args.exact_at[index] != 0 ? 1U : 0U) << in_tile;
    }
#pragma unroll
    for (uint32_t ahead = 0; ahead < kRowsAhead; ++ahead) {
      if (first + ahead < tile.rows && places[ahead].page != kNoPage && (exact_rows >> (first + ahead) & 1) == 0) {
        StoreValues<Type>(ScaleOctet<Type>(values[ahead], inverse_scale),
                          ElementAt(tile.slot, places[ahead], tile.column.dim));
      }
    }
  }
  return exact_rows;
}

// `rows` has a bit for each of the tile's.
__device__ void ScatterColumn(const DecodeArgs& args, const Frame& frame, uint32_t own_column, uint32_t rows,
                              bool first_token) {
  const Batch& batch = args.batch;
  const GroupTables& group = args.span.groups[args.group];
  const Column column = group.own[own_column];
  const Slot slot = frame.slots[column.slot];
  const float inverse_scale = 1 / slot.scale;
  const size_t in_span = size_t{slot.column + column.dim} * batch.element_bytes;
  const size_t in_group = in_span - size_t{group.first_column} * batch.element_bytes;
  if (first_token && PlaceOf(frame, slot, 0).page != kNoPage) {
    UnpackElement(frame.payload + kPredictiveOpeningBytes + in_span,
                  ElementAt(slot, PlaceOf(frame, slot, 0), column.dim), batch.element_bytes);
  }
  for (uint32_t row = blockIdx.z * kTileRows; rows != 0; ++row, rows >>= 1) {
    if (rows % 2 == 0) continue;
    const RowPlace place = PlaceOf(frame, slot, SkippedRows(frame) + row);
    if (place.page == kNoPage) continue;
    const size_t index = PlanIndex(args.span, args.group, row);
    uint8_t* const element = ElementAt(slot, place, column.dim);
    if (args.exact_at[index] != 0) {
      UnpackElement(frame.payload + args.exact_at[index] + in_group, element, batch.element_bytes);
      continue;
    }
    const float* const own = args.values + size_t{args.positions[index]} * group.own_stride + own_column;
    const Turn turn = column.apart == 0 ? Turn() : args.turns[RowIndex(row) * args.span.pairs + column.pair];
    StoreValue(batch, element, TurnValue(column, turn, 1, *own, own[column.apart]) * inverse_scale);
  }
}

}  // namespace

__global__ void FillLeads(DecodeArgs args) {
  const uint32_t row = WarpInGrid();
  if (!FrameIsSound(args.batch) || row >= WantedRows(args.batch.frames[blockIdx.y])) return;
  const uint32_t count = args.span.feature_count;
  const int8_t* const features = FeaturesOf(args.span, args.ids[RowIndex(row)]);
  for (uint32_t group = 0; group < args.span.group_count; ++group) {
    const RowPlan plan = args.plans[PlanIndex(args.span, group, row)];
    uint16_t* const factors = FactorsOf(args, plan);
    uint16_t* const lead = factors - args.lead;
    for (uint32_t index = Lane(); index < args.lead - predictive::kRefinedColumns; index += kWarpThreads) {
      const float constant = index < count + kMeanRows ? kMeanFactor : 0;
      lead[index] = HalfBits(index < count ? static_cast<float>(features[index]) : constant);
    }
    for (uint32_t column = plan.columns + Lane(); column < plan.padded_columns; column += kWarpThreads)
      factors[column] = 0;
  }
}

__global__ void Dequantise(DecodeArgs args) {
  __shared__ ColumnWalk::Shared shared;
  if (!FrameIsSound(args.batch)) return;
  const uint32_t column = ThreadInGrid();
  ColumnWalk walk(args, args.group, WantedRows(args.batch.frames[blockIdx.y]), shared);
  walk.Run([&](uint32_t row) { return int32_t{args.symbols[walk.plan(row).symbols + column]}; },
           [](uint32_t /*row*/, int32_t symbol, int32_t /*guess*/) { return symbol; },
           [&](uint32_t row, int32_t /*symbol*/, int32_t quarters) {
             using predictive::kRefinementBits;
             const auto in_steps = [&](int32_t count) {
               return HalfBits(static_cast<float>(count * walk.plan(row).quarter) / predictive::kTicksPerStep);
             };
             uint16_t* const factor = FactorsOf(args, walk.plan(row)) + column;
             *factor = in_steps(quarters);
             if (column < predictive::kRefinedColumns)
               *(factor - predictive::kRefinedColumns) =
                   in_steps((quarters + (1 << kRefinementBits) / 2) >> kRefinementBits);
           });
}

__global__ void ScatterValues(DecodeArgs args) {
  if (!FrameIsSound(args.batch)) return;
  const Frame frame = args.batch.frames[blockIdx.y];
  const OctetTile tile(args.span.groups[args.group], frame, WantedRows(frame));
  const bool first_token = blockIdx.z == 0 && frame.wanted_rows > WantedRows(frame);
  uint32_t left = (1U << tile.rows) - 1;
  if (tile.is_whole())
    WithDType(args.batch.dtype, [&](auto dtype) { left = ScatterOctet<dtype.value>(args, frame, tile); });
  for (uint32_t column = tile.first; column < tile.end && (left != 0 || first_token); ++column)
    ScatterColumn(args, frame, column, left, first_token);
}

}  // namespace kvtrie::cuda
