// The constants of the predictive payload. docs/formats.md describes it.
#pragma once

#include <array>
#include <cstdint>

namespace kvtrie::predictive {

inline constexpr uint8_t kPayloadVersion = 1;

// A token's step, in sixteenths of its quality's step, by its level of fineness: about 2^(-level / 4).
inline constexpr int kLevels = 8;
inline constexpr std::array<int32_t, kLevels> kStepSixteenths = {16, 13, 11, 10, 8, 7, 6, 5};

// A coefficient is rebuilt as a whole number of quarters of its token's step. The limits on that number, on the
// columns and on the weights keep a row's product with a matrix inside 32 bits.
inline constexpr int32_t kQuartersPerStep = 4;
inline constexpr int32_t kMaxQuarters = 8000;
inline constexpr uint32_t kMaxColumns = 4096;

// Without VNNI, x86 adds pairs of 8-bit products in 16 bits and saturates. Seven-bit weights cannot reach that.
inline constexpr int kMinWeight = -64;
inline constexpr int kMaxWeight = 63;

// The first columns hold nine tenths of the energy, so the rounding of their synthesis rows would add a sixth to the
// codec's error. Each has a second row with what the rounding left, magnified by this shift, and the product gives
// that row the column's quarters, shrunk by the same.
inline constexpr uint32_t kRefinedColumns = 32;
inline constexpr int kRefinementBits = 5;

// A coefficient is guessed from the token before, a running average and the latest repeat, each times its tap.
inline constexpr int kContexts = 3;
inline constexpr int kTapBits = 6;
inline constexpr int kAverageBits = 4;
inline constexpr int kReciprocalBits = 12;

// The taps are chosen by how many tokens the repeat matches: none, one, two, or three and more.
inline constexpr int kMatchLengths = 4;

// A symbol's entropy table is its column's spread plus its token's level and energy. All three count quarter octaves
// of deviation: spread s stands for 2^((s - kUnitSpread) / 4) steps, and energy kUsualEnergy for a typical token.
inline constexpr int kSpreads = 41;
inline constexpr int kUnitSpread = 12;
inline constexpr int kEnergies = 8;
inline constexpr int kUsualEnergy = 4;

// The last table codes each token's header, level * kEnergies + energy.
inline constexpr int kHeaderTable = kSpreads + (kLevels - 1) + (kEnergies - 1);
inline constexpr int kTables = kHeaderTable + 1;

}  // namespace kvtrie::predictive
