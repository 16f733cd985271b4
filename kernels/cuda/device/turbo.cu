#include "kernels/cuda/device/turbo.h"

#include "kernels/cuda/device/bytes.cuh"
#include "kernels/cuda/device/elements.cuh"
#include "kernels/format/turbo.h"

namespace kvtrie::cuda {
namespace {

constexpr uint32_t kTurboOpeningBytes = 4;

using VectorPairs = std::array<std::array<std::array<float, kMaxTurboDim>, 2>, kBlockWarps>;

__device__ uint32_t TurboOpening(const TurboArgs& args) {
  return turbo::kPayloadVersion | static_cast<uint32_t>(args.batch.dtype) << 8 | uint32_t{args.widths.keys} << 16 |
         uint32_t{args.widths.values} << 24;
}

__device__ uint32_t ExactRows(const Frame& frame) {
  return Min(turbo::kExactTokens - Min(frame.first_token, turbo::kExactTokens), frame.rows);
}

__device__ uint32_t BitsFor(const TurboArgs& args, const Slot& slot) {
  return slot.holds_keys ? args.widths.keys : args.widths.values;
}

// A whole warp calls it.
__device__ uint64_t TurboOffset(const TurboArgs& args, const Frame& frame, uint32_t index) {
  const uint32_t rows = frame.rows - ExactRows(frame);
  return kTurboOpeningBytes + uint64_t{ExactRows(frame)} * frame.width * args.batch.element_bytes +
         SumOver<uint64_t>(index, [&](uint32_t other) {
           return 2 * rows + BitsFor(args, frame.slots[other]) * PlaneBytes(rows * frame.slots[other].dim);
         });
}

// The block's share of a payload whose size is right.
struct TurboChunk {
  __device__ TurboChunk(const TurboArgs& args, const Frame& frame)
      : slot(frame.slots[blockIdx.x]),
        bits(BitsFor(args, slot)),
        exact_rows(ExactRows(frame)),
        rows(frame.rows - exact_rows),
        exact(frame.payload + kTurboOpeningBytes + size_t{slot.column} * exact_rows * args.batch.element_bytes),
        scales(frame.payload + TurboOffset(args, frame, blockIdx.x)),
        magnitudes(slot.holds_keys ? args.key_magnitudes : args.value_magnitudes),
        rotation(args.rotations) {
    while (rotation->dim != slot.dim) ++rotation;
  }

  [[nodiscard]] __device__ uint8_t* Scale(uint32_t row) const { return scales + size_t{2} * row; }
  [[nodiscard]] __device__ uint8_t* Plane(uint32_t plane) const {
    return Scale(rows) + size_t{plane} * PlaneBytes(rows * slot.dim);
  }
  [[nodiscard]] __device__ uint32_t levels() const { return 1U << (bits - 1); }

