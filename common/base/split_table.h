#pragma once

#include <bit>
#include <vector>

namespace kvtrie {

// An Abseil hash map or set that never rehashes more than a few thousand elements at once, however large it is. It
// grows by linear hashing: one bucket after another gives half of its elements to a new last one. So a scan that goes
// up the buckets misses no element, though it may see one twice.
template <typename Bucket>
class SplitTable {
 public:
  using Element = Bucket::value_type;

  static constexpr size_t kMeanBucketSize = 1024;

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }

  // Null if there is none.
  [[nodiscard]] const Element* Find(const auto& key) const {
    const Bucket& bucket = buckets_[BucketOf(key)];
    const auto found = bucket.find(key);
    return found == bucket.end() ? nullptr : &*found;
  }

  // Returns the element with that key, which may be an earlier one. It may move others.
  auto& Insert(const Element& element) {
    if (size_ >= kMeanBucketSize * buckets_.size()) Split();
    const auto [place, is_new] = buckets_[BucketOf(KeyOf(element))].insert(element);
    size_ += is_new ? 1 : 0;
    return *place;
  }

  void Erase(const auto& key) { size_ -= buckets_[BucketOf(key)].erase(key); }

 private:
  static const auto& KeyOf(const Element& element) {
    if constexpr (requires { element.first; }) {
      return element.first;
    } else {
      return element;
    }
  }

  // By bits of the hash that are too high for a bucket to use.
  [[nodiscard]] size_t BucketOf(const auto& key) const {
    const size_t index = typename Bucket::hasher()(key) >> 32 & mask_;
    return index < buckets_.size() ? index : index & mask_ >> 1;
  }

  void Split() {
    const size_t last = buckets_.size();
    mask_ = std::bit_ceil(last + 1) - 1;
    Bucket& to = buckets_.emplace_back();
    Bucket& from = buckets_[last & mask_ >> 1];
    for (auto element = from.begin(); element != from.end();) {
      const auto one = element++;
      if (BucketOf(KeyOf(*one)) == last) to.insert(from.extract(one));
    }
    from.rehash(0);
  }

  std::vector<Bucket> buckets_ = std::vector<Bucket>(1);
  size_t mask_ = 0;
  size_t size_ = 0;
};

}  // namespace kvtrie
