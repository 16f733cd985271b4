// The constants that calibration needs to write a profile.
#include "client/python/bindings/bindings.h"
#include "kernels/backends/backend.h"
#include "kernels/format/ladder.h"
#include "kernels/format/predictive.h"
#include "kernels/format/profile.h"

namespace kvtrie::python {

void BindFormat(nb::module_& module) {
  const std::initializer_list<std::pair<const char*, int64_t>> constants = {
      {"PROFILE_VERSION", kProfileVersion},
      {"WEIGHT_BIAS", Weights::kBias},
      {"QUAD_ROWS", Weights::kQuadRows},
      {"PANEL_COLUMNS", Weights::kPanelColumns},
      {"COLUMN_UNIT", Weights::kColumnUnit},
      {"LANES", rans::kLanes},
      {"SLOTS", rans::kSlots},
      {"LETTERS", rans::kLetters},
      {"ZERO_LETTER", rans::kZeroLetter},
      {"ESCAPE_LETTER", rans::kEscapeLetter},

      {"TICKS_PER_STEP", predictive::kTicksPerStep},
      {"RESIDUAL_RMS", static_cast<int64_t>(kResidualRms)},
      {"MAX_COLUMNS", predictive::kMaxColumns},
      {"REFINED_COLUMNS", predictive::kRefinedColumns},
      {"REFINEMENT_BITS", predictive::kRefinementBits},
      {"CHAINED_GROUPS", predictive::kChainedGroups},
      {"CONTEXTS", predictive::kContexts},
      {"TAP_BITS", predictive::kTapBits},
      {"MATCH_LENGTHS", predictive::kMatchLengths},
      {"SPREADS", predictive::kSpreads},
      {"UNIT_SPREAD", predictive::kUnitSpread},
      {"UNIT_TABLE", predictive::kUnitTable},
      {"LARGEST_HEADER", predictive::TokenHeader::kLargestSymbol},
      {"LAST_SYMBOL_TABLE", predictive::kLastSymbolTable},
      {"HEADER_TABLE", predictive::kHeaderTable},
      {"TABLES", predictive::kTables},
      {"HIDDEN_UNITS", predictive::kHiddenUnits},
      {"SIGNATURE_UNITS", predictive::kSignatureUnits},
      {"LAST_WEIGHED_POSITION", predictive::kLastWeighedPosition},

      {"LADDER_MAX_FIXED", ladder::kMaxFixed},
      {"LADDER_MAX_UNIT_EXPONENT", ladder::kMaxUnitExponent},
      {"LADDER_GAIN_BITS", ladder::kGainBits},
      {"LADDER_PHASE_BITS", ladder::kPhaseBits},
      {"LADDER_SINE_BITS", ladder::kSineBits},
      {"LADDER_SPREADS", ladder::kSpreads},
      {"LADDER_UNIT_TABLE", ladder::kUnitTable},
      {"LADDER_TABLES", ladder::kTables},
  };
  for (const auto& [name, value] : constants) module.attr(name) = value;
  module.attr("QUARTER_TICKS") = std::vector(predictive::kQuarterTicks.begin(), predictive::kQuarterTicks.end());
}

}  // namespace kvtrie::python
