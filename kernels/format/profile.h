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
#include "kernels/format/weights.h"

namespace kvtrie {

inline constexpr int kProfileVersion = 2;

// One group's share of the network that says what an error in a token costs.
struct GroupImportance {
  std::span<const float> bias;         // [kHiddenUnits]
  std::span<const float> energy;       // [kHiddenUnits]: times log2 of the residual's scale.
  std::span<const float> output;       // [kHiddenUnits]: from the rectified units to log2 of the cost.
  float offset = 0;                    // Of that logarithm.
  float floor = 0;                     // Added to the cost, since any token may be asked about later.
  std::span<const float> by_distance;  // Its factor, by distance from the prompt's end. The last holds from there on.
};

// The layers that share one transform. A token's row lists them in order: all heads' keys, then all heads' values.
struct GroupModel {
  uint32_t layer_begin = 0;
  uint32_t layer_end = 0;
  std::span<const float> mean;  // [width]
  ScaledMatrix predictor;       // [features, width]: a token's features to its expected row, less the mean.
  Weights chain;                // [chained columns of the groups before, columns]; no rows in a span's first group.
  uint32_t chained_columns = 0;
  ScaledMatrix synthesis;  // [kRefinedColumns + columns, width]: the refinements come first.

  // The rest is the encoder's.
  std::span<const float> input_scale;  // [width]: applied to a residual before the survey and the analysis.
  ScaledMatrix analysis;               // [width, columns]
  // [width, kHiddenUnits + probes]. Probe p adds up directions 32p to 32p + 31 with random signs, so its square
  // estimates their energy without their being computed.
  ScaledMatrix survey;
  GroupImportance importance;
  std::span<const float> rounding_noise;  // [probes]: the error that seven-bit weights add, as a share of the energy.
};

// The groups that share a frame.
struct SpanModel {
  size_t group_begin = 0;
  size_t group_end = 0;
  ScaledMatrix token_importance;               // [features, kHiddenUnits]
  std::span<const float> position_importance;  // [kHiddenUnits]: times log2 of the position.
  ScaledMatrix signature;                      // [the first group's width, kSignatureUnits]
  Weights token_signatures;                    // [kSignatureUnits, vocabulary]
  std::span<const int32_t> token_penalty;      // [vocabulary]
};

// How one quality codes one group.
struct GroupTuning {
  std::span<const int32_t> columns_by_level;  // How many columns a token sends; multiples of rans::kLanes.
  std::span<const float> allowed_error;       // By level, in squared steps: what the guard lets pass.
  std::span<const float> chain_scale;         // [columns]: from the chain's sums to ticks.
  std::span<const float> chain_gain;          // [chained columns]: from ticks to the bytes that later groups take.
  MatrixView<const int8_t> taps;              // [match length * kContexts + context, columns]
  std::span<const uint8_t> spread;            // [columns]
};

struct QualityTuning {
  float step = 0;
  rans::Tables tables;
  std::vector<GroupTuning> groups;
};

// A sequence's first token is sent as each value's distance from its mean. It is empty in a profile of format 1.
struct FirstTokenModel {
  std::span<const float> mean;  // [the model's width]
  std::span<const float> step;
  std::span<const uint8_t> table;
};

// How `exact` predicts the keys or the values of one layer, from the token and from the end of its row so far.
struct PlaneModel {
  Weights weights;                  // [features + context, width]
  std::span<const int32_t> unit;    // [width], as exponents of two.
  std::span<const int32_t> mean;    // [width], in units.
  std::span<const int32_t> gain;    // [width]: from sums to units.
  std::span<const int32_t> shrink;  // [width]: from units to context.
  std::span<const uint8_t> spread;  // [width]
  std::span<const int32_t> turns;   // [rotated pairs]: 2^-32 turns a position.
};

struct ExactModel {
  std::vector<PlaneModel> planes;  // Two for each layer.
  std::span<const int16_t> sines;
  rans::Tables tables;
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

  // Fails unless the shapes and any RoPE are those of the calibration. The dtype is free.
  [[nodiscard]] Status Fits(const Geometry& geometry) const;

  // Whose RoPE a codec undoes: the model's, or the calibration's for an engine that states none.
  [[nodiscard]] const Geometry& WithRope(const Geometry& model) const { return model.has_rope() ? model : geometry_; }
  void WithRope(const Geometry&& model) const = delete;

  // [vocabulary, features]
  [[nodiscard]] MatrixView<const int8_t> token_features() const { return token_features_; }
  [[nodiscard]] std::span<const GroupModel> groups() const { return groups_; }
  [[nodiscard]] std::span<const SpanModel> spans() const { return spans_; }
  [[nodiscard]] const FirstTokenModel& first_token() const { return first_token_; }
  [[nodiscard]] const ExactModel& exact() const { return exact_; }

  // `quality` must be lossy.
  [[nodiscard]] const QualityTuning& tuning(Quality quality) const {
    return tunings_.at(static_cast<size_t>(quality) - 1);
  }

  // One part for each span.
  [[nodiscard]] std::vector<Part> Parts() const;
  [[nodiscard]] Result<const SpanModel*> SpanOf(const Part& part) const;

 private:
  explicit Profile(ProfileSource source) : source_(std::move(source)) {}

  void ReadLayers(TensorReader& reader);
  void ReadSpans(TensorReader& reader);
  void ReadGroup(TensorReader& reader, size_t span_begin, uint32_t layer_end);
  void ReadFirstToken(TensorReader& reader);
  Status ReadTuning(TensorReader& reader, Quality quality);
  Status ReadExact(TensorReader& reader);

  ProfileSource source_;
  Geometry geometry_;
  MatrixView<const int8_t> token_features_;
  std::vector<GroupModel> groups_;
  std::vector<SpanModel> spans_;
  std::vector<QualityTuning> tunings_;
  FirstTokenModel first_token_;
  ExactModel exact_;
};

}  // namespace kvtrie
