#include "kernels/format/profile.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "kernels/format/ladder.h"
#include "kernels/format/predictive.h"

namespace kvtrie {
namespace {

constexpr uint64_t kAny = TensorReader::kAnySize;

// A model cast to bfloat16 as a whole rounds its table of frequencies by up to 2^-8.
constexpr float kFrequencyTolerance = 0.005F;

// Keeps a frame's workspace, and the frame itself, within bounds.
constexpr uint64_t kMaxSpanValues = kMaxLayerValues;
constexpr uint64_t kMaxFeatures = 4096;
constexpr uint64_t kMaxVocabulary = 1 << 24;

bool SameRotation(const Rope& one, const Rope& other) {
  const auto close = [](float left, float right) {
    return std::abs(left - right) <= kFrequencyTolerance * std::abs(left) + 1e-7F;
  };
  return one.pairing == other.pairing && close(one.gain, other.gain) &&
         std::ranges::equal(one.frequencies, other.frequencies, close);
}

}  // namespace

Result<std::shared_ptr<const Profile>> Profile::Make(ProfileSource source) {
  const std::shared_ptr<Profile> profile(new Profile(std::move(source)));
  TensorReader reader(profile->source_.tensors);
  profile->ReadLayers(reader);
  KVTRIE_RETURN_IF_ERROR(reader.status());
  KVTRIE_RETURN_IF_ERROR(Validate(profile->geometry_));

  const auto features = profile->token_features_ = reader.Matrix<int8_t>("token_features", kAny, kAny);
  reader.Require(
      features.rows > 0 && features.rows <= kMaxVocabulary && features.columns > 0 && features.columns <= kMaxFeatures,
      "token_features", "is empty or too large");
  profile->ReadSpans(reader);
  profile->ReadFirstToken(reader);
  KVTRIE_RETURN_IF_ERROR(reader.status());
  KVTRIE_RETURN_IF_ERROR(profile->ReadExact(reader));
  for (const Quality quality : kLossyQualities) KVTRIE_RETURN_IF_ERROR(profile->ReadTuning(reader, quality));
  return std::shared_ptr<const Profile>(profile);
}

void Profile::ReadLayers(TensorReader& reader) {
  const MatrixView<const int32_t> layers = reader.Matrix<int32_t>("layers", kAny, 5);
  const std::span<const float> gains = reader.Finite("rope_gains", layers.rows);
  std::span<const float> frequencies = reader.Finite("rope_frequencies", kAny);
  for (size_t index = 0; index < gains.size(); ++index) {
    const auto field = [&](size_t column) { return static_cast<uint32_t>(layers.Row(index)[column]); };
    const uint32_t pairs = field(3);
    reader.Require(pairs <= frequencies.size() && field(4) <= 1, "layers", "describes an impossible RoPE");
    if (!reader.status().ok()) return;
    const Rope rope = {
        {frequencies.begin(), frequencies.begin() + pairs}, static_cast<RopePairing>(field(4)), gains[index]};
    geometry_.layers.push_back({field(0), field(1), field(2), rope});
    frequencies = frequencies.subspan(pairs);
  }
}

void Profile::ReadSpans(TensorReader& reader) {
  using predictive::kHiddenUnits;
  using predictive::kSignatureUnits;
  const std::span<const int32_t> group_ends =
      reader.Within<int32_t>("group_ends", kAny, 1, static_cast<int32_t>(geometry_.layers.size()));
  for (const int32_t end : reader.Within<int32_t>("span_ends", kAny, 1, static_cast<int32_t>(group_ends.size()))) {
    const size_t begin = groups_.size();
    reader.Require(std::cmp_greater(end, begin), "span_ends", "is out of order");
    while (reader.status().ok() && std::cmp_less(groups_.size(), end))
      ReadGroup(reader, begin, static_cast<uint32_t>(group_ends[groups_.size()]));
    if (!reader.status().ok()) return;
    reader.Require(geometry_.Width(groups_[begin].layer_begin, groups_.back().layer_end) <= kMaxSpanValues, "span_ends",
                   "makes a span too wide");

    const std::string prefix = Concat("span", spans_.size(), '.');
    const size_t vocabulary = token_features_.rows;
    spans_.push_back(
        {.group_begin = begin,
         .group_end = groups_.size(),
         .token_importance = reader.Scaled(prefix + "token_importance", token_features_.columns, kHiddenUnits),
         .position_importance = reader.Finite(prefix + "position_importance", kHiddenUnits),
         .signature = reader.Scaled(prefix + "signature", groups_[begin].mean.size(), kSignatureUnits),
         .token_signatures = reader.Packed(prefix + "token_signatures", kSignatureUnits, vocabulary),
         .token_penalty = reader.Within<int32_t>(prefix + "token_penalty", vocabulary, 0, 1 << 30)});
  }
  reader.Require(!groups_.empty() && groups_.back().layer_end == geometry_.layers.size(), "span_ends",
                 "does not reach the last layer");
}

void Profile::ReadGroup(TensorReader& reader, size_t span_begin, uint32_t layer_end) {
  using predictive::kHiddenUnits;
  const size_t index = groups_.size();
  const uint32_t layer_begin = index == 0 ? 0 : groups_.back().layer_end;
  reader.Require(layer_end > layer_begin, "group_ends", "is out of order");
  const uint64_t width = geometry_.Width(layer_begin, layer_end);
  const std::string prefix = Concat("group", index, '.');
  const std::span<const int32_t> sizes =
      reader.Within<int32_t>(prefix + "columns", 2, rans::kLanes, predictive::kMaxColumns);
  const std::span<const float> offsets = reader.Finite(prefix + "importance_offsets", 2);
  if (!reader.status().ok()) return;
  const auto columns = static_cast<uint32_t>(sizes[0]);
  const auto chained = static_cast<uint32_t>(sizes[1]);
  reader.Require(columns % rans::kLanes == 0 && chained % rans::kLanes == 0 && chained <= columns, prefix + "columns",
                 "is not a usable multiple of 32");

  size_t chain_rows = 0;
  for (size_t earlier = index - std::min(index - span_begin, predictive::kChainedGroups); earlier < index; ++earlier)
    chain_rows += groups_[earlier].chained_columns;
  const uint64_t probes = RoundUp(width, rans::kLanes) / rans::kLanes;
  groups_.push_back({.layer_begin = layer_begin,
                     .layer_end = layer_end,
                     .mean = reader.Finite(prefix + "mean", width),
                     .predictor = reader.Scaled(prefix + "predictor", token_features_.columns, width),
                     .chain = reader.Packed(prefix + "chain", chain_rows, columns),
                     .chained_columns = chained,
                     .synthesis = reader.Scaled(prefix + "synthesis", predictive::kRefinedColumns + columns, width),
                     .input_scale = reader.Finite(prefix + "input_scale", width),
                     .analysis = reader.Scaled(prefix + "analysis", width, columns),
                     .survey = reader.Scaled(prefix + "survey", width, kHiddenUnits + probes),
                     .importance = {.bias = reader.Finite(prefix + "importance_bias", kHiddenUnits),
                                    .energy = reader.Finite(prefix + "importance_energy", kHiddenUnits),
                                    .output = reader.Finite(prefix + "importance_output", kHiddenUnits),
                                    .offset = offsets[0],
                                    .floor = offsets[1],
                                    .by_distance = reader.Finite(prefix + "importance_by_distance", kAny)},
                     .rounding_noise = reader.Finite(prefix + "rounding_noise", probes)});
  reader.Require(!groups_.back().importance.by_distance.empty(), prefix + "importance_by_distance", "is empty");
}

void Profile::ReadFirstToken(TensorReader& reader) {
  if (!source_.tensors.contains("first_token.mean")) return;
  const uint64_t width = geometry_.Width(0, static_cast<uint32_t>(geometry_.layers.size()));
  first_token_ = {reader.Finite("first_token.mean", width),
                  reader.Within<float>("first_token.step", width, FLT_MIN, FLT_MAX),
                  reader.Within<uint8_t>("first_token.table", width, 0, predictive::kLastSymbolTable)};
}

Status Profile::ReadTuning(TensorReader& reader, Quality quality) {
  const std::string prefix = Concat(QualityName(quality), '.');
  std::vector<GroupTuning> groups;
  for (const GroupModel& model : groups_) {
    const std::string name = Concat(prefix, "group", groups.size(), '.');
    const size_t columns = model.analysis.weights.columns;
    const std::span<const int32_t> by_level = reader.Vector<int32_t>(name + "columns", predictive::kLevels);
    const auto sendable = [columns](uint32_t count) {
      return count > 0 && count <= columns && count % rans::kLanes == 0;
    };
    reader.Require(std::ranges::all_of(by_level, sendable), name + "columns", "is not a usable multiple of 32");
    groups.push_back({
        .columns_by_level = by_level,
        .allowed_error = reader.Finite(name + "allowed_error", predictive::kLevels),
        .chain_scale = reader.Finite(name + "chain_scale", columns),
        .chain_gain = reader.Finite(name + "chain_gain", model.chained_columns),
        .taps =
            reader.Matrix<int8_t>(name + "taps", uint64_t{predictive::kMatchLengths} * predictive::kContexts, columns),
        .spread = reader.Within<uint8_t>(name + "spread", columns, 0, predictive::kSpreads - 1),
    });
  }
  const std::span<const float> step = reader.Finite(prefix + "step", 1);
  reader.Require(!step.empty() && step[0] > 0, prefix + "step", "is not positive");
  const auto frequencies = reader.Matrix<int16_t>(prefix + "frequencies", predictive::kTables, rans::kLetters);
  KVTRIE_RETURN_IF_ERROR(reader.status());
  Result<rans::Tables> tables = rans::Tables::Make(frequencies);
  KVTRIE_RETURN_IF_ERROR(tables.status());
  tunings_.push_back({step[0], *std::move(tables), std::move(groups)});
  return {};
}

Status Profile::ReadExact(TensorReader& reader) {
  const std::span<const int32_t> contexts =
      reader.Within<int32_t>("exact.contexts", 2 * geometry_.layers.size(), 0, kMaxSpanValues);
  for (const Part& part : Parts()) {
    size_t before = 0;
    for (size_t plane = size_t{2} * part.layer_begin; plane < size_t{2} * part.layer_end; ++plane) {
      KVTRIE_RETURN_IF_ERROR(reader.status());
      const LayerGeometry& layer = geometry_.layers[plane / 2];
      const bool keys = plane % 2 == 0;
      const size_t width = size_t{layer.heads} * (keys ? layer.key_dim : layer.value_dim);
      const auto context = static_cast<size_t>(contexts[plane]);
      reader.Require(context <= before, "exact.contexts", "reaches outside its span");
      const std::string name = Concat("exact.plane", plane, '.');
      exact_.planes.push_back(
          {.weights = reader.Packed(name + "weights", token_features_.columns + context, width),
           .unit = reader.Within<int32_t>(name + "unit", width, -ladder::kMaxUnitExponent, ladder::kMaxUnitExponent),
           .mean = reader.Within<int32_t>(name + "mean", width, -ladder::kMaxFixed, ladder::kMaxFixed),
           .gain = reader.Within<int32_t>(name + "gain", width, 0, ladder::kMaxGain),
           .shrink = reader.Within<int32_t>(name + "shrink", width, 0, ladder::kMaxGain),
           .spread = reader.Within<uint8_t>(name + "spread", width, 0, ladder::kSpreads - 1),
           .turns = reader.Vector<int32_t>(name + "turns", keys ? layer.rope.frequencies.size() : 0)});
      before += width;
    }
  }
  constexpr int16_t kOne = 1 << ladder::kSineBits;
  exact_.sines = reader.Within<int16_t>("exact.sines", uint64_t{1} << ladder::kPhaseBits, -kOne, kOne);
  const auto frequencies = reader.Matrix<int16_t>("exact.frequencies", ladder::kTables, rans::kLetters);
  KVTRIE_RETURN_IF_ERROR(reader.status());
  Result<rans::Tables> tables = rans::Tables::Make(frequencies);
  KVTRIE_RETURN_IF_ERROR(tables.status());
  exact_.tables = *std::move(tables);
  return {};
}

Status Profile::Fits(const Geometry& geometry) const {
  if (geometry.layers.size() != geometry_.layers.size()) {
    return Invalid("the profile is for ", geometry_.layers.size(), " layers, and the model has ",
                   geometry.layers.size());
  }
  for (size_t index = 0; index < geometry.layers.size(); ++index) {
    const LayerGeometry& ours = geometry_.layers[index];
    const LayerGeometry& theirs = geometry.layers[index];
    if (ours.heads != theirs.heads || ours.key_dim != theirs.key_dim || ours.value_dim != theirs.value_dim) {
      return Invalid("the profile is for other heads than the model has in layer ", index);
    }
    if (geometry.has_rope() && !SameRotation(ours.rope, theirs.rope)) {
      return Invalid("the profile was calibrated with other RoPE settings than the model has in layer ", index);
    }
  }
  return {};
}

std::vector<Part> Profile::Parts() const {
  std::vector<Part> parts;
  parts.reserve(spans_.size());
  for (const SpanModel& span : spans_)
    parts.push_back(geometry_.Layers(groups_[span.group_begin].layer_begin, groups_[span.group_end - 1].layer_end));
  return parts;
}

Result<const SpanModel*> Profile::SpanOf(const Part& part) const {
  const std::vector<Part> parts = Parts();
  const auto found = std::ranges::find(parts, part);
  if (found == parts.end()) return Invalid("the part is not one of the profile's spans of layers");
  return &spans_[static_cast<size_t>(found - parts.begin())];
}

}  // namespace kvtrie
