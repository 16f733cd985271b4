#include "kernels/codecs/residual/payload.h"

#include <algorithm>

#include "common/base/varint.h"
#include "kernels/codecs/payload.h"
#include "kernels/codecs/predictive/first_token.h"
#include "kernels/codecs/predictive/side_row.h"
#include "kernels/codecs/residual/prices.h"

namespace kvtrie::residual {
namespace {

using predictive::Coding;
using predictive::GroupSymbols;
using predictive::SideRow;
using predictive::TokenHeader;

uint8_t ChooseTable(SideRow& side, const rans::Tables& tables) {
  const int32_t table = Prices(tables).CheapestTable(side.symbols());
  side.set_table(table);
  return static_cast<uint8_t>(table);
}

// The headers of all groups.
struct SideRows {
  SideRows(size_t groups, const Guide& guide, uint8_t level_table = 0, uint8_t energy_table = 0)
      : fresh(groups * (guide.rows() - Guided(guide)), predictive::kHeaderTable),
        levels(groups * Guided(guide), level_table),
        energies(groups * Guided(guide), energy_table) {}

  static size_t Guided(const Guide& guide) {
    size_t count = 0;
    for (size_t row = 0; row < guide.rows(); ++row) count += static_cast<size_t>(guide.Guides(row));
    return count;
  }

  std::vector<rans::Row> rows() {
    std::vector all = {fresh.row(), levels.row(), energies.row()};
    std::erase_if(all, [](const rans::Row& row) { return row.count == 0; });
    return all;
  }

