#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>

namespace kvtrie {

struct Stretch {
  uint64_t begin = 0;
  uint64_t end = 0;

  [[nodiscard]] uint64_t size() const { return end - begin; }
};

// Ranges of offsets, which join when they touch.
class FreeList {
 public:
  // Returns the range that it has become part of.
  Stretch Add(Stretch stretch);

  // Up to `most`, from the smallest range that has at least `least`. A rest of under `least_rest` comes along.
  std::optional<Stretch> Take(uint64_t least, uint64_t most, uint64_t least_rest = 1);

  [[nodiscard]] uint64_t ranges() const { return ends_.size(); }
  [[nodiscard]] uint64_t bytes() const { return bytes_; }

 private:
  void Insert(Stretch stretch);
  Stretch Remove(uint64_t begin);

  std::map<uint64_t, uint64_t> ends_;                // By beginning.
  std::set<std::pair<uint64_t, uint64_t>> by_size_;  // Size and beginning.
  uint64_t bytes_ = 0;
};

}  // namespace kvtrie
