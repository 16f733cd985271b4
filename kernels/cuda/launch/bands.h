// A row's level says how many columns it sends. So rows are sorted by level, and each run of them has a product of its
// own.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/cuda/device/predictive.h"

namespace kvtrie::cuda {

// The multiplications that are thought to take as long as starting one more product: 3 microseconds of an H100.
inline constexpr uint64_t kProductOverhead = uint64_t{1} << 30;

// The rows of some neighbouring levels.
struct Band {
  size_t level_begin = 0;
  size_t level_end = 0;
  uint32_t rows = 0;
  uint32_t columns = 0;
  uint32_t first_position = 0;
};

using RowsByLevel = std::array<uint32_t, predictive::kLevels>;

// The cut of a group's levels that costs least, in padded columns and in products.
std::vector<Band> CutIntoBands(const RowsByLevel& rows, const GroupTables& group, uint64_t product_overhead);

inline uint32_t WidestOf(std::span<const Band> bands) {
  return bands.empty() ? 0 : std::ranges::max(bands, {}, &Band::columns).columns;
}

}  // namespace kvtrie::cuda
