#include "kernels/format/rans.h"

#include <algorithm>
#include <numeric>

namespace kvtrie::rans {

Result<Tables> Tables::Make(MatrixView<const int16_t> frequencies) {
  Tables tables;
  tables.by_letter_.reserve(frequencies.rows * kLetters);
  tables.by_slot_.reserve(frequencies.rows * kSlots);
  for (size_t table = 0; table < frequencies.rows; ++table) {
    const std::span row(frequencies.Row(table), frequencies.columns);
    if (row.size() != kLetters || std::ranges::min(row) < 0 || row[kEscapeLetter] == 0 ||
        std::accumulate(row.begin(), row.end(), uint32_t{0}) != kSlots) {
      return Invalid("entropy table ", table, " must have an escape and sum to ", kSlots);
    }
    uint32_t first_slot = 0;
    for (uint32_t letter = 0; letter < kLetters; ++letter) {
      const auto frequency = static_cast<uint32_t>(row[letter]);
      tables.by_letter_.push_back(static_cast<int32_t>(frequency | first_slot << 16));
      for (uint32_t offset = 0; offset < frequency; ++offset) {
        tables.by_slot_.push_back(static_cast<int32_t>((frequency - 1) | offset << 12 | letter << 24));
      }
      first_slot += frequency;
    }
  }
  return tables;
}

void Stream::AppendTo(Bytes& out) const {
  AppendField(out, static_cast<uint32_t>(words.size()));
  AppendField(out, static_cast<uint32_t>(escapes.size()));
  AppendField(out, states);
  AppendBytes(out, BytesOf(std::span(words)));
  AppendBytes(out, BytesOf(std::span(escapes)));
}

Result<Cursor> Cursor::Open(ByteSpan bytes, uint32_t most_symbols) {
  FieldReader reader(bytes);
  const auto word_count = reader.Read<uint32_t>();
  const auto escape_count = reader.Read<uint32_t>();
  Cursor cursor;
  cursor.stream_ = {.states = reader.Read<decltype(Stream::states)>()};
  cursor.stream_.words =
      FieldReader(reader.Take(word_count * sizeof(uint16_t))).ReadArray<uint16_t>(std::min(word_count, most_symbols));
  cursor.stream_.escapes =
      FieldReader(reader.Take(escape_count * sizeof(int16_t))).ReadArray<int16_t>(std::min(escape_count, most_symbols));
  if (reader.overran() || !reader.rest().empty()) return Damaged("the entropy stream's size does not match its header");
  if (!std::ranges::all_of(cursor.stream_.states,
                           [](uint32_t state) { return state >= kLowestState && state >> 31 == 0; })) {
    return Damaged("the entropy stream starts from an impossible state");
  }
  cursor.word_count_ = cursor.stream_.words.size();
  cursor.stream_.words.resize(cursor.word_count_ + kLanes);
  return cursor;
}

ByteSpan Cursor::Delimit(FieldReader& reader) {
  const auto counts = FieldReader(reader).Read<std::array<uint32_t, 2>>();
  return reader.Take(sizeof(counts) + sizeof(Stream::states) + (size_t{counts[0]} + counts[1]) * sizeof(uint16_t));
}

bool Cursor::finished() const {
  return words_taken_ == word_count_ && escapes_taken_ == stream_.escapes.size() &&
         std::ranges::all_of(stream_.states, [](uint32_t state) { return state == kLowestState; });
}

}  // namespace kvtrie::rans
