// The constants of the predictive payload. docs/formats.md describes it.
#pragma once

#include <array>
#include <cstdint>

namespace kvtrie::predictive {

// The second differs only in that it codes a sequence's first token, and is used only where that is smaller.
inline constexpr uint8_t kPayloadVersion = 1;
inline constexpr uint8_t kShrunkPayloadVersion = 2;
inline constexpr uint32_t kOpeningBytes = 4;

// A coefficient is rebuilt as a whole number of quarters of its token's step.
inline constexpr int32_t kQuartersPerStep = 4;
inline constexpr int32_t kMaxQuarters = 32000;
inline constexpr uint32_t kMaxColumns = 3072;

// Tokens of different steps compare in ticks. A token's quarter is this many by its level: each level suits an error
// that costs twice as much as at the one before.
inline constexpr int32_t kTicksPerStep = 256;
inline constexpr int kLevels = 12;
inline constexpr int kUnitLevel = 4;
inline constexpr std::array<int32_t, kLevels> kQuarterTicks = {256, 181, 128, 91, 64, 45, 32, 23, 16, 11, 8, 6};
inline constexpr int32_t kMaxTicks = 1 << 21;

// The first columns hold nine tenths of the energy, so the rounding of their synthesis rows would add a sixth to the
// codec's error. Each has a second row with what the rounding left, magnified by this shift, and the product gives
// that row the column's quarters, shrunk by the same.
inline constexpr uint32_t kRefinedColumns = 32;
inline constexpr int kRefinementBits = 5;

// A group's coefficients are first predicted from the leading ones of this many groups before it, cut to bytes.
inline constexpr size_t kChainedGroups = 2;
inline constexpr int32_t kMaxChained = 127;

// What that leaves is guessed from the token before, a running average and the latest repeat, each times its tap.
inline constexpr int kContexts = 3;
inline constexpr int kTapBits = 6;
inline constexpr int kAverageBits = 4;

// The taps are chosen by how many tokens the repeat matches: none, one, two, or three and more.
inline constexpr int kMatchLengths = 4;

// Deviations count quarter octaves. A column's spread s stands for 2^((s - kUnitSpread) / 4) steps of the quality,
// energy kUsualEnergy for a typical token, and table t for 2^((t - kUnitTable) / 4) steps of the token.
inline constexpr int kSpreads = 64;
inline constexpr int kUnitSpread = 28;
inline constexpr int kEnergies = 12;
inline constexpr int kUsualEnergy = 6;
inline constexpr int kUnitTable = 16;
inline constexpr int kLastSymbolTable = 40;
inline constexpr int kHeaderTable = kLastSymbolTable + 1;
inline constexpr int kTables = kHeaderTable + 1;

// A frame's rows may be dealt out to several entropy streams, since one keeps only one warp of a GPU busy. Each costs
// about 100 bytes.
inline constexpr uint32_t kMaxStreams = 32;
inline constexpr uint32_t kSymbolsPerStream = 1 << 16;

// How many a writer makes.
constexpr uint32_t StreamsFor(uint32_t symbols) {
  const uint32_t streams = symbols / kSymbolsPerStream;
  if (streams == 0) return 1;
  return streams < kMaxStreams ? streams : kMaxStreams;
}

// What is known of one token in one group before its symbols.
struct TokenHeader {
  static constexpr int kLargestSymbol = kLevels * kEnergies / 2 - 1;
  static constexpr int kSmallestSymbol = -kLargestSymbol - 1;

  uint8_t level = 0;
  uint8_t energy = 0;

  static constexpr TokenHeader Of(int symbol) {
    const int number = symbol - kSmallestSymbol;
    return {static_cast<uint8_t>(number / kEnergies), static_cast<uint8_t>(number % kEnergies)};
  }

  [[nodiscard]] constexpr int16_t symbol() const {
    return static_cast<int16_t>(level * kEnergies + energy + kSmallestSymbol);
  }

  // What a column's spread needs to become its table.
  [[nodiscard]] constexpr int32_t table_offset() const {
    return 2 * (level - kUnitLevel) + energy - kUsualEnergy - kUnitSpread + kUnitTable;
  }
};

// The encoder's own: the units of the network that weighs tokens, and of the signature that it guesses an id from.
inline constexpr uint32_t kHiddenUnits = 64;
inline constexpr uint32_t kSignatureUnits = 64;
inline constexpr uint32_t kLastWeighedPosition = 256;

}  // namespace kvtrie::predictive
