#include "tests/support/real_shapes.h"

#include <cmath>

#include "kernels/format/ladder.h"
#include "kernels/format/predictive.h"
#include "tests/support/random.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

using predictive::kHiddenUnits;
using predictive::kLevels;
using predictive::kSignatureUnits;

// As calibration chooses them for large models.
constexpr size_t kGroupWidth = 4096;
constexpr size_t kSpanWidth = 16384;
constexpr size_t kFeatures = 512;
constexpr int32_t kChained = 512;

constexpr size_t kVocabulary = 128256;
constexpr float kWeightRms = 37;

class ProfileMaker : TensorBuilder {
 public:
  ProfileMaker(const Geometry& geometry, Guarding guarding) : geometry_(&geometry), guarding_(guarding) {
    constexpr size_t kBytes = kGroupWidth * (predictive::kMaxColumns + 64);
    SetTensor("shared", {kBytes}, random_.Many<uint8_t>(kBytes, 0, 127));
    shared_ = tensors().extract("shared").mapped().bytes.data();
  }

  ProfileSource Make() {
    AddLayers();
    SetTensor("token_features", {kVocabulary, kFeatures}, random_.Many<int8_t>(kVocabulary * kFeatures, -127, 127));
    std::vector<int32_t> group_ends;
    std::vector<int32_t> span_ends;
    const auto layers = static_cast<uint32_t>(geometry_->layers.size());
    const auto per_group = static_cast<uint32_t>(kGroupWidth / geometry_->layers[0].width());
    for (uint32_t first = 0, span_first = 0; first < layers; first += per_group) {
      const uint32_t end = std::min(first + per_group, layers);
      if (first == 0 || geometry_->Width(span_first, end) > kSpanWidth) {
        AddSpan(span_ends.size(), geometry_->Width(span_first = first, end));
        span_ends.push_back(0);
      }
      AddGroup(group_ends.size(), geometry_->Width(first, end), std::min((first - span_first) / per_group, 2U),
               guarding_ == Guarding::kRefinesFirstSpan && span_first == 0);
      group_ends.push_back(static_cast<int32_t>(end));
      span_ends.back() = static_cast<int32_t>(group_ends.size());
    }
    SetTensor("group_ends", {group_ends.size()}, group_ends);
    SetTensor("span_ends", {span_ends.size()}, span_ends);
    for (const Quality quality : kLossyQualities) {
      Fill(Concat(QualityName(quality), ".step"), 1, 1.0F);
      SetTensor(Concat(QualityName(quality), ".frequencies"), {predictive::kTables, rans::kLetters},
                LaplaceTables(predictive::kTables, predictive::kUnitTable));
    }
    return Source("random");
  }

 private:
  // All matrices share their bytes on the host.
  void SetWeights(const std::string& name, size_t rows, size_t columns, float scale) {
    const Weights weights = {shared_, rows, columns};
    tensors()[name] = {
        "U8", {weights.padded_columns() / Weights::kPanelColumns, weights.panel_bytes()}, weights.bytes()};
    Fill(name + "_scale", columns, scale / (kWeightRms * std::sqrt(static_cast<float>(std::max<size_t>(rows, 1)))));
  }

  // With a `ladder` that is never used.
  void AddLayers() {
    std::vector<int32_t> layers;
    std::vector<float> frequencies;
    for (size_t plane = 0; plane < 2 * geometry_->layers.size(); ++plane) {
      const LayerGeometry& layer = geometry_->layers[plane / 2];
      const size_t pairs = plane % 2 == 0 ? layer.rope.frequencies.size() : 0;
      const size_t width = size_t{layer.heads} * (plane % 2 == 0 ? layer.key_dim : layer.value_dim);
      const std::string name = Concat("exact.plane", plane, '.');
      SetWeights(name + "weights", kFeatures, width, 1);
      for (const char* tensor : {"unit", "mean", "gain", "shrink"}) Fill(name + tensor, width, 0);
      Fill(name + "spread", width, uint8_t{0});
      Fill(name + "turns", pairs, 0);
      if (plane % 2 != 0) continue;
      for (const size_t field : {size_t{layer.heads}, size_t{layer.key_dim}, size_t{layer.value_dim}, pairs, size_t{0}})
        layers.push_back(static_cast<int32_t>(field));
      frequencies.insert(frequencies.end(), layer.rope.frequencies.begin(), layer.rope.frequencies.end());
    }
    SetTensor("layers", {geometry_->layers.size(), 5}, layers);
    Fill("rope_gains", geometry_->layers.size(), 1.0F);
    SetTensor("rope_frequencies", {frequencies.size()}, frequencies);
    Fill("exact.contexts", 2 * geometry_->layers.size(), 0);
    Fill("exact.sines", size_t{1} << ladder::kPhaseBits, int16_t{0});
    SetTensor("exact.frequencies", {ladder::kTables, rans::kLetters},
              LaplaceTables(ladder::kTables, ladder::kUnitTable));
  }

