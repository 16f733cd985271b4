#include "kernels/backends/scalar/rans_coder.h"

#include <algorithm>
#include <ranges>

namespace kvtrie::scalar {
namespace {

void EncodeSymbol(const int32_t* table, int16_t symbol, uint32_t& state, rans::Stream& stream) {
  int letter = symbol + rans::kZeroLetter;
  if (letter <= rans::kEscapeLetter || letter >= rans::kLetters || (table[letter] & 0xFFFF) == 0) {
    letter = rans::kEscapeLetter;
    stream.escapes.push_back(symbol);
  }
  const uint32_t frequency = static_cast<uint32_t>(table[letter]) & 0xFFFF;
  const uint32_t first_slot = static_cast<uint32_t>(table[letter]) >> 16;
  if (state >> rans::kEmitShift >= frequency) {
    stream.words.push_back(static_cast<uint16_t>(state));
    state >>= rans::kWordBits;
  }
  state = state / frequency * rans::kSlots + state % frequency + first_slot;
}

int16_t DecodeSymbol(const int32_t* table, uint32_t& state, rans::Cursor& cursor) {
  const auto entry = static_cast<uint32_t>(table[state % rans::kSlots]);
  state = state / rans::kSlots * (entry % rans::kSlots + 1) + (entry >> 12) % rans::kSlots;
  if (state < rans::kLowestState) {
    state = state << rans::kWordBits | *cursor.words();
    cursor.SkipWords(1);
  }
  const auto letter = static_cast<int>(entry >> 24);
  return letter == rans::kEscapeLetter ? cursor.TakeEscape() : static_cast<int16_t>(letter - rans::kZeroLetter);
}

size_t TableOf(const rans::Row& row, size_t index) {
  return static_cast<size_t>(std::clamp(row.tables[index] + row.table_offset, 0, row.last_table));
}

}  // namespace

// rANS is a stack: the encoder goes backwards, so that the decoder can go forwards and stop anywhere.
rans::Stream EncodeSymbols(const rans::Tables& tables, std::span<const rans::Row> rows) {
  rans::Stream stream;
  stream.states.fill(rans::kLowestState);
  for (const rans::Row& row : std::views::reverse(rows)) {
    for (size_t index = row.count; index-- > 0;) {
      EncodeSymbol(tables.by_letter() + TableOf(row, index) * rans::kLetters, row.symbols[index],
                   stream.states[index % rans::kLanes], stream);
    }
  }
  std::ranges::reverse(stream.words);
  std::ranges::reverse(stream.escapes);
  return stream;
}

void DecodeSymbols(const rans::Tables& tables, rans::Cursor& cursor, std::span<const rans::Row> rows) {
  for (const rans::Row& row : rows) {
    for (size_t index = 0; index < row.count && !cursor.overran(); ++index) {
      row.symbols[index] = DecodeSymbol(tables.by_slot() + TableOf(row, index) * rans::kSlots,
                                        cursor.states()[index % rans::kLanes], cursor);
    }
  }
}

}  // namespace kvtrie::scalar