  SideRow fresh;
  SideRow levels;
  SideRow energies;
};

void AppendCoefficientRows(const Coding& coding, const Guide& guide, std::span<const GroupSymbols> groups,
                           std::vector<rans::Row>& rows) {
  for (size_t group = 0; group < groups.size(); ++group) {
    for (size_t row = 0; row < guide.rows(); ++row) {
      const TokenHeader& header = groups[group].headers[row];
      if (guide.Guides(row) && header.energy == kSilent) continue;
      rows.push_back({groups[group].symbols.Row(row), coding.tuning(group).spread.data(),
                      guide.Guides(row) ? TableOffset(header) : header.table_offset(), predictive::kLastSymbolTable,
                      coding.Columns(group, header)});
    }
  }
}

Status UnpackHeaders(const Guide& guide, SideRows& side, std::vector<GroupSymbols>& groups) {
  for (size_t group = 0; group < groups.size(); ++group) {
    groups[group].headers.resize(guide.rows());
    for (size_t row = 0; row < guide.rows(); ++row) {
      if (!guide.Guides(row)) {
        KVTRIE_RETURN_IF_ERROR(side.fresh.NextHeader(groups[group].headers[row]));
        continue;
      }
      const int level = guide.BaseLevel(group, row) + side.levels.Next();
      const int energy = EnergyBefore(groups, guide, group, row) + side.energies.Next();
      if (level < 0 || level >= predictive::kLevels || energy < 0 || energy >= kEnergies)
        return Damaged("a token's header is out of range");
      groups[group].headers[row] = {static_cast<uint8_t>(level), static_cast<uint8_t>(energy)};
    }
  }
  return {};
}

// How the first token is sent. From kPatches on, the number also counts the bytes in which it differs from the base's.
constexpr uint32_t kAsItIs = 0;
constexpr uint32_t kPatches = 1;

// No row has so many bytes to patch.
constexpr uint32_t kCoded = 1 << 24;
static_assert(kCoded > kPatches + kMaxLayerValues * sizeof(float));

// Two prefills of the same first token differ in few bytes, if in any.
void WriteFirstToken(const Coding& coding, const KvSlice& slice, ByteSpan base, Bytes& out) {
  Bytes own;
  predictive::FirstTokenOf(slice).AppendTo(own);
  if (own.empty()) return;
  const std::optional<Bytes> coded = EncodeFirstToken(coding, slice, own);
  if (coded) {
    FieldReader reader(*coded);
    own = *DecodeFirstToken(coding, slice, reader);
  }
  Bytes patches;
  uint32_t count = 0;
  for (size_t index = 0, patched = 0; index < base.size(); ++index) {
    if (own[index] == base[index]) continue;
    AppendVarint(patches, index - std::exchange(patched, index + 1));
    patches.push_back(own[index]);
    ++count;
  }
  const Bytes& whole = coded ? *coded : own;
  const bool patch = !base.empty() && patches.size() < whole.size();
  const uint32_t whole_kind = coded ? kCoded : kAsItIs;
  AppendVarint(out, patch ? kPatches + count : whole_kind);
  AppendBytes(out, patch ? patches : whole);
}

Result<Bytes> ReadFirstToken(const Coding& coding, const KvSlice& slice, ByteSpan base, FieldReader& reader) {
  if (slice.range.begin > 0) return Bytes();
  const uint32_t kind = ReadVarint(reader);
  if (kind == kCoded) return DecodeFirstToken(coding, slice, reader);
  if (kind != kAsItIs && base.empty()) return Damaged("no base has the residual's first token");
  const ByteSpan row = kind != kAsItIs ? base : reader.Take(predictive::FirstTokenOf(slice).row_bytes());
  Bytes own(row.begin(), row.end());
  size_t index = 0;
  for (uint32_t left = kind; left > kPatches; --left, ++index) {
    index += ReadVarint(reader);
    if (index >= own.size()) return Damaged("a patch lies outside the first token");
    own[index] = reader.Read<uint8_t>();
  }
  return own;
}

}  // namespace

Result<Preamble> ReadPreamble(ByteSpan bytes, TokenRange range) {
  FieldReader reader(bytes);
  KVTRIE_RETURN_IF_ERROR(ReadVersion(reader, "residual", kPayloadVersion));
  const auto quality = reader.Read<Quality>();
  Result<std::vector<Reference>> references = ReadReferences(reader, range);
  KVTRIE_RETURN_IF_ERROR(references.status());
  return Preamble{quality, *std::move(references), reader.rest()};
}

void WritePayload(const Coding& coding, const KvSlice& slice, std::span<const Reference> references, const Guide& guide,
                  const predictive::Payload& body, Bytes& out) {
  AppendField(out, kPayloadVersion);
  AppendField(out, body.quality);
  WriteReferences(references, out);
  WriteFirstToken(coding, slice, guide.first_token(), out);
  WriteExactRows(coding, slice, body.exact_rows, out);

  SideRows side(coding.groups(), guide);
  for (size_t group = 0; group < coding.groups(); ++group) {
    for (size_t row = 0; row < guide.rows(); ++row) {
      const TokenHeader& header = body.groups[group].headers[row];
      if (guide.Guides(row)) {
        side.levels.Next() = static_cast<int16_t>(header.level - guide.BaseLevel(group, row));
        side.energies.Next() = static_cast<int16_t>(header.energy - EnergyBefore(body.groups, guide, group, row));
      } else {
        side.fresh.Next() = header.symbol();
      }
    }
  }
  AppendField(out, ChooseTable(side.levels, coding.quality->tables));
  AppendField(out, ChooseTable(side.energies, coding.quality->tables));
  std::vector<rans::Row> rows = side.rows();
  AppendCoefficientRows(coding, guide, body.groups, rows);
  coding.backend->EncodeSymbols(coding.quality->tables, rows).AppendTo(out);
}

Result<predictive::Payload> ReadBody(const Coding& coding, const KvSlice& slice, const Guide& guide, ByteSpan rest) {
  FieldReader reader(rest);
  Result<Bytes> first_token = ReadFirstToken(coding, slice, guide.first_token(), reader);
  KVTRIE_RETURN_IF_ERROR(first_token.status());
  predictive::Payload body = {.first_token = *std::move(first_token),
                              .groups = std::vector<GroupSymbols>(coding.groups())};
  KVTRIE_RETURN_IF_ERROR(ReadExactRows(coding, slice, reader, body.exact_rows));
  const auto tables = reader.Read<std::array<uint8_t, 2>>();
  if (reader.overran()) return Damaged("the residual payload is cut short");
  if (std::ranges::max(tables) > predictive::kLastSymbolTable) return Damaged("the residual names an unknown table");

  Result<rans::Cursor> cursor = rans::Cursor::Open(reader.rest());
  KVTRIE_RETURN_IF_ERROR(cursor.status());
  SideRows side(coding.groups(), guide, tables[0], tables[1]);
  coding.backend->DecodeSymbols(coding.quality->tables, *cursor, side.rows());
  KVTRIE_RETURN_IF_ERROR(UnpackHeaders(guide, side, body.groups));
  for (size_t group = 0; group < coding.groups(); ++group)
    body.groups[group].symbols = ShapeSymbols(coding, group, body.groups[group].headers);
  std::vector<rans::Row> rows;
  AppendCoefficientRows(coding, guide, body.groups, rows);
  coding.backend->DecodeSymbols(coding.quality->tables, *cursor, rows);
  if (!cursor->finished()) return Damaged("the entropy stream does not end with its symbols");
  return body;
}

}  // namespace kvtrie::residual
