#include "tests/stress/oracle.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace kvtrie::test {
namespace {

constexpr size_t kRowsPerId = 4;
constexpr size_t kPrefixMarks = 2;

// Further apart than twice the error of any quality that is checked.
constexpr float kMarkSpacing = 0.75F;

uint64_t Mix(uint64_t state, uint64_t value) {
  state = (state ^ (value + 1)) * 0x9E3779B97F4A7C15;
  return (state ^ state >> 29) * 0xBF58476D1CE4E5B9 >> 7;
}

float ValueOf(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
uint16_t BitsOf(float value) { return static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16); }

// A layer's keys come before its values.
size_t FirstKeyOf(size_t layer, size_t head) {
  return layer * Sheet::kHeads * Sheet::kHeadWidth + head * Sheet::kKeyDim;
}

bool Within(const Sheet::Row& one, const Sheet::Row& other, float tolerance) {
  int near = 0;
  for (size_t column = 0; column < Sheet::kWidth; ++column)
    near += std::abs(ValueOf(one[column]) - ValueOf(other[column])) <= tolerance ? 1 : 0;
  return near == Sheet::kWidth;
}

}  // namespace

KvView Sheet::View(size_t tokens, const Rank& rank) {
  KvView view = {DType::kBFloat16, static_cast<uint32_t>(tokens)};
  const size_t head = rank.tensor_rank * kHeads / rank.tensor_width;
  for (size_t layer = 0; layer < kLayers; ++layer) {
    view.layers.push_back({{&rows_[0][FirstKeyOf(layer, head)], kWidth, kKeyDim},
                           {&rows_[0][FirstKeyOf(layer, kHeads) + head * kValueDim], kWidth, kValueDim}});
  }
  return view;
}

Oracle::Oracle()
    : model_(Geometry{DType::kBFloat16, {Sheet::kLayers, {Sheet::kHeads, Sheet::kKeyDim, Sheet::kValueDim}}}),
      unmarked_(ToyModel::kVocabulary * kRowsPerId) {
  std::vector<Token> ids(unmarked_.size());
  for (size_t index = 0; index < ids.size(); ++index) ids[index] = static_cast<Token>(index / kRowsPerId);
  const OwnedKv kv = model_.Prefill(ids);
  for (uint32_t index = 0; index < ids.size(); ++index)
    std::ranges::transform(kv.Row(index), unmarked_[index].begin(), BitsOf);
  for (size_t mark = 0; mark < marks_.size(); ++mark) marks_.at(mark) = BitsOf(kMarkSpacing * static_cast<float>(mark));
}

std::vector<Token> Oracle::Text(uint64_t topic, uint32_t ending, uint32_t tokens) {
  constexpr uint32_t kNameTokens = 5;
  constexpr uint32_t kFork = 56;
  const uint32_t name_at = topic % 4 == 0 ? 32 : 0;
  std::vector<Token> text(tokens);
  uint64_t name = topic;
  for (uint32_t position = 0; position < tokens; ++position) {
    uint64_t id = Mix(Mix(topic / 8, position), position < kFork ? 0 : ending);
    if (position < name_at) {
      id = Mix(topic / 4096, position);
    } else if (position < name_at + kNameTokens) {
      id = std::exchange(name, name / ToyModel::kVocabulary);
    }
    text[position] = static_cast<Token>(id % ToyModel::kVocabulary);
  }
  return text;
}

void Oracle::MakeRow(std::span<const Token> tokens, size_t position, uint64_t prefix, uint32_t writer,
                     Sheet::Row& row) const {
  row = unmarked_[tokens[position] * kRowsPerId + tokens[std::max<size_t>(position, 1) - 1] % kRowsPerId];
  for (size_t head = 0; head < size_t{Sheet::kLayers} * Sheet::kHeads; ++head) {
    uint16_t* keys = &row[FirstKeyOf(head / Sheet::kHeads, head % Sheet::kHeads)];
    keys[0] = marks_.at(writer);
    for (size_t mark = 1; mark <= kPrefixMarks; ++mark, prefix /= 2) keys[mark] = marks_.at(prefix % 2);
  }
}

void Oracle::Fill(std::span<const Token> tokens, uint32_t writer, Sheet& sheet) const {
  uint64_t prefix = 0;
  for (size_t position = 0; position < tokens.size(); ++position) {
    prefix = Mix(prefix, tokens[position]);
    MakeRow(tokens, position, prefix, writer, sheet.rows()[position]);
  }
}

Status Oracle::Check(std::span<const Token> tokens, const Sheet& sheet, Quality quality) const {
  // A residual may leave out a difference of about a step.
  const float tolerance = 2 * ToyModel::Tolerance(quality);
  uint64_t prefix = 0;
  Sheet::Row right;
  for (size_t position = 0; position < tokens.size(); ++position) {
    prefix = Mix(prefix, tokens[position]);
    const Sheet::Row& row = sheet.rows()[position];
    const float writer = std::round(ValueOf(row[0]) / kMarkSpacing);
    MakeRow(tokens, position, prefix, writer >= 0 && writer < kWriters ? static_cast<uint32_t>(writer) : 0, right);
    if (quality == Quality::kExact ? row == right : Within(row, right, tolerance)) continue;
    std::string writers;
    for (size_t head = 0; head < size_t{Sheet::kLayers} * Sheet::kHeads; ++head) {
      const size_t first = FirstKeyOf(head / Sheet::kHeads, head % Sheet::kHeads);
      const auto keys = std::span(row).subspan(first + 1, Sheet::kKeyDim - 1);
      const bool same = std::ranges::equal(keys, std::span(right).subspan(first + 1, keys.size()));
      writers += Concat(' ', ValueOf(row[first]) / kMarkSpacing, same ? "" : " (other keys)");
    }
    return Damaged("WRONG KV: token ", position, " of a hit of ", tokens.size(), " at the quality ",
                   QualityName(quality), ", whose heads bear the marks of the writers", writers);
  }
  return {};
}

}  // namespace kvtrie::test
