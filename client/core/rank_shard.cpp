#include "client/core/rank_shard.h"

#include <algorithm>
#include <numeric>

namespace kvtrie {
namespace {

void AppendLayer(std::vector<Part>& parts, uint32_t layer, uint32_t head_begin, uint32_t head_end) {
  if (!parts.empty() && parts.back() == Part{parts.back().layer_begin, layer, head_begin, head_end}) {
    ++parts.back().layer_end;
  } else {
    parts.push_back({layer, layer + 1, head_begin, head_end});
  }
}

}  // namespace

Result<RankShard> RankShard::Make(const Geometry& model, const Rank& rank) {
  const uint64_t width = rank.tensor_width;
  if (rank.tensor_rank >= width) return Invalid("there is no rank ", rank.tensor_rank, " at a width of ", width);
  RankShard shard;
  shard.tensor_rank_ = rank.tensor_rank;
  shard.tensor_width_ = rank.tensor_width;
  shard.layers_ = rank.layers;
  if (rank.layers.empty()) {
    shard.layers_.resize(model.layers.size());
    std::iota(shard.layers_.begin(), shard.layers_.end(), 0);
  } else if (rank.layers.back() >= model.layers.size() ||
             std::ranges::adjacent_find(rank.layers, std::greater_equal()) != rank.layers.end()) {
    return Invalid("a rank's layers must rise, and be below the model's ", model.layers.size());
  }
  shard.whole_ = width == 1 && shard.layers_.size() == model.layers.size();
  if (!shard.whole_ && model.recurrent) return Invalid("the state of recurrent layers cannot be split over ranks");

  shard.geometry_ = {model.dtype, {}, model.recurrent};
  shard.heads_.resize(model.layers.size());
  const uint32_t most_heads = model.whole().head_end;
  for (const uint32_t layer : shard.layers_) {
    const uint32_t all = model.layers[layer].heads;
    if (all % width != 0 && width % all != 0) {
      return Invalid("the ", all, " KV heads of layer ", layer, " cannot be shared evenly among ", width, " ranks");
    }
    const auto begin = static_cast<uint32_t>(uint64_t{rank.tensor_rank} * all / width);
    const uint32_t end = begin + std::max(all / rank.tensor_width, 1U);
    shard.heads_[layer] = {begin, end, all};
    shard.geometry_.layers.emplace_back(model.layers[layer]).heads = end - begin;
    shard.splits_heads_ = shard.splits_heads_ || end - begin < all;
    AppendLayer(shard.stage_, layer, 0, most_heads);
    AppendLayer(shard.held_, layer, begin, end);
    if (uint64_t{rank.tensor_rank} * all % width == 0) {
      AppendLayer(shard.written_, layer, begin, end == all ? most_heads : end);
    }
  }
  if (shard.whole_) shard.held_ = shard.written_;
  return shard;
}

bool RankShard::Holds(const Part& part) const {
  for (uint32_t layer = part.layer_begin; layer < part.layer_end && !whole_; ++layer) {
    const Heads& heads = heads_[layer];
    if (heads.all == 0 || part.head_begin < heads.begin || std::min(part.head_end, heads.all) > heads.end) return false;
  }
  return true;
}

KvView RankShard::InModel(KvView own) const {
  if (whole_) return own;
  std::vector<LayerView> layers(heads_.size());
  for (size_t index = 0; index < own.layers.size(); ++index) {
    LayerView& layer = layers[layers_[index]] = own.layers[index];
    layer.keys.first_head = layer.values.first_head = heads_[layers_[index]].begin;
  }
  own.layers = std::move(layers);
  return own;
}

}  // namespace kvtrie
