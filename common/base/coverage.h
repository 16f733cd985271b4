#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "common/base/geometry.h"

namespace kvtrie {

// Tracks whether the parts of one segment tile its layers and heads exactly.
class Coverage {
 public:
  explicit Coverage(const Part& whole) : whole_(whole) {}

  // False, with nothing changed, for a part that is empty, lies outside or overlaps an earlier one.
  [[nodiscard]] bool Add(const Part& part) {
    const bool inside = part.layer_begin < part.layer_end && part.layer_end <= whole_.layer_end &&
                        part.head_begin < part.head_end && part.head_end <= whole_.head_end;
    const auto overlaps = [&part](const Part& other) {
      return part.layer_begin < other.layer_end && other.layer_begin < part.layer_end &&
             part.head_begin < other.head_end && other.head_begin < part.head_end;
    };
    if (!inside || std::ranges::any_of(parts_, overlaps)) return false;
    parts_.push_back(part);
    covered_ += Area(part);
    return true;
  }

  [[nodiscard]] bool complete() const { return covered_ == Area(whole_); }

 private:
  static uint64_t Area(const Part& part) {
    return uint64_t{part.layer_end - part.layer_begin} * (part.head_end - part.head_begin);
  }

  Part whole_;
  std::vector<Part> parts_;
  uint64_t covered_ = 0;
};

}  // namespace kvtrie
