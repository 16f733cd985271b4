#include "tests/support/toy_model.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>

#include "kernels/format/predictive.h"
#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

using predictive::kRefinedColumns;

constexpr size_t kFeatures = 21;
constexpr float kPredictorScale = 5e-5F;
constexpr float kMean = 0.5F;
constexpr float kNovelty = 0.15F;

void Rotate(const Rope& rope, size_t position, float* head) {
  const size_t pairs = rope.frequencies.size();
  const bool neighbours = rope.pairing == RopePairing::kNeighbours;
  for (size_t pair = 0; pair < pairs; ++pair) {
    float& x = head[neighbours ? 2 * pair : pair];
    float& y = head[neighbours ? 2 * pair + 1 : pair + pairs];
    const std::complex<float> turned =
        std::complex(x, y) * std::polar(1.0F, static_cast<float>(position) * rope.frequencies[pair]);
    x = turned.real();
    y = turned.imag();
  }
}

}  // namespace

ToyModel::ToyModel(DType dtype)
    : geometry_(AwkwardGeometry(dtype)),
      features_(Random(1).Many<int8_t>(kVocabulary * kFeatures, -127, 127)),
      row_of_token_(kVocabulary),
      memory_(std::make_shared<std::vector<Bytes>>()) {
  AddLayers();
  SetTensor("token_features", {kVocabulary, kFeatures}, features_);
  SetTensor<uint8_t>("head_levels", {5}, {7, 4, 4, 2, 1});
  SetTensor<uint8_t>("tail_levels", {3}, {6, 5, 3});
  SetTensor<int32_t>("group_ends", {2}, {2, 4});
  AddGroup(0, geometry_.Width(0, 2));
  AddGroup(1, geometry_.Width(2, 4));
  for (const Quality quality : kLossyQualities) AddTables(quality);
}

std::vector<Token> ToyModel::Text(uint32_t seed, size_t tokens) {
  Random random(seed);
  std::vector<Token> text = random.Many<Token>(tokens, 0, kVocabulary - 1);
  for (size_t start = 30; start + 5 < tokens; start += 30)
    std::copy_n(&text[start - random.Between<size_t>(6, 29)], 5, &text[start]);
  return text;
}

OwnedKv ToyModel::Prefill(std::span<const Token> tokens, Layout layout) const {
  OwnedKv kv(geometry_, static_cast<uint32_t>(tokens.size()), layout);
  std::vector<float> state(row_of_token_[0].size());
  uint32_t history = 0;
  for (uint32_t position = 0; position < tokens.size(); ++position) {
    history = history * 1'000'003 + tokens[position] + 1;
    Random random(history);
    std::vector<float> row = row_of_token_[tokens[position]];
    for (size_t column = 0; column < row.size(); ++column) {
      state[column] = 0.9F * state[column] + random.Normal(kNovelty);
      row[column] += state[column];
    }
    float* layer_start = row.data();
    for (const LayerGeometry& layer : geometry_.layers) {
      for (size_t head = 0; head < layer.heads; ++head)
        Rotate(layer.rope, position, layer_start + head * layer.key_dim);
      layer_start += layer.width();
    }
    kv.SetRow(position, row);
  }
  return kv;
}

Result<std::shared_ptr<const Profile>> ToyModel::MakeProfile() const {
  return Profile::Make({.hash = {1}, .checkpoint = kCheckpoint, .tensors = tensors_, .memory = memory_});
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
  SetTensor("rope_gains", {geometry_.layers.size()}, std::vector(geometry_.layers.size(), 1.0F));
  SetTensor("rope_frequencies", {frequencies.size()}, frequencies);
}

