// The keys or the values of one head under TurboQuant: a scale for each vector, then the planes of its codes.
#pragma once

#include <map>
#include <vector>

#include "common/base/bytes.h"
#include "kernels/backends/backend.h"
#include "kernels/format/turbo.h"
#include "kernels/format/turbo_widths.h"

namespace kvtrie::turbo {

// Codes the slots of one frame, on one thread. The KV must outlive it.
class ChunkCoder {
 public:
  // A chunk holds `stored_rows` rows, of which a reader's `kv` may have only the first.
  ChunkCoder(const Backend& backend, TurboWidths widths, const KvRows& kv, size_t stored_rows)
      : backend_(&backend), widths_(widths), kv_(&kv), stored_rows_(stored_rows) {}

  [[nodiscard]] size_t ChunkBytes(const HeadSlot& slot) const;

  // False if a vector's length is not finite.
  [[nodiscard]] bool Encode(const HeadSlot& slot, uint8_t* chunk);

  [[nodiscard]] bool IsSound(const HeadSlot& slot, const uint8_t* chunk) const;

  // The chunk must be sound.
  void Decode(const uint8_t* chunk, const HeadSlot& slot);

 private:
  [[nodiscard]] uint8_t Bits(const HeadSlot& slot) const { return slot.holds_keys ? widths_.keys : widths_.values; }
  [[nodiscard]] size_t scale_bytes() const { return stored_rows_ * sizeof(uint16_t); }

  template <typename Byte>
  BitPlanes<Byte> Planes(const HeadSlot& slot, Byte* chunk) const {
    return {chunk + scale_bytes(), stored_rows_ * slot.dim, Bits(slot)};
  }

  const Rotation& RotationOf(const HeadSlot& slot);

  // Two matrices for the rows from `first` on, for the stages to alternate between.
  std::pair<MatrixView<float>, MatrixView<float>> Tiles(const HeadSlot& slot, size_t first);

  const Backend* backend_;
  TurboWidths widths_;
  const KvRows* kv_;
  size_t stored_rows_;
  std::map<uint32_t, Rotation> rotations_;
  MatrixBuffer<float> tiles_;
  std::vector<uint8_t> codes_;
};

}  // namespace kvtrie::turbo