  Slot slot;
  uint32_t bits;
  uint32_t exact_rows;
  uint32_t rows;
  uint8_t* exact;
  uint8_t* scales;
  const float* magnitudes;
  const TurboRotation* rotation;
};

// The vector is in `from`. Returns whichever of the two then holds it.
template <bool Inverse>
__device__ const float* TurnVector(TurboRotation rotation, float* from, float* to) {
  const uint32_t half = rotation.dim / 2;
  const uint32_t odd = rotation.dim % 2;
  const uint32_t last = rotation.dim - 1;
  __syncwarp();
  for (uint32_t stage = 0; stage < rotation.stages; ++stage) {
    const float* gains = rotation.gains + size_t{Inverse ? rotation.stages - 1 - stage : stage} * rotation.dim;
    if (odd != 0 && Lane() == 0) to[Inverse ? last : 0] = from[Inverse ? 0 : last] * gains[last];
    for (uint32_t pair = Lane(); pair < half; pair += kWarpThreads) {
      const uint32_t adjacent = odd + 2 * pair;
      if constexpr (Inverse) {
        to[pair] = (from[adjacent] + from[adjacent + 1]) * gains[pair];
        to[half + pair] = (from[adjacent] - from[adjacent + 1]) * gains[half + pair];
      } else {
        const float x = from[pair] * gains[pair];
        const float y = from[half + pair] * gains[half + pair];
        to[adjacent] = x + y;
        to[adjacent + 1] = x - y;
      }
    }
    __syncwarp();
    float* const filled = to;
    to = from;
    from = filled;
  }
  return from;
}

// Writes the codes of a turned vector, and returns the sum of their levels' squares.
__device__ float WriteCodes(const TurboChunk& chunk, uint32_t row, const float* vector, float gain) {
  float energy = 0;
  for (uint32_t first = 0; first < chunk.slot.dim; first += kWarpThreads) {
    uint32_t code = 0;
    if (first + Lane() < chunk.slot.dim) {
      const float value = vector[first + Lane()] * gain;
      for (uint32_t level = 1; level < chunk.levels(); ++level) {
        if (fabsf(value) > (chunk.magnitudes[level - 1] + chunk.magnitudes[level]) / 2) ++code;
      }
      energy += chunk.magnitudes[code] * chunk.magnitudes[code];
      if (value < 0) code += chunk.levels();
    }
    for (uint32_t plane = 0; plane < chunk.bits; ++plane) {
      const uint32_t votes = Vote((code >> plane & 1) != 0);
      if (Lane() == 0) SetBits(chunk.Plane(plane), row * chunk.slot.dim + first, votes);
    }
  }
  return WarpSum(energy);
}

}  // namespace

__global__ void EncodeVectors(TurboArgs args) {
  __shared__ VectorPairs vectors;
  const Batch& batch = args.batch;
  const Frame frame = batch.frames[blockIdx.y];
  Report& report = batch.reports[blockIdx.y];
  if (WarpInGrid() == 0) {
    const uint64_t size = TurboOffset(args, frame, frame.slot_count);
    if (Lane() == 0) {
      StoreBytes(frame.payload, TurboOpening(args), kTurboOpeningBytes);
      report.size = static_cast<uint32_t>(size);
    }
  }
  if (blockIdx.x >= frame.slot_count) return;
  const TurboChunk chunk(args, frame);
  auto& own = vectors[WarpInBlock()];
  for (uint32_t row = WarpInBlock(); row < frame.rows; row += kBlockWarps) {
    const bool exact = row < chunk.exact_rows;
    const auto energy = SumOver<float>(chunk.slot.dim, [&](uint32_t dim) {
      const float value = own[0][dim] = LoadValue(batch, ElementAt(chunk.slot, PlaceOf(frame, chunk.slot, row), dim));
      return value * (exact ? 0 : value);
    });
    if (!std::isfinite(energy)) {
      if (Lane() == 0) report.status = FrameStatus::kRefused;
      return;
    }
    if (exact) {
      PackRow(frame, chunk.slot, row, chunk.exact, batch.element_bytes);
      continue;
    }
    const float gain = energy < turbo::kFaintestEnergy ? 0 : sqrtf(static_cast<float>(chunk.slot.dim) / energy);
    const float* const turned = TurnVector<false>(*chunk.rotation, own[0].data(), own[1].data());
    const float level_energy = WriteCodes(chunk, row - chunk.exact_rows, turned, gain);
    const float scale = gain == 0 ? 0 : sqrtf(energy) / sqrtf(level_energy);
    // Not BFloatBits: the ptxas of CUDA 13.0 would store that half's value as an integer, in place of its low byte.
    if (Lane() == 0) StoreBytes(chunk.Scale(row - chunk.exact_rows), FloatToBFloat16(scale), 2);
  }
}

__global__ void CheckVectors(TurboArgs args) {
  const Frame frame = args.batch.frames[blockIdx.y];
  FrameStatus status = CheckOpening(frame, TurboOpening(args), kTurboOpeningBytes);
  if (status == FrameStatus::kOk && frame.size != TurboOffset(args, frame, frame.slot_count))
    status = FrameStatus::kDamaged;
  if (status == FrameStatus::kOk && blockIdx.x < frame.slot_count) {
    const TurboChunk chunk(args, frame);
    for (uint32_t row = threadIdx.x; row < chunk.rows; row += kBlockThreads) {
      if (LoadField(chunk.Scale(row), 2) > turbo::kLargestScale) status = FrameStatus::kDamaged;
    }
    if (!PaddedWithZeros(chunk.Plane(0), chunk.bits, chunk.rows * chunk.slot.dim)) status = FrameStatus::kDamaged;
  }
  if (status != FrameStatus::kOk) args.batch.reports[blockIdx.y].status = status;
}

__global__ void DecodeVectors(TurboArgs args) {
  __shared__ VectorPairs vectors;
  const Batch& batch = args.batch;
  const Frame frame = batch.frames[blockIdx.y];
  if (blockIdx.x >= frame.slot_count || batch.reports[blockIdx.y].status != FrameStatus::kOk) return;
  const TurboChunk chunk(args, frame);
  auto& own = vectors[WarpInBlock()];
  for (uint32_t row = WarpInBlock(); row < frame.wanted_rows && chunk.slot.data != nullptr; row += kBlockWarps) {
    if (row < chunk.exact_rows) {
      UnpackRow(chunk.exact, frame, chunk.slot, row, batch.element_bytes);
      continue;
    }
    const uint32_t coded = row - chunk.exact_rows;
    const float scale = ValueOf(LoadField(chunk.Scale(coded), 2), DType::kBFloat16);
    for (uint32_t dim = Lane(); dim < chunk.slot.dim; dim += kWarpThreads) {
      uint32_t code = 0;
      for (uint32_t plane = 0; plane < chunk.bits; ++plane)
        code |= LoadBits(chunk.Plane(plane), coded * chunk.slot.dim + dim, 1) << plane;
      own[0][dim] = chunk.magnitudes[code & (chunk.levels() - 1)] * (code < chunk.levels() ? scale : -scale);
    }
    const float* const turned = TurnVector<true>(*chunk.rotation, own[0].data(), own[1].data());
    const RowPlace place = PlaceOf(frame, chunk.slot, row);
    for (uint32_t dim = Lane(); dim < chunk.slot.dim && place.page != kNoPage; dim += kWarpThreads)
      StoreValue(batch, ElementAt(chunk.slot, place, dim), turned[dim]);
  }
}

}  // namespace kvtrie::cuda
