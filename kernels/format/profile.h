// What calibration learnt about one checkpoint. docs/formats.md lists the tensors.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/base/geometry.h"
#include "common/base/quality.h"
#include "kernels/format/rans.h"
#include "kernels/format/tensors.h"

namespace kvtrie {

inline constexpr int kProfileVersion = 1;

// A real matrix, held as seven-bit weights and a scale for each column.
struct ScaledMatrix {
  MatrixView<const int8_t> weights;
  std::span<const float> scale;
};

// The layers that share one transform. A token's row lists them in order: all heads' keys, then all heads' values.
struct GroupModel {
  uint32_t layer_begin = 0;
  uint32_t layer_end = 0;
  std::span<const float> mean;         // [width]
  ScaledMatrix predictor;              // [features, width]: a token's features to its expected row, less the mean.
  std::span<const float> input_scale;  // [width]: applied to a residual before the analysis.
  ScaledMatrix analysis;               // [width, columns]
  ScaledMatrix synthesis;              // [kRefinedColumns + columns, width]: the refinements come first.
};

// How one quality codes one group.
struct GroupTuning {
  std::span<const int32_t> columns_by_level;  // How many columns a token sends; multiples of rans::kLanes.
  MatrixView<const int8_t> taps;              // [match length * kContexts + context, columns]
  std::span<const uint8_t> spread;            // [columns]
};

struct QualityTuning {
  float step = 0;
  rans::Tables tables;
  std::vector<GroupTuning> groups;
};

// A profile's tensors, as some container gave them.
struct ProfileSource {
  Digest hash{};
  std::string checkpoint;
  TensorMap tensors;
  std::shared_ptr<const void> memory;  // Keeps the tensors' bytes alive.
};

// Immutable, and checked so that no frame can make a codec leave its bounds.
class Profile {
 public:
  static Result<std::shared_ptr<const Profile>> Make(ProfileSource source);

  [[nodiscard]] const Digest& hash() const { return source_.hash; }

  // The digest of the checkpoint's weight files.
  [[nodiscard]] const std::string& checkpoint() const { return source_.checkpoint; }

  // Fails unless the shapes and the RoPE are those of the calibration. The dtype is free.
  [[nodiscard]] Status Fits(const Geometry& geometry) const;

  // [vocabulary, features]
  [[nodiscard]] MatrixView<const int8_t> token_features() const { return token_features_; }
  [[nodiscard]] std::span<const GroupModel> groups() const { return groups_; }

  // `quality` must be lossy.
  [[nodiscard]] const QualityTuning& tuning(Quality quality) const {
    return tunings_.at(static_cast<size_t>(quality) - 1);
  }

  // The level of fineness for the token at `position` in a prompt of `length` tokens.
  [[nodiscard]] uint8_t LevelAt(uint32_t position, uint32_t length) const;

 private:
  explicit Profile(ProfileSource source) : source_(std::move(source)) {}

  void ReadLayers(TensorReader& reader);
  void ReadGroups(TensorReader& reader);
  Status ReadTuning(TensorReader& reader, Quality quality);

  ProfileSource source_;
  Geometry geometry_;
  MatrixView<const int8_t> token_features_;
  std::span<const uint8_t> head_levels_;
  std::span<const uint8_t> tail_levels_;
  std::vector<GroupModel> groups_;
  std::vector<QualityTuning> tunings_;
};

}  // namespace kvtrie
