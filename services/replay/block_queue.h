#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <list>

namespace kvtrie {

// Distinct blocks in the order of their pushes. Every call takes constant time.
class BlockQueue {
 public:
  BlockQueue() = default;
  BlockQueue(BlockQueue&&) = default;
  BlockQueue& operator=(BlockQueue&&) = default;

  [[nodiscard]] uint64_t size() const { return order_.size(); }
  [[nodiscard]] bool Contains(uint32_t block) const { return places_.contains(block); }

  // A block that is here already becomes the newest.
  void Push(uint32_t block) {
    if (const auto [place, is_new] = places_.try_emplace(block); is_new) {
      place->second = order_.insert(order_.end(), block);
    } else {
      order_.splice(order_.end(), order_, place->second);
    }
  }

  // Takes the oldest. There must be one.
  uint32_t Pop() {
    const uint32_t block = order_.front();
    Erase(block);
    return block;
  }

  // Whether it was here.
  bool Erase(uint32_t block) {
    const auto place = places_.extract(block);
    if (place) order_.erase(place.mapped());
    return !place.empty();
  }

 private:
  std::list<uint32_t> order_;
  absl::flat_hash_map<uint32_t, std::list<uint32_t>::iterator> places_;
};

}  // namespace kvtrie
