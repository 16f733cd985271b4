#pragma once

#include <deque>
#include <vector>

#include "common/base/random_id.h"
#include "services/entry_id.h"

namespace kvtrie {

// The latest entries of one tenant that came or went, for any number of subscribers. It keeps nothing until one reads
// it, and stops again once all have fallen off its end. Its owner serialises the calls.
class Journal {
 public:
  struct Position {
    uint64_t journal = 0;  // Differs each time that one starts.
    uint64_t next = 0;
  };

  void Add(EntryId id) {
    if (id_ == 0) return;
    if (end_ - last_read_at_ == capacity_) {
      *this = {};
      return;
    }
    if (changes_.size() == capacity_) changes_.pop_front();
    changes_.push_back(id);
    ++end_;
  }

  // Starts it if need be, and returns its end.
  Position Subscribe(size_t capacity) {
    if (id_ == 0) {
      id_ = RandomId();
      capacity_ = capacity;
    }
    last_read_at_ = end_;
    return {id_, end_};
  }

  [[nodiscard]] bool Holds(const Position& position) const {
    return position.journal == id_ && position.next <= end_ && end_ - position.next <= changes_.size();
  }

  // Up to `count` changes, from a position that it holds.
  [[nodiscard]] std::vector<EntryId> Read(const Position& position, size_t count) const {
    const size_t left = end_ - position.next;
    const auto first = changes_.end() - static_cast<ptrdiff_t>(left);
    return {first, first + static_cast<ptrdiff_t>(std::min(left, count))};
  }

 private:
  uint64_t id_ = 0;
  size_t capacity_ = 0;
  uint64_t end_ = 0;
  uint64_t last_read_at_ = 0;
  std::deque<EntryId> changes_;
};

}  // namespace kvtrie
