#include "kernels/format/rans.h"

#include <cmath>

#include "kernels/backends/scalar/scalar_backend.h"
#include "tests/kernels/each_backend.h"
#include "tests/support/checks.h"
#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

constexpr uint8_t kTableCount = 4;
constexpr size_t kZero = rans::kZeroLetter;

// Nearly certain, flat, escape only, and ragged with holes.
std::vector<int16_t> ExtremeFrequencies() {
  std::vector<int16_t> all(size_t{kTableCount} * rans::kLetters);
  const MatrixView<int16_t> tables = {all.data(), kTableCount, rans::kLetters, rans::kLetters};
  tables.Row(0)[rans::kEscapeLetter] = 1;
  tables.Row(0)[kZero] = rans::kSlots - 1;
  std::fill_n(tables.Row(1), rans::kLetters, int16_t{rans::kSlots / rans::kLetters});
  tables.Row(2)[rans::kEscapeLetter] = rans::kSlots;
  tables.Row(3)[rans::kEscapeLetter] = 1;
  Random random(0);
  for (uint32_t slot = 1; slot < rans::kSlots; ++slot)
    ++tables.Row(3)[static_cast<int>(random.Normal(6)) * 2 + rans::kZeroLetter];
  return all;
}

rans::Tables ExtremeTables() {
  return Must(rans::Tables::Make({ExtremeFrequencies().data(), kTableCount, rans::kLetters, rans::kLetters}));
}

struct Message {
  std::vector<int16_t> symbols;
  std::vector<uint8_t> tables;
  int32_t swing = 0;  // How far rows move their tables, which takes some past either end.

  // Rows of one, two, three and more steps.
  std::vector<rans::Row> Rows() {
    std::vector<rans::Row> rows;
    for (size_t start = 0, count = rans::kLanes; start < symbols.size(); start += count, count += rans::kLanes) {
      rows.push_back({&symbols[start], &tables[start], swing * (static_cast<int32_t>(rows.size() % 3) - 1),
                      kTableCount - 1, static_cast<uint32_t>(std::min(count, symbols.size() - start))});
    }
    return rows;
  }
};

Message RandomMessage(uint32_t seed, size_t steps) {
  Random random(seed);
  Message message = {random.Many<int16_t>(steps * rans::kLanes, -12, 12),
                     random.Many<uint8_t>(steps * rans::kLanes, 0, kTableCount - 1)};
  constexpr std::array<int16_t, 7> kEdges = {INT16_MIN, -129, -128, -127, 127, 128, INT16_MAX};
  for (size_t index = 0; index < message.symbols.size(); index += 37)
    message.symbols[index] = kEdges.at(index % kEdges.size());
  return message;
}

Bytes Serialised(const rans::Stream& stream) {
  Bytes bytes;
  stream.AppendTo(bytes);
  return bytes;
}

using Rans = EachBackend;

TEST_P(Rans, WritesTheReferenceStreamAndReadsItBack) {
  const rans::Tables tables = ExtremeTables();
  for (const uint32_t steps : {0U, 1U, 2U, 7U, 600U}) {
    Message message = RandomMessage(steps, steps);
    message.swing = 1;
    const rans::Stream stream = backend().EncodeSymbols(tables, message.Rows());
    ASSERT_EQ(stream, ScalarBackend().EncodeSymbols(tables, message.Rows())) << steps;

    Message decoded = {std::vector<int16_t>(message.symbols.size()), message.tables, message.swing};
    rans::Cursor cursor = Must(rans::Cursor::Open(Serialised(stream)));
    backend().DecodeSymbols(tables, cursor, decoded.Rows());
    EXPECT_EQ(decoded.symbols, message.symbols);
    EXPECT_TRUE(cursor.finished());
  }
}

TEST_P(Rans, ComesWithinOnePercentOfTheTablesEntropy) {
  const std::vector<int16_t> frequencies = ExtremeFrequencies();
  const std::span table = std::span(frequencies).last(rans::kLetters);
  std::discrete_distribution<size_t> draw(table.begin() + 1, table.end());
  Random random(1);
  Message message;
  double bits = 0;
  for (size_t index = 0; index < size_t{2000} * rans::kLanes; ++index) {
    const size_t letter = draw(random.engine()) + 1;
    message.symbols.push_back(static_cast<int16_t>(letter - kZero));
    message.tables.push_back(kTableCount - 1);
    bits += std::log2(double{rans::kSlots} / table[letter]);
  }
  const size_t bytes = Serialised(backend().EncodeSymbols(ExtremeTables(), message.Rows())).size();
  EXPECT_NEAR(static_cast<double>(bytes) * 8 / bits, 1, 0.01);
}

TEST_P(Rans, AStreamThatRunsDryIsNoticed) {
  const rans::Tables tables = ExtremeTables();
  Message message = RandomMessage(3, 100);
  const rans::Stream whole = backend().EncodeSymbols(tables, message.Rows());
  for (const bool words : {true, false}) {
    rans::Stream stream = whole;
    words ? stream.words.resize(5) : stream.escapes.resize(5);
    rans::Cursor cursor = Must(rans::Cursor::Open(Serialised(stream)));
    backend().DecodeSymbols(tables, cursor, message.Rows());
    EXPECT_TRUE(cursor.overran());
    EXPECT_FALSE(cursor.finished());
  }
}

INSTANTIATE_TEST_SUITE_P(, Rans, testing::ValuesIn(AvailableBackends()), BackendName);

TEST(RansFormat, RefusesImpossibleStatesAndSizes) {
  rans::Stream stream;
  EXPECT_TRUE(Fails(rans::Cursor::Open(Serialised(stream)), Code::kDamaged, "impossible state"));
  stream.states.fill(rans::kLowestState);
  Bytes bytes = Serialised(stream);
  EXPECT_TRUE(rans::Cursor::Open(bytes).ok());
  bytes[3] = 0xFF;
  EXPECT_TRUE(Fails(rans::Cursor::Open(bytes), Code::kDamaged, "size"));
}

}  // namespace
}  // namespace kvtrie::test
