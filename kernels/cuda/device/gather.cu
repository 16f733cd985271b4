// What the predictive encoder reads from the pages.
#include "kernels/cuda/device/octets.cuh"
#include "kernels/cuda/device/predictive_encode.h"

namespace kvtrie::cuda {
namespace {

using GatherTile = OctetTile<kGatherRows>;

// What turns an octet's values into residuals.
template <DType Type>
class OctetTerms {
 public:
  __device__ OctetTerms(const AnalysisTables& analysis, uint32_t column, float slot_scale)
      : by_value_(ScaleOctet<Type>(LoadEight(analysis.by_value + column), slot_scale)),
        by_prediction_(LoadEight(analysis.by_prediction + column)),
        offset_(LoadEight(analysis.offset_of_residual + column)) {}

  __device__ void Store(Eight<float> values, const Eight<int32_t>& predicted, uint16_t* residuals) const {
#pragma unroll
    for (uint32_t index = 0; index < 8; ++index) {
      values.at[index] =
          fmaf(values.at[index], by_value_.at[index],
               fmaf(static_cast<float>(predicted.at[index]), by_prediction_.at[index], offset_.at[index]));
    }
    StoreValues<DType::kBFloat16>(values, residuals);
  }

 private:
  Eight<float> by_value_;
  Eight<float> by_prediction_;
  Eight<float> offset_;
};

template <DType Type, Turning How>
__device__ void GatherOctets(const EncodeArgs& args, const Frame& frame, const GatherTile& tile, size_t stride) {
  const AnalysisTables& analysis = args.encoder.groups[args.group];
  const OctetTerms<Type> first_terms(analysis, tile.pair.first, tile.slot.scale);
  const OctetTerms<Type> second_terms(analysis, tile.pair.second, tile.slot.scale);
  const size_t apart = tile.pair.second - tile.pair.first;
  Slot slot = tile.slot;
  slot.data += tile.first.dim * ElementBytes(Type);
  const RowPlace* place = frame.places + size_t{SkippedRows(frame) + tile.first_row} * frame.tables + slot.table;
  const Turn* turns = args.turns + RowIndex(tile.first_row) * args.span.pairs + tile.first.pair;
  const int32_t* predicted = args.predicted + RowIndex(tile.first_row) * stride + tile.pair.first;
  uint16_t* residuals = args.residuals + RowIndex(tile.first_row) * stride + tile.pair.first;

  // The compiler may not move a load past a store, so the rows of a run are loaded first.
  const auto gather = [&](auto count) {
    std::array<Eight<int32_t>, 2 * count> predictions;
    std::array<Eight<float>, 2 * count> values;
#pragma unroll
    for (size_t at = 0; at < 2 * count; at += 2, place += frame.tables, turns += args.span.pairs, predicted += stride) {
      const uint8_t* const row = RowAt(slot, *place);
      predictions[at] = LoadEight(predicted);
      predictions[at + 1] = LoadEight(predicted + apart);
      values[at] = LoadValues<Type>(row);
      values[at + 1] = LoadValues<Type>(row + apart * ElementBytes(Type));
      tile.TurnOctets<How, true>(turns, values[at], values[at + 1]);
    }
#pragma unroll
    for (size_t at = 0; at < 2 * count; at += 2, residuals += stride) {
      first_terms.Store(values[at], predictions[at], residuals);
      second_terms.Store(values[at + 1], predictions[at + 1], residuals + apart);
    }
  };
#pragma unroll 1
  for (uint32_t left = tile.rows / 2; left > 0; --left) gather(std::integral_constant<size_t, 2>());
  if (tile.rows % 2 != 0) gather(std::integral_constant<size_t, 1>());
}

__device__ void GatherColumn(const EncodeArgs& args, const Frame& frame, const GatherTile& tile, uint32_t index) {
  const GroupTables& group = args.span.groups[args.group];
  const AnalysisTables& analysis = args.encoder.groups[args.group];
  const Column column = group.own[index];
  const Slot slot = frame.slots[column.slot];
#pragma unroll 1
  for (uint32_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    const uint8_t* const element = ElementAt(slot, PlaceOf(frame, slot, SkippedRows(frame) + row), column.dim);
    const Turn turn = column.apart == 0 ? Turn() : args.turns[RowIndex(row) * args.span.pairs + column.pair];
    const float value = slot.scale * TurnValue(column, turn, -1, LoadValue(args.batch, element),
                                               LoadValue(args.batch, element + column.apart * slot.dim_stride));
    const size_t at = RowIndex(row) * group.own_stride + index;
    args.residuals[at] = BFloatBits(fmaf(value, analysis.by_value[index],
                                         fmaf(static_cast<float>(args.predicted[at]), analysis.by_prediction[index],
                                              analysis.offset_of_residual[index])));
  }
}

}  // namespace

__global__ void FillTurns(EncodeArgs args) { FillTurnsOfRow(args, args.batch.frames[blockIdx.y], WarpInGrid()); }

__global__ void FillFeatures(EncodeArgs args) {
  const uint32_t row = WarpInGrid();
  const uint32_t count = row < CodedRows(args.batch.frames[blockIdx.y]) ? args.span.feature_count : 0;
  const int8_t* const features = FeaturesOf(args.span, args.ids[RowIndex(row)]);
  for (uint32_t index = Lane(); index < args.feature_stride; index += kWarpThreads)
    args.features[RowIndex(row) * args.feature_stride + index] = index < count ? features[index] : int8_t{0};
}

// bfloat16 has the range of the residuals, so a rank need not know the scale of a whole row.
__global__ void GatherResiduals(EncodeArgs args) {
  const GroupTables& group = args.span.groups[args.group];
  const Frame frame = args.batch.frames[blockIdx.y];
  if (GatherTile::PairIndex() >= group.octet_pair_count) return;
  const GatherTile tile(group, frame, CodedRows(frame));
#pragma unroll 1
  for (uint32_t row = tile.is_whole() ? tile.rows : 0; row < kGatherRows; ++row) {
    uint16_t* const residuals = args.residuals + RowIndex(tile.first_row + row) * group.own_stride;
    StoreValues<DType::kBFloat16>({}, residuals + tile.pair.first);
    StoreValues<DType::kBFloat16>({}, residuals + tile.pair.second);
  }
  if (tile.is_whole()) {
    tile.Specialise(args.batch.dtype, [&](auto dtype, auto how) {
      GatherOctets<dtype.value, how.value>(args, frame, tile, group.own_stride);
    });
  } else if (tile.rows > 0) {
    tile.ForEachColumn(group.own_width, [&](uint32_t column) { GatherColumn(args, frame, tile, column); });
  }
}

__global__ void SumResiduals(EncodeArgs args) {
  const uint32_t stride = args.span.groups[args.group].own_stride;
  const auto* const octets = reinterpret_cast<const uint4*>(args.residuals + RowIndex(WarpInGrid()) * stride);
  const auto squares = [](uint32_t pair) {
    const float low = __uint_as_float(pair << 16);
    const float high = __uint_as_float(pair & 0xFFFF0000);
    return low * low + high * high;
  };
  const auto energy = SumOver<float>(stride / 8, [&](uint32_t index) {
    const uint4 octet = octets[index];
    return squares(octet.x) + squares(octet.y) + squares(octet.z) + squares(octet.w);
  });
  if (Lane() == 0) args.partial[RowIndex(WarpInGrid()) * args.encoder.stride + args.encoder.energy_column] = energy;
}

__global__ void SortResiduals(EncodeArgs args) {
  const uint32_t position = args.positions[PlanIndex(args.span, args.group, WarpInGrid())];
  if (position == kNoPosition) return;
  const size_t octets = args.span.groups[args.group].own_stride / 8;
  const auto* __restrict__ const from =
      reinterpret_cast<const uint4*>(args.residuals) + RowIndex(WarpInGrid()) * octets;
  auto* __restrict__ const to = reinterpret_cast<uint4*>(args.sorted) + position * octets;
#pragma unroll 4
  for (size_t index = Lane(); index < octets; index += kWarpThreads) to[index] = from[index];
}

__global__ void GatherVerbatim(EncodeArgs args) {
  const GroupTables& group = args.span.groups[blockIdx.z];
  const Frame frame = args.batch.frames[blockIdx.y];
  const bool has_column = ThreadInGrid() < group.own_width && frame.rows > 0;
  const uint32_t bytes = args.batch.element_bytes;
  const Column column = has_column ? group.own[ThreadInGrid()] : Column();
  const Slot slot = has_column ? frame.slots[column.slot] : Slot();
  const auto pack = [&](uint32_t row, uint32_t at, uint32_t first_column) {
    const size_t offset = at + size_t{slot.column + column.dim - first_column} * bytes;
    if (!has_column || offset + bytes > args.verbatim_stride) return;  // `at` may come from a rank that has failed.
    PackElement(ElementAt(slot, PlaceOf(frame, slot, row), column.dim),
                args.verbatim + size_t{blockIdx.y} * args.verbatim_stride + offset, bytes);
  };
  if (SkippedRows(frame) > 0) pack(0, kPredictiveOpeningBytes, 0);
  const uint32_t* const exact_at = args.exact_at + PlanIndex(args.span, blockIdx.z, 0);
  for (uint32_t first = 0; first < CodedRows(frame); first += kWarpThreads) {
    uint32_t votes = Vote(first + Lane() < CodedRows(frame) && exact_at[first + Lane()] != 0);
    for (; votes != 0; votes &= votes - 1) {
      const uint32_t row = first + static_cast<uint32_t>(__ffs(static_cast<int>(votes))) - 1;
      pack(SkippedRows(frame) + row, exact_at[row], group.first_column);
    }
  }
}

}  // namespace kvtrie::cuda
