// What the encoder sees on its way, for calibration to fit taps and entropy tables to.
#pragma once

#include <vector>

#include "kernels/codecs/predictive_frame.h"

namespace kvtrie::predictive {

// A row for each coded token. The columns that a token does not send hold zeros.
struct Trace {
  size_t columns = 0;
  std::vector<int32_t> sent;          // [token]: how many columns.
  std::vector<int32_t> sixteenths;    // [token]: its step.
  std::vector<int32_t> match_length;  // [token]
  std::vector<int32_t> header;        // [token]: the symbol that codes its level and energy.
  std::vector<int32_t> table_offset;  // [token]
  std::vector<int32_t> symbols;       // [token, column]
  std::vector<float> coefficients;    // [token, column], in the quality's steps.
  std::vector<float> contexts;        // [token, context, column], in the quality's steps.
};

// The frame must have been analysed.
Trace TraceOf(const Frame& frame);

}  // namespace kvtrie::predictive
