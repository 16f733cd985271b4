#include "kernels/codecs/predictive/tally.h"

#include <set>

#include "kernels/backends/elements.h"
#include "kernels/backends/history.h"
#include "kernels/codecs/predictive/stand_ins.h"

namespace kvtrie::predictive {
namespace {

constexpr size_t kProductsPerColumn = size_t{kContexts} * (kContexts + 1);

void CountLetter(int table, int symbol, std::vector<double>& letters) {
  const int letter = std::abs(symbol) < rans::kZeroLetter ? symbol + rans::kZeroLetter : rans::kEscapeLetter;
  ++letters[static_cast<size_t>(table) * rans::kLetters + static_cast<size_t>(letter)];
}

void AddToken(const Quantised& seen, size_t row, std::span<const uint8_t> spread, scalar::History& history,
              GroupTally& tally, std::vector<double>& letters) {
  constexpr double kTick = 1.0 / kTicksPerStep;
  const TokenPlan& token = seen.plan.tokens[row];
  const TokenHeader& header = seen.coded->headers[row];
  const size_t columns = tally.sent.size();
  CountLetter(kHeaderTable, header.symbol(), letters);
  tally.costs[header.level] += seen.costs[row];
  tally.errors[header.level] += seen.costs[row] * seen.errors[row];
  for (size_t column = 0; column < token.columns; ++column) {
    const double ticks = double{scalar::Scaled(seen.coefficients, row, column)} * token.quarter;
    const int32_t guess = history.Guess(row, column);
    const int16_t symbol = seen.coded->symbols.Row(row)[column];
    CountLetter(std::clamp(spread[column] + header.table_offset(), 0, kLastSymbolTable), symbol, letters);
    if (seen.costs[row] > 0) {
      const auto contexts = history.Contexts(row, column);
      size_t cell = token.match_length * kProductsPerColumn * columns + column;
      for (const int32_t context : contexts) {
        for (const double other :
             {1.0 * contexts[0], 1.0 * contexts[1], 1.0 * contexts[2], ticks - history.Chained(row, column)}) {
          tally.products[cell] += context * other * kTick * kTick;
          cell += columns;
        }
      }
      const double left = (ticks - guess * token.quarter) * kTick;
      tally.squares[column] += left * left;
      ++tally.sent[column];
    }
    history.Record(row, column, guess, symbol);
  }
}

}  // namespace

Tally::Tally(const Profile& profile) : letters(size_t{kTables} * rans::kLetters) {
  for (const GroupModel& model : profile.groups()) {
    const size_t columns = model.analysis.weights.columns;
    groups.push_back({std::vector<double>(kMatchLengths * kProductsPerColumn * columns), std::vector<double>(columns),
                      std::vector<double>(columns), std::vector<double>(kLevels), std::vector<double>(kLevels)});
  }
}

Status Tally::Add(const Coding& coding, const KvSlice& slice) {
  const Result<std::vector<StandIn>> stand_ins = ChooseStandIns(coding, slice);
  KVTRIE_RETURN_IF_ERROR(stand_ins.status());
  const std::span<const Token> ids = slice.prompt.subspan(slice.range.begin, slice.range.size());
  const size_t distinct = std::set(ids.begin(), ids.end()).size();
  const Result<Attempt> attempt = Analyse(coding, slice, *stand_ins, Guard(), [&](const Quantised& seen) {
    const GroupModel& model = coding.model(seen.group);
    size_t products = distinct * model.predictor.weights.rows * model.mean.size();
    scalar::History history(seen.plan, seen.coded->symbols.columns);
    for (size_t row = 0; row < seen.plan.tokens.size(); ++row) {
      AddToken(seen, row, coding.tuning(seen.group).spread, history, groups[coding.span->group_begin + seen.group],
               letters);
      const size_t columns = seen.plan.tokens[row].columns;
      products += model.chain.rows * columns + (kRefinedColumns + columns) * model.mean.size();
    }
    multiplications += static_cast<double>(products);
  });
  KVTRIE_RETURN_IF_ERROR(attempt.status());
  excesses.push_back(attempt->excess.overall);
  return {};
}

}  // namespace kvtrie::predictive
