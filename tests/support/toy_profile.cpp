// The tensors of the toy model's profile.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "kernels/format/ladder.h"
#include "kernels/format/predictive.h"
#include "tests/support/packing.h"
#include "tests/support/random.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

using predictive::kHiddenUnits;
using predictive::kRefinedColumns;

constexpr int32_t kChained = 64;
constexpr int kUnit = -10;

}  // namespace

std::vector<int16_t> LaplaceTables(int count, int unit) {
  std::vector<int16_t> frequencies;
  for (int table = 0; table < count; ++table) {
    const float decay = std::exp(-1.4F / std::exp2(static_cast<float>(table - unit) / 4));
    std::vector<int16_t> row(rans::kLetters);
    for (int letter = 1; letter < rans::kLetters; ++letter) {
      const float share =
          (1 - decay) / (1 + decay) * std::pow(decay, static_cast<float>(std::abs(letter - rans::kZeroLetter)));
      row[static_cast<size_t>(letter)] = static_cast<int16_t>(share * (rans::kSlots - 1));
    }
    row[rans::kEscapeLetter] = static_cast<int16_t>(int{rans::kSlots} - std::accumulate(row.begin(), row.end(), 0));
    frequencies.insert(frequencies.end(), row.begin(), row.end());
  }
  return frequencies;
}

void ToyModel::SetWeights(const std::string& name, const PackedWeights& weights, std::optional<float> scale) {
  SetTensor(name, {weights.panels, weights.quads * 64}, weights.bytes);
  if (scale) Fill(name + "_scale", weights.columns, *scale);
}

void ToyModel::AddProfile() {
  AddLayers();
  SetTensor("token_features", {kVocabulary, kFeatures}, features_);
  SetTensor<int32_t>("group_ends", {3}, {1, 2, 4});
  SetTensor<int32_t>("span_ends", {2}, {2, 3});
  AddGroup(0, 0, 1, 0);
  AddGroup(1, 1, 2, kChained);
  AddGroup(2, 2, 4, 0);
  AddSpan(0, 0, 1);
  AddSpan(1, 2, 4);
  AddLadder();
  for (const Quality quality : kLossyQualities) {
    Fill(Concat(QualityName(quality), ".step"), 1, Step(quality));
    SetTensor(Concat(QualityName(quality), ".frequencies"), {predictive::kTables, rans::kLetters},
              LaplaceTables(predictive::kTables, predictive::kUnitTable));
  }
}

void ToyModel::ModelFirstToken() {
  const size_t width = geometry_.Width(0, static_cast<uint32_t>(geometry_.layers.size()));
  Fill("first_token.mean", width, kMean);
  Fill("first_token.step", width, kFirstTokenStep);
  Fill("first_token.table", width, uint8_t{predictive::kUnitTable + 12});
}

void ToyModel::AddLayers() {
  std::vector<int32_t> layers;
  std::vector<float> frequencies;
  for (const LayerGeometry& layer : geometry_.layers) {
    for (const size_t field : {size_t{layer.heads}, size_t{layer.key_dim}, size_t{layer.value_dim},
                               layer.rope.frequencies.size(), static_cast<size_t>(layer.rope.pairing)}) {
      layers.push_back(static_cast<int32_t>(field));
    }
    frequencies.insert(frequencies.end(), layer.rope.frequencies.begin(), layer.rope.frequencies.end());
  }
  SetTensor("layers", {geometry_.layers.size(), 5}, layers);
  Fill("rope_gains", geometry_.layers.size(), 1.0F);
  SetTensor("rope_frequencies", {frequencies.size()}, frequencies);
}

void ToyModel::AddGroup(size_t group, uint32_t layer_begin, uint32_t layer_end, size_t chain_rows) {
  Random random(static_cast<uint32_t>(group));
  const std::string name = Concat("group", group, '.');
  const size_t first = geometry_.Width(0, layer_begin);
  const size_t width = geometry_.Width(layer_begin, layer_end);
  // One more step of columns than the group needs, which only the finer levels send.
  const size_t needed = RoundUp(width, rans::kLanes);
  const size_t columns = needed + rans::kLanes;
  std::vector<size_t> column_of(width);
  std::iota(column_of.begin(), column_of.end(), size_t{0});
  std::shuffle(column_of.begin(), column_of.end(), random.engine());
  const auto permutation = [&](size_t value, size_t column) {
    return column_of[value] == column ? 50 - 100 * static_cast<int>(column % 2) : 0;
  };
  // A refined column's own row is off by two, which its refinement makes up for.
  const auto synthesis = [&](size_t row, size_t value) {
    if (row < kRefinedColumns) return column_of[value] == row ? -2 * (1 << predictive::kRefinementBits) : 0;
    const size_t column = row - kRefinedColumns;
    return permutation(value, column) + (column_of[value] == column && column < kRefinedColumns ? 2 : 0);
  };
  const auto probes = [&](size_t value, size_t column) {
    return column == kHiddenUnits + column_of[value] / rans::kLanes ? 50 - 100 * random.Between(0, 1) : 0;
  };
  SetTensor<int32_t>(name + "columns", {2}, {static_cast<int32_t>(columns), kChained});
  Fill(name + "mean", width, kMean);
  SetWeights(name + "predictor",
             {kFeatures, width, [&](size_t row, size_t value) { return Weight(row, first + value); }}, kPredictorScale);
  SetWeights(name + "chain", {chain_rows, columns, [&](size_t, size_t) { return random.Between(-3, 3); }});
  SetWeights(name + "synthesis", {kRefinedColumns + columns, width, synthesis}, 1.0F / 50);
  Fill(name + "input_scale", width, 2.0F);
  SetWeights(name + "analysis", {width, columns, permutation}, 1.0F / 100);
  SetWeights(name + "survey", {width, kHiddenUnits + needed / rans::kLanes, probes}, 1.0F / 100);
  Fill(name + "rounding_noise", needed / rans::kLanes, 1e-4F);
  Fill(name + "importance_bias", kHiddenUnits, 0.0F);
  Fill(name + "importance_energy", kHiddenUnits, 0.0F);
  Fill(name + "importance_output", kHiddenUnits, 1.0F);
  Fill(name + "importance_offsets", 2, 0.0F);
  SetTensor<float>(name + "importance_by_distance", {3}, {3, 2, 1});

  constexpr size_t kTapRows = size_t{predictive::kMatchLengths} * predictive::kContexts;
  std::vector<int8_t> taps = random.Many<int8_t>(kTapRows * columns, -4, 4);
  for (size_t row = 0; row < kTapRows; row += predictive::kContexts)
    std::fill_n(&taps[row * columns], columns, int8_t{56});
  std::vector<int32_t> sent(predictive::kLevels, static_cast<int32_t>(columns));
  std::fill_n(sent.begin(), predictive::kUnitLevel + 1, static_cast<int32_t>(needed));
  std::vector<float> allowed(predictive::kLevels);
  for (size_t level = 0; level < allowed.size(); ++level)
    allowed[level] = 0.2F * static_cast<float>(width) * std::exp2(predictive::kUnitLevel - static_cast<float>(level));
  for (const Quality quality : kLossyQualities) {
    const std::string prefix = Concat(QualityName(quality), '.', name);
    const auto usual = static_cast<uint8_t>(predictive::kUnitSpread + 4 * std::log2(kNovelty / Step(quality)));
    SetTensor(prefix + "columns", {sent.size()}, sent);
    SetTensor(prefix + "allowed_error", {allowed.size()}, allowed);
    Fill(prefix + "chain_scale", columns, 0.1F);
    Fill(prefix + "chain_gain", kChained, 0.03F);
    SetTensor(prefix + "taps", {kTapRows, columns}, taps);
    SetTensor(prefix + "spread", {columns}, random.Many<uint8_t>(columns, usual, static_cast<uint8_t>(usual + 1)));
  }
}