void ToyModel::AddGroup(size_t group, size_t width) {
  Random random(static_cast<uint32_t>(group));
  const std::string name = Concat("group", group, '.');
  const std::vector<int8_t> predictor =
      random.Many<int8_t>(kFeatures * width, predictive::kMinWeight, predictive::kMaxWeight);
  for (Token token = 0; token < kVocabulary; ++token) {
    for (size_t column = 0; column < width; ++column) {
      int sum = 0;
      for (size_t feature = 0; feature < kFeatures; ++feature)
        sum += features_[token * kFeatures + feature] * predictor[feature * width + column];
      row_of_token_[token].push_back(kMean + static_cast<float>(sum) * kPredictorScale);
    }
  }

  // One more step of columns than the group needs, which only the finer levels send.
  const size_t needed = (width + rans::kLanes - 1) / rans::kLanes * rans::kLanes;
  const size_t columns = needed + rans::kLanes;
  std::vector<size_t> order(width);
  std::iota(order.begin(), order.end(), size_t{0});
  std::shuffle(order.begin(), order.end(), random.engine());
  std::vector<int8_t> analysis(width * columns);
  std::vector<int8_t> synthesis((kRefinedColumns + columns) * width);
  for (size_t column = 0; column < width; ++column) {
    const int8_t weight = analysis[order[column] * columns + column] = column % 3 == 0 ? -50 : 50;
    // A refined column's own row is off by two, which its refinement makes up for.
    const bool refined = column < kRefinedColumns;
    synthesis[(kRefinedColumns + column) * width + order[column]] = static_cast<int8_t>(refined ? weight + 2 : weight);
    if (refined) synthesis[column * width + order[column]] = -2 * (1 << predictive::kRefinementBits);
  }
  SetTensor(name + "mean", {width}, std::vector(width, kMean));
  SetTensor(name + "predictor", {kFeatures, width}, predictor);
  SetTensor(name + "predictor_scale", {width}, std::vector(width, kPredictorScale));
  SetTensor(name + "input_scale", {width}, std::vector(width, 2.0F));
  SetTensor(name + "analysis", {width, columns}, analysis);
  SetTensor(name + "analysis_scale", {columns}, std::vector(columns, 1.0F / 100));
  SetTensor(name + "synthesis", {kRefinedColumns + columns, width}, synthesis);
  SetTensor(name + "synthesis_scale", {width}, std::vector(width, 1.0F / 50));

  constexpr size_t kTapRows = size_t{predictive::kMatchLengths} * predictive::kContexts;
  std::vector<int8_t> taps = random.Many<int8_t>(kTapRows * columns, -4, 4);
  for (size_t row = 0; row < kTapRows; row += predictive::kContexts)
    std::fill_n(&taps[row * columns], columns, int8_t{56});
  std::vector<int32_t> sent(predictive::kLevels, static_cast<int32_t>(columns));
  sent[0] = sent[1] = static_cast<int32_t>(needed);
  for (const Quality quality : kLossyQualities) {
    const std::string prefix = Concat(QualityName(quality), '.', name);
    const auto usual = static_cast<uint8_t>(predictive::kUnitSpread + 4 * std::log2(kNovelty / Step(quality)));
    SetTensor(prefix + "columns", {sent.size()}, sent);
    SetTensor(prefix + "taps", {kTapRows, columns}, taps);
    SetTensor(prefix + "spread", {columns}, random.Many<uint8_t>(columns, usual, static_cast<uint8_t>(usual + 1)));
  }
}

void ToyModel::AddTables(Quality quality) {
  std::vector<int16_t> frequencies;
  for (int table = 0; table < predictive::kTables; ++table) {
    const float deviation =
        std::exp2(static_cast<float>(table - predictive::kUnitSpread - predictive::kUsualEnergy) / 4);
    const float decay = table == predictive::kHeaderTable ? 0.8F : std::exp(-1.4F / deviation);
    std::vector<int16_t> row(rans::kLetters);
    for (int letter = 1; letter < rans::kLetters; ++letter) {
      const float share =
          (1 - decay) / (1 + decay) * std::pow(decay, static_cast<float>(std::abs(letter - rans::kZeroLetter)));
      row[static_cast<size_t>(letter)] = static_cast<int16_t>(share * (rans::kSlots - 1));
    }
    row[rans::kEscapeLetter] = static_cast<int16_t>(int{rans::kSlots} - std::accumulate(row.begin(), row.end(), 0));
    frequencies.insert(frequencies.end(), row.begin(), row.end());
  }
  SetTensor(Concat(QualityName(quality), ".step"), {1}, std::vector{Step(quality)});
  SetTensor(Concat(QualityName(quality), ".frequencies"), {predictive::kTables, rans::kLetters}, frequencies);
}

}  // namespace kvtrie::test
