#include "kernels/cuda/launch/bands.h"

#include <tuple>

namespace kvtrie::cuda {

std::vector<Band> CutIntoBands(const RowsByLevel& rows, const GroupTables& group, uint64_t product_overhead) {
  using predictive::kLevels;
  std::array<uint64_t, kLevels + 1> cost{};
  std::array<Band, kLevels + 1> last;
  for (size_t end = 1; end <= kLevels; ++end) {
    cost[end] = UINT64_MAX;
    for (Band band = {end, end}; band.level_begin-- > 0;) {
      band.rows += rows[band.level_begin];
      if (rows[band.level_begin] > 0) band.columns = std::max<uint32_t>(band.columns, group.columns[band.level_begin]);
      const uint64_t total = cost[band.level_begin] + (band.rows == 0 ? 0 : product_overhead) +
                             uint64_t{band.rows} * band.columns * group.own_stride;
      if (total < cost[end]) std::tie(cost[end], last[end]) = std::pair(total, band);
    }
  }
  std::vector<Band> bands;
  uint32_t position = 0;
  for (size_t end = kLevels; end > 0; end = last[end].level_begin) {
    bands.emplace_back(last[end]).first_position = position;
    position += last[end].rows;
  }
  return bands;
}

}  // namespace kvtrie::cuda
