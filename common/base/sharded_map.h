#pragma once

#include <bit>
#include <vector>

namespace kvtrie {

// An Abseil hash map that never rehashes more than a few thousand entries at once, however large it is. It grows by
// linear hashing: one shard after another gives half of its entries to a new last one. So a scan that goes up the
// shards misses no entry, though it may see one twice.
template <typename Shard>
class ShardedMap {
 public:
  using Key = Shard::key_type;
  using Value = Shard::mapped_type;

  static constexpr size_t kMeanShardSize = 1024;

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] const std::vector<Shard>& shards() const { return shards_; }

  // Null if there is none.
  [[nodiscard]] const Value* Find(const Key& key) const { return FindIn(shards_[ShardOf(key)], key); }
  [[nodiscard]] Value* Find(const Key& key) { return FindIn(shards_[ShardOf(key)], key); }

  [[nodiscard]] const Value& at(const Key& key) const { return shards_[ShardOf(key)].at(key); }
  [[nodiscard]] Value& at(const Key& key) { return shards_[ShardOf(key)].at(key); }
  void Prefetch(const Key& key) const { shards_[ShardOf(key)].prefetch(key); }

  // A new one has its type's default. It may move other values, unless the shards keep theirs in nodes.
  Value& operator[](const Key& key) {
    if (size_ >= kMeanShardSize * shards_.size()) Split();
    const auto [place, is_new] = shards_[ShardOf(key)].try_emplace(key);
    size_ += is_new ? 1 : 0;
    return place->second;
  }

  void Erase(const Key& key) { size_ -= shards_[ShardOf(key)].erase(key); }

 private:
  static auto* FindIn(auto& shard, const Key& key) {
    const auto found = shard.find(key);
    return found == shard.end() ? nullptr : &found->second;
  }

  // By bits of the hash that are too high for a shard to use.
  [[nodiscard]] size_t ShardOf(const Key& key) const {
    const size_t index = typename Shard::hasher()(key) >> 32 & mask_;
    return index < shards_.size() ? index : index & mask_ >> 1;
  }

  void Split() {
    const size_t last = shards_.size();
    mask_ = std::bit_ceil(last + 1) - 1;
    Shard& to = shards_.emplace_back();
    Shard& from = shards_[last & mask_ >> 1];
    for (auto entry = from.begin(); entry != from.end();) {
      const auto one = entry++;
      if (ShardOf(one->first) == last) to.insert(from.extract(one));
    }
    from.rehash(0);
  }

  std::vector<Shard> shards_ = std::vector<Shard>(1);
  size_t mask_ = 0;
  size_t size_ = 0;
};

}  // namespace kvtrie