// A token's first feature makes it cost up to twice the usual. Its signature is the start of its expected row.
void ToyModel::AddSpan(size_t span, uint32_t layer_begin, uint32_t first_group_end) {
  constexpr float kGain = 25;
  const std::string name = Concat("span", span, '.');
  const size_t first = geometry_.Width(0, layer_begin);
  SetWeights(name + "token_importance",
             {kFeatures, kHiddenUnits, [](size_t feature, size_t unit) { return feature + unit == 0 ? 1 : 0; }},
             1.0F / INT8_MAX);
  Fill(name + "position_importance", kHiddenUnits, 0.0F);
  SetWeights(name + "signature",
             {geometry_.Width(layer_begin, first_group_end), predictive::kSignatureUnits,
              [](size_t value, size_t unit) { return value == unit ? 50 : 0; }},
             2 * kGain / 100);
  std::vector<int32_t> penalty(kVocabulary);
  const auto signature = [&](size_t unit, size_t token) {
    const int value = std::clamp(static_cast<int>(kGain * (row_of_token_[token][first + unit] - kMean)), -63, 63);
    penalty[token] += value * value;
    return value;
  };
  SetWeights(name + "token_signatures", {predictive::kSignatureUnits, kVocabulary, signature});
  SetTensor(name + "token_penalty", {kVocabulary}, penalty);
}

void ToyModel::AddLadder() {
  Random random(9);
  const std::vector<int32_t> contexts = {0, 101, 37, 45, 0, 21, 0, 40};
  size_t first = 0;
  for (size_t plane = 0; plane < contexts.size(); ++plane) {
    const LayerGeometry& layer = geometry_.layers[plane / 2];
    const size_t width = size_t{layer.heads} * (plane % 2 == 0 ? layer.key_dim : layer.value_dim);
    const std::string name = Concat("exact.plane", plane, '.');
    const auto weight = [&](size_t row, size_t value) {
      return row < kFeatures ? Weight(row, first + value) : random.Between(-2, 2);
    };
    SetWeights(name + "weights", {kFeatures + static_cast<size_t>(contexts[plane]), width, weight});
    Fill(name + "unit", width, kUnit);
    Fill(name + "mean", width, static_cast<int32_t>(std::ldexp(kMean, -kUnit)));
    Fill(name + "gain", width, static_cast<int32_t>(std::ldexp(kPredictorScale, ladder::kGainBits - kUnit)));
    Fill(name + "shrink", width, 120);
    Fill(name + "spread", width, uint8_t{34});
    std::vector<int32_t> turns(plane % 2 == 0 ? layer.rope.frequencies.size() : 0);
    for (size_t pair = 0; pair < turns.size(); ++pair)
      turns[pair] = static_cast<int32_t>(std::ldexp(layer.rope.frequencies[pair] / std::numbers::pi, 31));
    SetTensor(name + "turns", {turns.size()}, turns);
    first += width;
  }
  std::vector<int16_t> sines(size_t{1} << ladder::kPhaseBits);
  for (size_t phase = 0; phase < sines.size(); ++phase) {
    const double turns = std::ldexp(static_cast<double>(phase), -ladder::kPhaseBits);
    sines[phase] = static_cast<int16_t>(std::ldexp(std::sin(2 * std::numbers::pi * turns), ladder::kSineBits));
  }
  SetTensor("exact.contexts", {contexts.size()}, contexts);
  SetTensor("exact.sines", {sines.size()}, sines);
  SetTensor("exact.frequencies", {ladder::kTables, rans::kLetters}, LaplaceTables(ladder::kTables, ladder::kUnitTable));
}

}  // namespace kvtrie::test
