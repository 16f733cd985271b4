// From symbols to the factors of a group's product, and from that product into the pages.
#include "kernels/cuda/device/column_walk.cuh"
#include "kernels/cuda/device/octets.cuh"
#include "kernels/cuda/device/predictive_decode.h"

namespace kvtrie::cuda {
namespace {

using ScatterTile = OctetTile<kScatterRows>;

// Returns whether it has left any row, since the payload holds that as it is.
template <DType Type, Turning How>
__device__ bool ScatterOctets(const DecodeArgs& args, uint32_t group, const Frame& frame, const ScatterTile& tile) {
  const uint32_t stride = args.span.groups[group].own_stride;
  const float inverse_scale = 1 / tile.slot.scale;
  const size_t apart = tile.pair.second - tile.pair.first;
  Slot slot = tile.slot;
  slot.data += tile.first.dim * ElementBytes(Type);
  const RowPlace* place = frame.places + size_t{SkippedRows(frame) + tile.first_row} * frame.tables + slot.table;
  const Turn* turns = args.turns + RowIndex(tile.first_row) * args.span.pairs + tile.first.pair;
  const uint32_t* position = args.positions + PlanIndex(args.span, group, tile.first_row);
  const float* const values = args.values + tile.pair.first;
  bool has_left_any = false;
#pragma unroll 1
  for (const uint32_t* const end = position + tile.rows; position != end;
       ++position, place += frame.tables, turns += args.span.pairs) {
    const RowPlace own_place = *place;
    if (*position == kNoPosition || own_place.page == kNoPage) {
      has_left_any = has_left_any || own_place.page != kNoPage;
      continue;
    }
    const float* const own = values + uint32_t{*position * stride};
    Eight<float> first = LoadEight(own);
    Eight<float> second = LoadEight(own + apart);
    tile.TurnOctets<How, false>(turns, first, second);
    uint8_t* const row = RowAt(slot, own_place);
    StoreValues<Type>(ScaleOctet<Type>(first, inverse_scale), row);
    StoreValues<Type>(ScaleOctet<Type>(second, inverse_scale), row + apart * ElementBytes(Type));
  }
  return has_left_any;
}

// Of a whole tile, it writes only what the payload holds as it is.
__device__ void ScatterColumn(const DecodeArgs& args, uint32_t group_index, const Frame& frame, const ScatterTile& tile,
                              uint32_t own_column, bool first_token) {
  const Batch& batch = args.batch;
  const GroupTables& group = args.span.groups[group_index];
  const Column column = group.own[own_column];
  const Slot slot = frame.slots[column.slot];
  const float inverse_scale = 1 / slot.scale;
  const size_t in_span = size_t{slot.column + column.dim} * batch.element_bytes;
  const size_t in_group = in_span - size_t{group.first_column} * batch.element_bytes;
  if (first_token && PlaceOf(frame, slot, 0).page != kNoPage) {
    UnpackElement(frame.payload + kPredictiveOpeningBytes + in_span,
                  ElementAt(slot, PlaceOf(frame, slot, 0), column.dim), batch.element_bytes);
  }
#pragma unroll 1
  for (uint32_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    const RowPlace place = PlaceOf(frame, slot, SkippedRows(frame) + row);
    if (place.page == kNoPage) continue;
    const size_t index = PlanIndex(args.span, group_index, row);
    uint8_t* const element = ElementAt(slot, place, column.dim);
    if (args.exact_at[index] != 0)
      UnpackElement(frame.payload + args.exact_at[index] + in_group, element, batch.element_bytes);
    if (args.exact_at[index] != 0 || tile.is_whole()) continue;
    const float* const own = args.values + size_t{args.positions[index]} * group.own_stride + own_column;
    const Turn turn = column.apart == 0 ? Turn() : args.turns[RowIndex(row) * args.span.pairs + column.pair];
    StoreValue(batch, element, TurnValue(column, turn, 1, *own, own[column.apart]) * inverse_scale);
  }
}

}  // namespace

__global__ void FillLeads(DecodePass pass) {
  const DecodeArgs args = pass.spans[blockIdx.z];
  const uint32_t row = WarpInGrid();
  if (blockIdx.y >= args.frames || !FrameIsSound(args.batch) || row >= WantedRows(args.batch.frames[blockIdx.y]))
    return;
  FillTurnsOfRow(args, args.batch.frames[blockIdx.y], row);
  const auto factors_of = [&](uint32_t group) {
    return args.symbols + args.plans[PlanIndex(args.span, group, row)].symbols;
  };
  const uint32_t count = args.span.feature_count;
  const int8_t* const features = FeaturesOf(args.span, args.ids[RowIndex(row)]);
  for (uint32_t first = 8 * Lane(); first < args.lead - predictive::kRefinedColumns; first += 8 * kWarpThreads) {
    Eight<float> lead;
#pragma unroll
    for (uint32_t index = 0; index < 8; ++index) {
      const float constant = first + index < count + kMeanRows ? kMeanFactor : 0;
      lead.at[index] = first + index < count ? static_cast<float>(features[first + index]) : constant;
    }
    for (uint32_t group = 0; group < args.span.group_count; ++group)
      StoreValues<DType::kFloat16>(lead, factors_of(group) - args.lead + first);
  }
  for (uint32_t group = 0; group < args.span.group_count; ++group) {
    const RowPlan plan = args.plans[PlanIndex(args.span, group, row)];
    for (uint32_t column = plan.columns + 8 * Lane(); column < plan.padded_columns; column += 8 * kWarpThreads)
      StoreValues<DType::kFloat16>({}, factors_of(group) + column);
  }
}

__global__ void Dequantise(DecodePass pass) {
  __shared__ ColumnWalk::Shared shared;
  const DecodeArgs args = pass.spans[blockIdx.z];
  if (blockIdx.y >= args.frames || pass.group >= args.span.group_count || !FrameIsSound(args.batch)) return;
  const uint32_t column = ThreadInGrid();
  int16_t* const symbols = args.symbols + column;
  ColumnWalk walk(args, pass.group, WantedRows(args.batch.frames[blockIdx.y]), shared,
                  [](uint32_t /*row*/) { return 0U; });
  walk.Run([&](const RowTerms& row) { return int32_t{symbols[row.symbols]}; },
           [](const RowTerms& /*row*/, int32_t symbol, int32_t /*guess*/) { return symbol; },
           [&](const RowTerms& row, int32_t /*symbol*/, int32_t quarters) {
             using predictive::kRefinementBits;
             const auto in_steps = [&](int32_t count) {
               return HalfBits(static_cast<float>(count * row.quarter) / predictive::kTicksPerStep);
             };
             auto* const factor = reinterpret_cast<uint16_t*>(symbols + row.symbols);
             *factor = in_steps(quarters);
             if (column < predictive::kRefinedColumns)
               *(factor - predictive::kRefinedColumns) =
                   in_steps((quarters + (1 << kRefinementBits) / 2) >> kRefinementBits);
           });
}

__global__ void ScatterValues(DecodePass pass) {
  const DecodeArgs args = pass.spans[blockIdx.z];
  if (blockIdx.y >= args.frames || pass.group >= args.span.group_count || !FrameIsSound(args.batch)) return;
  const GroupTables& group = args.span.groups[pass.group];
  if (ScatterTile::PairIndex() >= group.octet_pair_count) return;
  const Frame frame = args.batch.frames[blockIdx.y];
  const ScatterTile tile(group, frame, WantedRows(frame));
  const bool first_token = tile.first_row == 0 && frame.wanted_rows > WantedRows(frame);
  bool has_more = tile.rows > 0;
  if (tile.is_whole()) {
    tile.Specialise(args.batch.dtype, [&](auto dtype, auto how) {
      has_more = ScatterOctets<dtype.value, how.value>(args, pass.group, frame, tile);
    });
  }
  if (has_more || first_token)
    tile.ForEachColumn(group.own_width,
                       [&](uint32_t column) { ScatterColumn(args, pass.group, frame, tile, column, first_token); });
}

}  // namespace kvtrie::cuda
