#include "kernels/codecs/predictive_trace.h"

#include "kernels/scalar/elements.h"
#include "kernels/scalar/history.h"

namespace kvtrie::predictive {

Trace TraceOf(const Frame& frame) {
  constexpr float kUnit = 1.0F / (kStepSixteenths[0] * kQuartersPerStep);
  const CoefficientPlan plan = frame.plan();
  const MatrixView<const int16_t> symbols = frame.symbols();
  Trace trace;
  trace.columns = symbols.columns;
  trace.symbols.resize(symbols.rows * trace.columns);
  trace.coefficients.resize(trace.symbols.size());
  trace.contexts.resize(trace.symbols.size() * kContexts);

  MatrixBuffer<int16_t> quarters;
  scalar::History history(plan, quarters.Shape(symbols.rows, trace.columns));
  for (size_t row = 0; row < symbols.rows; ++row) {
    const TokenPlan& token = plan.tokens[row];
    trace.sent.push_back(static_cast<int32_t>(token.columns));
    trace.sixteenths.push_back(token.sixteenths);
    trace.match_length.push_back(static_cast<int32_t>(token.match_length));
    trace.header.push_back(frame.headers()[row].symbol());
    trace.table_offset.push_back(frame.headers()[row].table_offset());
    for (size_t column = 0; column < token.columns; ++column) {
      const size_t cell = row * trace.columns + column;
      trace.symbols[cell] = symbols.Row(row)[column];
      trace.coefficients[cell] =
          scalar::Scaled(frame.coefficients(), row, column) * static_cast<float>(token.sixteenths) * kUnit;
      size_t context_row = row * kContexts;
      for (const int32_t context : history.Contexts(row, column)) {
        trace.contexts[context_row++ * trace.columns + column] = static_cast<float>(context) * kUnit;
      }
      history.Record(row, column, history.Guess(row, column), trace.symbols[cell]);
    }
  }
  return trace;
}

}  // namespace kvtrie::predictive
