#include "services/storage/memory/free_list.h"

namespace kvtrie {

Stretch FreeList::Add(Stretch stretch) {
  if (ends_.contains(stretch.end)) stretch.end = Remove(stretch.end).end;
  if (const auto after = ends_.lower_bound(stretch.begin); after != ends_.begin()) {
    if (const auto [begin, end] = *std::prev(after); end == stretch.begin) stretch.begin = Remove(begin).begin;
  }
  Insert(stretch);
  return stretch;
}

std::optional<Stretch> FreeList::Take(uint64_t least, uint64_t most, uint64_t least_rest) {
  const auto fit = by_size_.lower_bound({least, 0});
  if (fit == by_size_.end()) return std::nullopt;
  const Stretch whole = Remove(fit->second);
  if (whole.size() < most + least_rest) return whole;
  Insert({whole.begin + most, whole.end});
  return Stretch{whole.begin, whole.begin + most};
}

void FreeList::Insert(Stretch stretch) {
  ends_.emplace(stretch.begin, stretch.end);
  by_size_.emplace(stretch.size(), stretch.begin);
  bytes_ += stretch.size();
}

Stretch FreeList::Remove(uint64_t begin) {
  const Stretch stretch = {begin, ends_.extract(begin).mapped()};
  by_size_.erase({stretch.size(), begin});
  bytes_ -= stretch.size();
  return stretch;
}

}  // namespace kvtrie
