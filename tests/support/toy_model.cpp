#include "tests/support/toy_model.h"

#include <algorithm>
#include <cmath>
#include <complex>

#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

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

ToyModel::ToyModel(Geometry geometry)
    : geometry_(std::move(geometry)),
      features_(Random(1).Many<int8_t>(kVocabulary * kFeatures, -127, 127)),
      weights_(Random(2).Many<int8_t>(geometry_.Width(0, 4) * kFeatures, -64, 63)),
      row_of_token_(kVocabulary, std::vector(geometry_.Width(0, 4), kMean)) {
  for (Token token = 0; token < kVocabulary; ++token) {
    for (size_t column = 0; column < row_of_token_[token].size(); ++column) {
      int sum = 0;
      for (size_t feature = 0; feature < kFeatures; ++feature)
        sum += features_[token * kFeatures + feature] * Weight(feature, column);
      row_of_token_[token][column] += static_cast<float>(sum) * kPredictorScale;
    }
  }
  AddProfile();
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
    Random random(forgets_ ? tokens[position] * kVocabulary + tokens[position - std::min(position, 1U)] : history);
    const float faint = forgets_ && position > 0 ? kFaint * static_cast<float>(history % 101) / 100 : 0;
    std::vector<float> row = row_of_token_[tokens[position]];
    for (size_t column = 0; column < row.size(); ++column) {
      state[column] = 0.9F * state[column] + random.Normal(kNovelty);
      row[column] += state[column];
      if (faint > 0) row[column] += faint * std::sin(static_cast<float>(column + history % 1009));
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

Result<std::shared_ptr<const Profile>> ToyModel::MakeProfile() const { return Profile::Make(Source(kCheckpoint)); }

}  // namespace kvtrie::test
