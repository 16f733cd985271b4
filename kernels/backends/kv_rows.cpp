#include "kernels/backends/kv_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "common/base/copy.h"

namespace kvtrie {
namespace {

template <auto kCopyAdjacent>
void CopyElements(const uint8_t* from, int64_t from_stride, uint8_t* to, int64_t to_stride, size_t count, size_t size) {
  if (from_stride == 1 && to_stride == 1) {
    kCopyAdjacent({from, count * size}, to);
    return;
  }
  const auto step = static_cast<int64_t>(size);
  for (int64_t index = 0; std::cmp_less(index, count); ++index) {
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
    const auto add_heads = [&](const Plane& plane, uint32_t dim, float scale) {
      for (uint32_t head = part.head_begin; dim > 0 && head < std::min(part.head_end, layer.heads); ++head) {
        slots_.push_back({.plane = &plane,
                          .head = head,
                          .dim = dim,
                          .column = width_,
                          .layer = index,
                          .scale = scale,
                          .holds_keys = &plane == &view.layers[index].keys});
        width_ += dim;
      }
    };
    add_heads(view.layers[index].keys, layer.key_dim, layer.key_scale);
    add_heads(view.layers[index].values, layer.value_dim, layer.value_scale);
  }
}

void KvRows::PrepareRotations(const Geometry& with_rope) {
  for (HeadSlot& slot : slots_) {
    const Rope& rope = with_rope.layers[slot.layer].rope;
    if (!slot.holds_keys || rope.frequencies.empty()) continue;
    if (rotations_.empty() || rotations_.back()->rope() != rope) {
      rotations_.push_back(std::make_shared<const RotationTable>(rope, range_));
    }
    slot.rotation = rotations_.back().get();
  }
}

KvRows KvRows::Columns(uint32_t begin, uint32_t end) const {
  KvRows share = *this;
  std::erase_if(share.slots_, [=](const HeadSlot& slot) { return slot.column < begin || slot.column >= end; });
  for (HeadSlot& slot : share.slots_) slot.column -= begin;
  share.width_ = end - begin;
  return share;
}

void KvRows::AppendTo(Bytes& out) const {
  out.reserve(out.size() + rows() * row_bytes() + kSealBytes);
  for (const HeadSlot& slot : slots_) {
    const size_t vector_bytes = ElementBytes(dtype()) * slot.dim;
    if (slot.plane->dim_stride != 1) {
      out.resize(out.size() + vector_bytes * rows());
      PackSlot(slot, out.data() + out.size() - vector_bytes * rows());
      continue;
    }
    // Resizing would write every byte twice.
    for (uint32_t row = 0; row < rows();) {
      const uint32_t run = AdjacentRows(slot, row);
      AppendBytes(out, {At(slot, row), vector_bytes * run});
      row += run;
    }
  }
}

void KvRows::Unpack(const uint8_t* packed, uint32_t packed_rows) const {
  for (const HeadSlot& slot : slots_) UnpackSlot(packed + ElementBytes(dtype()) * slot.column * packed_rows, slot);
}

void KvRows::PackSlot(const HeadSlot& slot, uint8_t* packed) const {
  const size_t size = ElementBytes(dtype());
  for (uint32_t row = 0; row < rows();) {
    const uint32_t run = AdjacentRows(slot, row);
    CopyElements<CopyBytes>(At(slot, row), slot.plane->dim_stride, packed + size * slot.dim * row, 1,
                            size_t{slot.dim} * run, size);
    row += run;
  }
}

void KvRows::UnpackSlot(const uint8_t* packed, const HeadSlot& slot) const {
  const size_t size = ElementBytes(dtype());
  for (uint32_t row = 0; row < rows();) {
    const uint32_t run = AdjacentRows(slot, row);
    CopyElements<CopyPastCache>(packed + size * slot.dim * row, 1, At(slot, row), slot.plane->dim_stride,
                                size_t{slot.dim} * run, size);
    row += run;
  }
}

void KvRows::FindRuns(const HeadSlot& slot, std::vector<ElementRun>& runs) const {
  const int64_t stride = slot.plane->token_stride * static_cast<int64_t>(ElementBytes(dtype()));
  const bool adjacent = slot.plane->token_stride == slot.dim;
  runs.resize(rows());
  auto run = runs.begin();
  for (uint32_t row = 0; row < rows();) {
    const uint32_t in_page = RowsInPage(row);
    uint8_t* const start = At(slot, row);
    if (adjacent) *run++ = {start, size_t{slot.dim} * in_page};
    for (int64_t step = 0; !adjacent && step < in_page; ++step) *run++ = {start + step * stride, slot.dim};
    row += in_page;
  }
  runs.erase(run, runs.end());
}

uint32_t KvRows::AdjacentRows(const HeadSlot& slot, uint32_t row) const {
  return slot.plane->dim_stride == 1 && slot.plane->token_stride == slot.dim ? RowsInPage(row) : 1;
}

uint32_t KvRows::RowsInPage(uint32_t row) const {
  const uint32_t page = view_->page_tokens;
  return page == 0 ? rows() - row : std::min(rows() - row, page - (range_.begin + row) % page);
}

}  // namespace kvtrie
