#include "kernels/backend/kv_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace kvtrie {
namespace {

void CopyElements(const uint8_t* from, int64_t from_stride, uint8_t* to, int64_t to_stride, uint32_t count,
                  size_t size) {
  if (from_stride == 1 && to_stride == 1) {
    std::memcpy(to, from, count * size);
    return;
  }
  const auto step = static_cast<int64_t>(size);
  for (int64_t index = 0; index < count; ++index) {
    std::memcpy(to + index * to_stride * step, from + index * from_stride * step, size);
  }
}

}  // namespace

RotationTable::RotationTable(const Rope& rope, TokenRange range) : rope_(&rope), values_(2 * pairs() * range.size()) {
  for (uint32_t row = 0; row < range.size(); ++row) {
    float* cosines = &values_[2 * pairs() * row];
    for (size_t pair = 0; pair < pairs(); ++pair) {
      // In single precision, as models compute it: at long positions their rounding is part of the keys.
      const float angle = static_cast<float>(range.begin + row) * rope.frequencies[pair];
      cosines[pair] = std::cos(angle);
      cosines[pairs() + pair] = std::sin(angle);
    }
  }
}

KvRows::KvRows(const Geometry& geometry, const KvView& view, const Part& part, TokenRange range)
    : view_(&view), range_(range) {
  for (uint32_t index = part.layer_begin; index < part.layer_end; ++index) {
    const LayerGeometry& layer = geometry.layers[index];
    const auto add_heads = [&](const Plane& plane, uint32_t dim, const Rope* rope) {
      for (uint32_t head = part.head_begin; dim > 0 && head < std::min(part.head_end, layer.heads); ++head) {
        slots_.push_back({.plane = &plane, .head = head, .dim = dim, .column = width_, .rope = rope});
        width_ += dim;
      }
    };
    add_heads(view.layers[index].keys, layer.key_dim, layer.rope.frequencies.empty() ? nullptr : &layer.rope);
    add_heads(view.layers[index].values, layer.value_dim, nullptr);
  }
}

void KvRows::PrepareRotations() {
  for (HeadSlot& slot : slots_) {
    if (slot.rope == nullptr) continue;
    if (rotations_.empty() || rotations_.back()->rope() != *slot.rope) {
      rotations_.push_back(std::make_unique<RotationTable>(*slot.rope, range_));
    }
    slot.rotation = rotations_.back().get();
  }
}

void KvRows::AppendTo(Bytes& out) const {
  // Room for a frame's checksum, so that sealing it does not copy it.
  constexpr size_t kSpareBytes = 64;
  const size_t start = out.size();
  out.reserve(start + rows() * row_bytes() + kSpareBytes);
  out.resize(start + rows() * row_bytes());
  uint8_t* to = out.data() + start;
  const size_t size = ElementBytes(dtype());
  for (const HeadSlot& slot : slots_) {
    for (size_t row = 0; row < rows(); ++row, to += slot.dim * size) {
      CopyElements(At(slot, row), slot.plane->dim_stride, to, 1, slot.dim, size);
    }
  }
}

void KvRows::Unpack(const uint8_t* packed, uint32_t packed_rows) const {
  const size_t size = ElementBytes(dtype());
  for (const HeadSlot& slot : slots_) {
    const uint8_t* from = packed + size * slot.column * packed_rows;
    for (size_t row = 0; row < rows(); ++row, from += slot.dim * size) {
      CopyElements(from, 1, At(slot, row), slot.plane->dim_stride, slot.dim, size);
    }
  }
}

}  // namespace kvtrie
