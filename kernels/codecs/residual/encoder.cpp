#include "kernels/codecs/residual/encoder.h"

#include <algorithm>
#include <cmath>

#include "kernels/backends/elements.h"
#include "kernels/backends/history.h"
#include "kernels/codecs/predictive/costs.h"
#include "kernels/codecs/residual/payload.h"
#include "kernels/codecs/residual/prices.h"

namespace kvtrie::residual {
namespace {

using predictive::kQuartersPerStep;
using predictive::TokenHeader;

// The trade of error for bits is searched for by halves, around the quality's own.
constexpr float kUsualErrorPerBit = predictive::kErrorPerBit * kQuartersPerStep * kQuartersPerStep;
constexpr float kFirstOctaves = -1;
constexpr float kFirstStride = 1.5F;
constexpr int kTrades = 5;

// A level suits costs from this share of its own up. The guard gives finer ones than the costs ask for.
constexpr float kLeastWeight = 0.7F;

constexpr float kLeastMiss = QuartersOf(1) / 2.0F;
constexpr float kBitsPerEnergyStep = 1;

}  // namespace

// Finds what costs one guided row least, with a bit counted as so much error.
class Encoder::Trader {
 public:
  Trader(const predictive::Coding& coding, size_t group)
      : coding_(coding), group_(group), spread_(coding.tuning(group).spread), prices_(coding.quality->tables) {}

  // Returns the error that the symbols remove.
  float Choose(Row& row, float error_per_bit, int energy_before, TokenHeader& header) {
    const auto cost_of = [&](int energy) {
      const float named = error_per_bit * kBitsPerEnergyStep * static_cast<float>(std::abs(energy - energy_before));
      if (energy == kSilent) return named;
      const TokenHeader tried = {header.level, static_cast<uint8_t>(energy)};
      return named + error_per_bit * BitsOfZeros(tried) - Quantise(row.misses, tried, error_per_bit).gain;
    };
    // Between the faintest energies it has hollows of its own, so the search comes from above.
    int best = std::min(std::max(energy_before + 1, kPlainEnergy - 2), kEnergies - 1);
    float least = cost_of(best);
    for (const int way : {-1, 1}) {
      const int start = best;
      for (int energy = start + way; energy > kSilent && energy < kEnergies; energy += way) {
        const float cost = cost_of(energy);
        if (cost >= least) break;
        least = cost;
        best = energy;
      }
      if (best != start) break;
    }
    header.energy = static_cast<uint8_t>(cost_of(kSilent) <= least ? kSilent : best);
    return header.energy == kSilent ? 0 : Quantise(row.misses, header, error_per_bit).removed;
  }

 private:
  struct Yield {
    float removed = 0;
    float gain = 0;  // That less the price of the symbols, over that of zeros.
  };

  [[nodiscard]] int TableOf(size_t column, int32_t offset) const {
    return std::clamp(spread_[column] + offset, 0, predictive::kLastSymbolTable);
  }

  float BitsOfZeros(const TokenHeader& header) {
    std::optional<float>& bits = zeros_.at(header.level).at(header.energy);
    if (bits) return *bits;
    float sum = 0;
    for (size_t column = 0; column < coding_.Columns(group_, header); ++column)
      sum += prices_.Bits(TableOf(column, TableOffset(header)), 0);
    return bits.emplace(sum);
  }

  // Each takes the nearest symbol, the next one toward zero, or zero.
  Yield Quantise(std::span<Miss> misses, const TokenHeader& header, float error_per_bit) const {
    Yield total;
    const int32_t offset = TableOffset(header);
    for (Miss& miss : misses) {
      const int table = TableOf(miss.column, offset);
      const int way = miss.quarters < 0 ? -1 : 1;
      const int nearest = std::max(static_cast<int>((std::abs(miss.quarters) + 3) / kQuartersPerStep), 1);
      const float zero_bits = prices_.Bits(table, 0);
      Yield best;
      miss.symbol = 0;
      for (int size = std::max(nearest - 1, 1); size <= nearest; ++size) {
        const auto rebuilt = static_cast<float>(QuartersOf(way * size));
        const float removed = rebuilt * (2 * miss.quarters - rebuilt);
        const float gain = removed - error_per_bit * (prices_.Bits(table, way * size) - zero_bits);
        if (gain <= best.gain) continue;
        best = {removed, gain};
        miss.symbol = static_cast<int16_t>(way * size);
      }
      total = {total.removed + best.removed, total.gain + best.gain};
    }
    return total;
  }

