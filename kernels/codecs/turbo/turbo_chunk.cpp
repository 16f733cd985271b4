#include "kernels/codecs/turbo/turbo_chunk.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace kvtrie::turbo {
namespace {

// Few enough to stay in the first cache through all stages.
constexpr size_t kTileRows = 16;
using RowValues = std::array<float, kTileRows>;

uint16_t ScaleBits(const uint8_t* chunk, size_t row) {
  return FieldReader({chunk + row * sizeof(uint16_t), sizeof(uint16_t)}).Read<uint16_t>();
}

}  // namespace

size_t ChunkCoder::ChunkBytes(const HeadSlot& slot) const {
  return scale_bytes() + PlanesIn{.count = stored_rows_ * slot.dim, .planes = Bits(slot)}.bytes();
}

bool ChunkCoder::Encode(const HeadSlot& slot, uint8_t* chunk) {
  const TurboOps& ops = backend_->turbo();
  const Rotation& rotation = RotationOf(slot);
  const std::span<const float> magnitudes = Magnitudes(Bits(slot));
  RowValues ones;
  ones.fill(1);
  codes_.resize(stored_rows_ * slot.dim);
  for (size_t first = 0; first < kv_->rows(); first += kTileRows) {
    auto [vectors, spare] = Tiles(slot, first);
    backend_->LoadSlot(*kv_, slot, first, vectors);
    RowValues energies{};
    RowValues gains{};
    ops.SumSquares(vectors, energies.data());
    for (size_t row = 0; row < vectors.rows; ++row) {
      if (!std::isfinite(energies[row])) return false;
      if (energies[row] >= kFaintestEnergy) gains[row] = std::sqrt(static_cast<float>(slot.dim) / energies[row]);
    }
    for (size_t stage = 0; stage < rotation.stages(); ++stage) {
      ops.Mix(rotation.Gains(stage), vectors, spare);
      std::swap(vectors, spare);
    }
    uint8_t* codes = &codes_[first * slot.dim];
    ops.Quantise(magnitudes, vectors, gains.data(), codes);

    // The scale gives the levels the vector's own length. Left shorter, keys would flatten attention.
    RowValues level_energies{};
    ops.Dequantise(magnitudes, codes, ones.data(), spare);
    ops.SumSquares(spare, level_energies.data());
    for (size_t row = 0; row < vectors.rows; ++row) {
      const float scale = gains[row] == 0 ? 0 : std::sqrt(energies[row]) / std::sqrt(level_energies[row]);
      StoreElement(scale, DType::kBFloat16, chunk + (first + row) * sizeof(uint16_t));
    }
  }
  backend_->bytes().PeelBits(codes_.data(), Planes(slot, chunk));
  return true;
}

bool ChunkCoder::IsSound(const HeadSlot& slot, const uint8_t* chunk) const {
  for (size_t row = 0; row < stored_rows_; ++row) {
    if (ScaleBits(chunk, row) > kLargestScale) return false;
  }
  return Planes(slot, chunk).PaddedWithZeros();
}

void ChunkCoder::Decode(const uint8_t* chunk, const HeadSlot& slot) {
  const TurboOps& ops = backend_->turbo();
  const Rotation& rotation = RotationOf(slot);
  codes_.assign(stored_rows_ * slot.dim, 0);
  backend_->bytes().RestoreBits(Planes(slot, chunk), codes_.data());
  for (size_t first = 0; first < kv_->rows(); first += kTileRows) {
    auto [vectors, spare] = Tiles(slot, first);
    RowValues scales{};
    for (size_t row = 0; row < vectors.rows; ++row) scales[row] = BFloat16ToFloat(ScaleBits(chunk, first + row));
    ops.Dequantise(Magnitudes(Bits(slot)), &codes_[first * slot.dim], scales.data(), vectors);
    for (size_t stage = rotation.stages(); stage-- > 0;) {
      ops.Unmix(rotation.Gains(stage), vectors, spare);
      std::swap(vectors, spare);
    }
    backend_->StoreSlot(vectors, *kv_, slot, first);
  }
}

const Rotation& ChunkCoder::RotationOf(const HeadSlot& slot) {
  return rotations_.try_emplace(slot.dim, slot.dim).first->second;
}

std::pair<MatrixView<float>, MatrixView<float>> ChunkCoder::Tiles(const HeadSlot& slot, size_t first) {
  const size_t rows = std::min(kTileRows, kv_->rows() - first);
  const MatrixView<float> both = tiles_.Shape(2 * rows, slot.dim);
  return {both.Rows(0, rows), both.Rows(rows, rows)};
}

}  // namespace kvtrie::turbo
