// One part of a KV view, seen as a matrix with a row for each token.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/kv_view.h"
#include "common/base/token_range.h"

namespace kvtrie {

// The cosines and sines of one Rope for a run of tokens.
class RotationTable {
 public:
  RotationTable(const Rope& rope, TokenRange range);

  [[nodiscard]] const Rope& rope() const { return *rope_; }
  [[nodiscard]] size_t pairs() const { return rope_->frequencies.size(); }
  [[nodiscard]] const float* Cosines(size_t row) const { return &values_[2 * row * pairs()]; }
  [[nodiscard]] const float* Sines(size_t row) const { return Cosines(row) + pairs(); }

 private:
  const Rope* rope_;
  std::vector<float> values_;
};

// Room to reserve after a payload, so that appending the frame's checksum does not copy it.
inline constexpr size_t kSealBytes = 64;

// The keys or the values of one head.
struct HeadSlot {
  const Plane* plane = nullptr;
  uint32_t head = 0;
  uint32_t dim = 0;
  uint32_t column = 0;                      // Where it starts in a row.
  const RotationTable* rotation = nullptr;  // Null for what RoPE leaves alone, and until PrepareRotations.
  uint32_t layer = 0;
  float scale = 1;  // An element stands for itself times this.
  bool holds_keys = false;
};

// Elements that lie in memory without gaps.
struct ElementRun {
  uint8_t* data = nullptr;
  size_t count = 0;
};

// The geometry and the view must be valid together, and must outlive it.
class KvRows {
 public:
  KvRows(const Geometry& geometry, const KvView& view, const Part& part, TokenRange range);

  // Computes each slot's rotation, by the RoPE of a geometry that has the same shape and outlives it.
  void PrepareRotations(const Geometry& with_rope);

  // The slots in columns [begin, end), which then count from zero. It shares this one's rotations.
  [[nodiscard]] KvRows Columns(uint32_t begin, uint32_t end) const;

  [[nodiscard]] std::span<const HeadSlot> slots() const { return slots_; }
  [[nodiscard]] DType dtype() const { return view_->dtype; }
  [[nodiscard]] uint32_t rows() const { return range_.size(); }
  [[nodiscard]] uint32_t width() const { return width_; }
  [[nodiscard]] size_t row_bytes() const { return width_ * ElementBytes(dtype()); }

  [[nodiscard]] uint8_t* At(const HeadSlot& slot, size_t row) const {
    return view_->At(*slot.plane, range_.begin + static_cast<uint32_t>(row), slot.head);
  }

  // Appends the elements, bit for bit, in the order [slot][row][dim].
  void AppendTo(Bytes& out) const;

  // Fills the rows from the first of the `packed_rows` rows that AppendTo wrote.
  void Unpack(const uint8_t* packed, uint32_t packed_rows) const;

  // Between one slot and its elements in the order [row][dim].
  void PackSlot(const HeadSlot& slot, uint8_t* packed) const;
  void UnpackSlot(const uint8_t* packed, const HeadSlot& slot) const;

  // Where a slot's elements lie, in that order. Its dim_stride must be 1.
  void FindRuns(const HeadSlot& slot, std::vector<ElementRun>& runs) const;

 private:
  // How many rows from `row` on lie in memory without gaps, or 1.
  [[nodiscard]] uint32_t AdjacentRows(const HeadSlot& slot, uint32_t row) const;
  [[nodiscard]] uint32_t RowsInPage(uint32_t row) const;

  const KvView* view_;
  TokenRange range_;
  uint32_t width_ = 0;
  std::vector<HeadSlot> slots_;
  std::vector<std::shared_ptr<const RotationTable>> rotations_;
};

}  // namespace kvtrie
