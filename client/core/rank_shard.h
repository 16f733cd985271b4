// The layers and heads that one rank of a parallel engine holds.
#pragma once

#include <vector>

#include "client/types/rank.h"
#include "common/base/kv_view.h"

namespace kvtrie {

// Immutable, so any thread may call.
class RankShard {
 public:
  static Result<RankShard> Make(const Geometry& model, const Rank& rank);

  // Whether it is all of the model.
  [[nodiscard]] bool whole() const { return whole_; }

  [[nodiscard]] uint32_t tensor_rank() const { return tensor_rank_; }
  [[nodiscard]] uint32_t tensor_width() const { return tensor_width_; }

  // Whether other ranks hold other heads of its layers. Those of latent attention all hold the same.
  [[nodiscard]] bool splits_heads() const { return splits_heads_; }

  // The model's number for each of its layers, and those layers with its own heads.
  [[nodiscard]] const std::vector<uint32_t>& layers() const { return layers_; }
  [[nodiscard]] const Geometry& geometry() const { return geometry_; }

  // The written parts of all ranks tile the model: a head that several ranks hold is left to the first.
  [[nodiscard]] const std::vector<Part>& held() const { return held_; }
  [[nodiscard]] const std::vector<Part>& written() const { return written_; }

  // Its layers, with all heads.
  [[nodiscard]] const std::vector<Part>& stage() const { return stage_; }

  // Whether it has all that a frame of this part holds.
  [[nodiscard]] bool Holds(const Part& part) const;

  // The rank's own view, with layers and heads numbered as in the model.
  [[nodiscard]] KvView InModel(KvView own) const;

 private:
  // For each layer of the model.
  struct Heads {
    uint32_t begin = 0;
    uint32_t end = 0;
    uint32_t all = 0;
  };

  RankShard() = default;

  bool whole_ = false;
  bool splits_heads_ = false;
  uint32_t tensor_rank_ = 0;
  uint32_t tensor_width_ = 1;
  std::vector<uint32_t> layers_;
  Geometry geometry_;
  std::vector<Heads> heads_;
  std::vector<Part> held_;
  std::vector<Part> written_;
  std::vector<Part> stage_;
};

}  // namespace kvtrie