  predictive::Coding coding_;
  size_t group_;
  std::span<const uint8_t> spread_;
  Prices prices_;
  std::array<std::array<std::optional<float>, kEnergies>, predictive::kLevels> zeros_;
};

void Encoder::Observe(const predictive::Quantised& seen) {
  const size_t rows = guide_->rows();
  Group& group =
      groups_[seen.group] = {std::vector<Row>(rows), {seen.coefficients.row_scale, seen.coefficients.row_scale + rows}};
  coded_[seen.group].headers = seen.coded->headers;
  for (size_t index = 0; index < rows; ++index) {
    Row& row = group.rows[index];
    const TokenPlan& token = seen.plan.tokens[index];
    const float step = static_cast<float>(kQuartersPerStep * token.quarter) / predictive::kTicksPerStep;
    row.weight = seen.costs[index] == 0 ? 0 : std::max(seen.costs[index] * step * step, kLeastWeight);
    if (!guide_->Guides(index)) {
      row.sums.assign(seen.coefficients.sums.Row(index), seen.coefficients.sums.Row(index) + token.columns);
    } else if (row.weight > 0) {
      ObserveGuided(seen, index, row);
    }
  }
}

void Encoder::ObserveGuided(const predictive::Quantised& seen, size_t index, Row& row) const {
  const TokenPlan& token = seen.plan.tokens[index];
  std::array<int16_t, predictive::kMaxColumns> guess;
  guide_->Guess(seen.group, index, token, guess.data());
  for (uint32_t column = 0; column < token.columns; ++column) {
    const float wanted = scalar::Bounded(scalar::Scaled(seen.coefficients, index, column), predictive::kMaxQuarters);
    const float miss = wanted - static_cast<float>(guess[column]);
    const float alone = wanted - static_cast<float>(seen.quarters.Row(index)[column]);
    row.added_if_silent += miss * miss - alone * alone;
    if (std::abs(miss) > kLeastMiss) row.misses.push_back({miss, static_cast<uint16_t>(column)});
  }
}

double Encoder::Trade(float error_per_bit) {
  double added = 0;
  for (size_t group = 0; group < groups_.size(); ++group) {
    Trader trader(coding_, group);
    for (size_t index = 0; index < guide_->rows(); ++index) {
      if (!guide_->Guides(index)) continue;
      Row& row = groups_[group].rows[index];
      TokenHeader& header = coded_[group].headers[index];
      header.energy = kSilent;
      if (row.weight == 0) continue;
      const int before = EnergyBefore(coded_, *guide_, group, index);
      added += row.weight * (row.added_if_silent - trader.Choose(row, error_per_bit / row.weight, before, header));
    }
  }
  return added;
}

std::optional<predictive::Payload> Encoder::Finish() {
  predictive::Payload body;
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (uint32_t index = 0; index < guide_->rows(); ++index) {
      if (groups_[group].rows[index].weight == 0) body.exact_rows.push_back({group, index});
    }
  }

  std::optional<float> dearest;
  float octaves = kFirstOctaves;
  bool fits = false;
  for (int trade = 0; trade < kTrades; ++trade) {
    fits = Trade(kUsualErrorPerBit * std::exp2(octaves)) <= 0;
    if (fits) dearest = octaves;
    octaves += std::ldexp(fits ? kFirstStride : -kFirstStride, -trade);
  }
  if (!dearest) return std::nullopt;
  if (!fits) Trade(kUsualErrorPerBit * std::exp2(*dearest));

  const TokenRange coded = predictive::Coded(slice_->range);
  predictive::Span span(coding_, *slice_, {}, slice_->prompt.subspan(coded.begin, coded.size()));  // It touches no KV.
  for (size_t group = 0; group < groups_.size(); ++group) CodeGroup(span, group);
  body.groups = std::move(coded_);
  return body;
}

void Encoder::CodeGroup(predictive::Span& span, size_t group) {
  thread_local MatrixBuffer<int32_t> sum_buffer;
  thread_local MatrixBuffer<int16_t> quarter_buffer;
  predictive::GroupSymbols& coded = coded_[group];
  coded.symbols = ShapeSymbols(coding_, group, coded.headers);
  const MatrixView<int32_t> sums = sum_buffer.Shape(guide_->rows(), coded.symbols.columns);
  const MatrixView<int16_t> quarters = quarter_buffer.Shape(guide_->rows(), coded.symbols.columns);
  CoefficientPlan plan = span.Begin(group, coded.headers);
  for (size_t index = 0; index < guide_->rows(); ++index) {
    const Row& row = groups_[group].rows[index];
    std::ranges::copy(row.sums, sums.Row(index));
    if (!guide_->Guides(index)) continue;
    std::fill_n(coded.symbols.Row(index), plan.tokens[index].columns, int16_t{0});
    for (const Miss& miss : row.misses) coded.symbols.Row(index)[miss.column] = miss.symbol;
    guide_->Rebuild(group, index, plan.tokens[index], coded, quarters.Row(index));
  }
  const std::vector<TokenPlan> fresh = guide_->OnlyFresh(plan.tokens);
  plan.tokens = fresh;
  std::vector<float> errors(fresh.size());
  coding_.backend->Quantise(plan, {sums, groups_[group].row_scale.data(), coding_.model(group).analysis.scale.data()},
                            coded.symbols, quarters, errors.data());
  span.Finish(group, quarters);
}

}  // namespace kvtrie::residual