  // A token's id spreads its cost over about two octaves either way.
  void AddSpan(size_t span, size_t first_width) {
    const std::string name = Concat("span", span, '.');
    SetWeights(name + "token_importance", kFeatures, kHiddenUnits, 1.0F / 73);
    Fill(name + "position_importance", kHiddenUnits, 0.0F);
    SetWeights(name + "signature", first_width, kSignatureUnits, 1);
    SetWeights(name + "token_signatures", kSignatureUnits, kVocabulary, 1);
    Fill(name + "token_penalty", kVocabulary, 0);
  }

  void AddGroup(size_t group, size_t width, size_t chained_groups, bool is_refined) {
    const std::string name = Concat("group", group, '.');
    const size_t columns = std::min<size_t>(width, predictive::kMaxColumns) / rans::kLanes * rans::kLanes;
    const size_t probes = RoundUp(width, rans::kLanes) / rans::kLanes;
    SetTensor<int32_t>(name + "columns", {2}, {static_cast<int32_t>(columns), kChained});
    Fill(name + "mean", width, 0.1F);
    SetWeights(name + "predictor", kFeatures, width, 0.2F / 73);
    SetWeights(name + "chain", chained_groups * kChained, columns, 1);
    SetWeights(name + "synthesis", predictive::kRefinedColumns + columns, width, 0.3F);
    Fill(name + "input_scale", width, 1.0F);
    SetWeights(name + "analysis", width, columns, 1);
    SetWeights(name + "survey", width, kHiddenUnits + probes, 0.01F);
    Fill(name + "rounding_noise", probes, 1e-4F);
    Fill(name + "importance_bias", kHiddenUnits, 0.0F);
    Fill(name + "importance_energy", kHiddenUnits, 0.0F);
    std::vector<float> output(kHiddenUnits, 0.4F);
    std::fill_n(output.begin(), kHiddenUnits / 2, -0.4F);
    SetTensor(name + "importance_output", {kHiddenUnits}, output);
    Fill(name + "importance_offsets", 2, 0.0F);
    Fill(name + "importance_by_distance", 1, 1.0F);

    // A column's deviation falls as a power of its place, to 0.3 steps at the last that a usual token sends.
    const float usual = 0.19F * static_cast<float>(width);
    std::vector<float> scales(columns);
    std::vector<uint8_t> spread(columns);
    for (size_t column = 0; column < columns; ++column) {
      const float deviation = 0.3F * std::pow(usual / static_cast<float>(column + 4), 0.85F);
      scales[column] = deviation / (kWeightRms * std::sqrt(static_cast<float>(width)));
      spread[column] = static_cast<uint8_t>(
          std::clamp<float>(predictive::kUnitSpread + 4 * std::log2(deviation), 0, predictive::kSpreads - 1));
    }
    SetTensor(name + "analysis_scale", {columns}, scales);
    std::vector<int32_t> sent(kLevels);
    std::vector<float> allowed(kLevels, 1e9F);
    for (int level = 0; level < kLevels; ++level) {
      const auto wanted =
          static_cast<size_t>(usual * std::exp2(static_cast<float>(level - predictive::kUnitLevel) / 2 / 0.85F));
      sent[static_cast<size_t>(level)] = static_cast<int32_t>(std::min(RoundUp(wanted, rans::kLanes), columns));
      const float rounding =
          std::ldexp(static_cast<float>(sent[static_cast<size_t>(level)]) / 12, predictive::kUnitLevel - level);
      if (is_refined) allowed[static_cast<size_t>(level)] = 0.9F * rounding;
    }
    constexpr size_t kTapRows = size_t{predictive::kMatchLengths} * predictive::kContexts;
    for (const Quality quality : kLossyQualities) {
      const std::string prefix = Concat(QualityName(quality), '.', name);
      SetTensor(prefix + "columns", {sent.size()}, sent);
      SetTensor(prefix + "allowed_error", {allowed.size()}, allowed);
      Fill(prefix + "chain_scale", columns, 1e-3F);
      Fill(prefix + "chain_gain", kChained, 0.02F);
      SetTensor(prefix + "taps", {kTapRows, columns}, random_.Many<int8_t>(kTapRows * columns, -4, 4));
      SetTensor(prefix + "spread", {columns}, spread);
    }
  }

  const Geometry* geometry_;
  Guarding guarding_;
  Random random_{1};
  const uint8_t* shared_ = nullptr;
};

}  // namespace

Geometry RealShape::MakeGeometry(uint32_t most_layers) const {
  Rope rope;
  for (uint32_t pair = 0; pair < key_dim / 2; ++pair)
    rope.frequencies.push_back(std::pow(5e5F, -2 * static_cast<float>(pair) / static_cast<float>(key_dim)));
  return {DType::kBFloat16,
          std::vector<LayerGeometry>(std::min(layers, most_layers), {heads, key_dim, value_dim, rope})};
}

ProfileSource RandomProfile(const Geometry& geometry, Guarding guarding) {
  return ProfileMaker(geometry, guarding).Make();
}

std::vector<Token> RepetitiveTokens(uint32_t count) {
  std::vector<Token> tokens = Random(1).Many<Token>(count, 0, kVocabulary - 1);
  for (size_t token = 40; token < count; token += 2) tokens[token] = tokens[token - token % 37 - 1];
  return tokens;
}

}  // namespace kvtrie::test
