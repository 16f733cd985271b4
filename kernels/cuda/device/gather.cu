// What the predictive encoder reads from the pages.
#include "kernels/cuda/device/octets.cuh"
#include "kernels/cuda/device/predictive_encode.h"

namespace kvtrie::cuda {
namespace {

__device__ float ResidualOf(float value, int32_t predicted, float mean, float predictor_scale, float input_scale) {
  return (value - (mean + static_cast<float>(predicted) * predictor_scale)) * input_scale;
}

template <DType Type>
__device__ void GatherOctet(const EncodeArgs& args, const Frame& frame, const OctetTile& tile) {
  constexpr uint32_t kRowsAhead = 2;
  const AnalysisTables& analysis = args.encoder.groups[args.group];
  const uint32_t stride = args.span.groups[args.group].own_stride;
  const Eight<float> mean = LoadEight(analysis.mean + tile.first);
  const Eight<float> predictor_scale = LoadEight(analysis.predictor_scale + tile.first);
  const Eight<float> input_scale = LoadEight(analysis.input_scale + tile.first);
  for (uint32_t first = 0; first < tile.rows; first += kRowsAhead) {
    const auto row_of = [&](uint32_t ahead) { return tile.first_row + Min(first + ahead, tile.rows - 1); };
    std::array<Eight<float>, kRowsAhead> values;
    std::array<Eight<int32_t>, kRowsAhead> predicted{};
#pragma unroll
    for (uint32_t ahead = 0; ahead < kRowsAhead; ++ahead) {
      const uint32_t row = row_of(ahead);
      if (args.predicted != nullptr) predicted[ahead] = LoadEight(args.predicted + RowIndex(row) * stride + tile.first);
      const uint8_t* const own =
          ElementAt(tile.slot, PlaceOf(frame, tile.slot, SkippedRows(frame) + row), tile.column.dim);
      values[ahead] = TurnOctet(tile.column, args.turns + RowIndex(row) * args.span.pairs, -1,
                                [&](int32_t apart) { return LoadValues<Type>(own + apart * tile.slot.dim_stride); });
      values[ahead] = ScaleOctet<Type>(values[ahead], tile.slot.scale);
    }
#pragma unroll
    for (uint32_t ahead = 0; ahead < kRowsAhead; ++ahead) {
#pragma unroll
      for (uint32_t index = 0; index < 8; ++index) {
        float& value = values[ahead].at[index];
        value = ResidualOf(value, predicted[ahead].at[index], mean.at[index], predictor_scale.at[index],
                           input_scale.at[index]);
      }
      StoreValues<DType::kBFloat16>(values[ahead], args.residuals + RowIndex(row_of(ahead)) * stride + tile.first);
    }
  }
}

__device__ void GatherColumn(const EncodeArgs& args, const Frame& frame, const OctetTile& tile, uint32_t index) {
  const GroupTables& group = args.span.groups[args.group];
  const AnalysisTables& analysis = args.encoder.groups[args.group];
  const Column column = group.own[index];
  const Slot slot = frame.slots[column.slot];
  for (uint32_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    const uint8_t* const element = ElementAt(slot, PlaceOf(frame, slot, SkippedRows(frame) + row), column.dim);
    const Turn turn = column.apart == 0 ? Turn() : args.turns[RowIndex(row) * args.span.pairs + column.pair];
    const float value = slot.scale * TurnValue(column, turn, -1, LoadValue(args.batch, element),
                                               LoadValue(args.batch, element + column.apart * slot.dim_stride));
    const size_t at = RowIndex(row) * group.own_stride + index;
    args.residuals[at] =
        BFloatBits(ResidualOf(value, args.predicted == nullptr ? 0 : args.predicted[at], analysis.mean[index],
                              analysis.predictor_scale[index], analysis.input_scale[index]));
  }
}

}  // namespace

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
  const OctetTile tile(group, frame, CodedRows(frame));
  if (tile.first >= group.own_stride) return;
  for (uint32_t row = tile.is_whole() ? tile.rows : 0; row < kTileRows; ++row)
    StoreValues<DType::kBFloat16>({}, args.residuals + RowIndex(tile.first_row + row) * group.own_stride + tile.first);
  if (tile.is_whole()) {
    WithDType(args.batch.dtype, [&](auto dtype) { GatherOctet<dtype.value>(args, frame, tile); });
    return;
  }
  for (uint32_t column = tile.first; column < tile.end && tile.rows > 0; ++column)
    GatherColumn(args, frame, tile, column);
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
