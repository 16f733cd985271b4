#include "kernels/codecs/predictive/payload.h"

#include "kernels/codecs/payload.h"
#include "kernels/codecs/predictive/first_token.h"
#include "kernels/codecs/predictive/side_row.h"

namespace kvtrie::predictive {
namespace {

struct Opening {
  uint8_t version = kPayloadVersion;
  Quality quality = Quality::kHigh;
  uint8_t refined = 0;
  uint8_t has_stand_ins = 0;
};

static_assert(sizeof(Opening) == kOpeningBytes);

using PackedId = std::array<uint8_t, 3>;

std::vector<rans::Row> SymbolRows(const Coding& coding, std::span<const GroupSymbols> groups) {
  std::vector<rans::Row> rows;
  for (size_t group = 0; group < groups.size(); ++group) {
    for (size_t row = 0; row < groups[group].headers.size(); ++row) {
      const TokenHeader& header = groups[group].headers[row];
      rows.push_back({groups[group].symbols.Row(row), coding.tuning(group).spread.data(), header.table_offset(),
                      kLastSymbolTable, coding.Columns(group, header)});
    }
  }
  return rows;
}

std::vector<rans::Row> RowsOfStream(std::span<const rans::Row> rows, size_t stream, size_t streams) {
  std::vector<rans::Row> dealt;
  for (size_t row = stream; row < rows.size(); row += streams) dealt.push_back(rows[row]);
  return dealt;
}

void WriteStandIns(std::span<const StandIn> stand_ins, uint32_t rows, Bytes& out) {
  Bytes marks(RoundUp(rows, 8) / 8);
  for (const StandIn& stand_in : stand_ins) marks[stand_in.row / 8] |= static_cast<uint8_t>(1 << stand_in.row % 8);
  AppendBytes(out, marks);
  for (const StandIn& stand_in : stand_ins)
    AppendBytes(out, BytesOf(std::span(&stand_in.id, 1)).first(sizeof(PackedId)));
}

std::vector<StandIn> ReadStandIns(FieldReader& reader, uint32_t rows) {
  const ByteSpan marks = reader.Take(RoundUp(rows, 8) / 8);
  std::vector<StandIn> stand_ins;
  for (uint32_t row = 0; row < rows && !reader.overran(); ++row) {
    if ((marks[row / 8] >> row % 8 & 1) == 0) continue;
    const auto id = reader.Read<PackedId>();
    stand_ins.push_back({row, Token{id[0]} | Token{id[1]} << 8 | Token{id[2]} << 16});
  }
  return stand_ins;
}

// A payload up to its symbols.
struct Opened {
  Payload payload;
  std::vector<ByteSpan> streams;
  rans::Cursor first;  // Past the headers.
  size_t first_token_end = 0;
};

Status ReadHeaders(const Coding& coding, uint32_t tokens, rans::Cursor& cursor, std::vector<GroupSymbols>& groups) {
  SideRow headers(coding.groups() * tokens);
  coding.backend->DecodeSymbols(coding.quality->tables, cursor, std::array{headers.row()});
  groups.resize(coding.groups());
  for (GroupSymbols& group : groups) {
    group.headers.resize(tokens);
    for (TokenHeader& header : group.headers) KVTRIE_RETURN_IF_ERROR(headers.NextHeader(header));
  }
  return {};
}

Result<Opened> OpenPayload(const Coding& coding, const KvSlice& slice, ByteSpan bytes, bool only_headers = false) {
  FieldReader version(bytes);
  FieldReader reader(bytes);
  const auto opening = reader.Read<Opening>();
  if (opening.version != kPayloadVersion)
    KVTRIE_RETURN_IF_ERROR(ReadVersion(version, "predictive", kShrunkPayloadVersion));
  if (opening.quality == Quality::kExact || opening.quality > Quality::kLow ||
      &coding.profile->tuning(opening.quality) != coding.quality) {
    return Damaged("the frame is not of the quality that was asked for");
  }
  if (opening.refined > 1 || opening.has_stand_ins > 1) return Damaged("the predictive payload has unknown flags");

  const uint32_t tokens = Coded(slice.range).size();
  const size_t first_bytes = (slice.range.size() - tokens) * ElementBytes(slice.view->dtype) *
                             slice.geometry->Width(slice.part.layer_begin, slice.part.layer_end);
  Result<Bytes> first_token = Bytes();
  if (opening.version == kShrunkPayloadVersion) {
    first_token = DecodeFirstToken(coding, slice, reader);
  } else if (const ByteSpan row = reader.Take(first_bytes); !only_headers) {
    first_token = Bytes(row.begin(), row.end());
  }
  KVTRIE_RETURN_IF_ERROR(first_token.status());
  Opened opened = {.payload = {opening.quality, opening.refined != 0, *std::move(first_token)},
                   .first_token_end = bytes.size() - reader.rest().size()};
  if (opening.has_stand_ins != 0) opened.payload.stand_ins = ReadStandIns(reader, tokens);
  KVTRIE_RETURN_IF_ERROR(ReadExactRows(coding, slice, reader, opened.payload.exact_rows));
  do {
    opened.streams.push_back(rans::Cursor::Delimit(reader));
    if (reader.overran()) return Damaged("the predictive payload is cut short");
    if (opened.streams.size() > kMaxStreams) return Damaged("the predictive payload has too many entropy streams");
  } while (!reader.rest().empty());

  const auto headers = static_cast<uint32_t>(RoundUp(coding.groups() * tokens, rans::kLanes));
  Result<rans::Cursor> first = rans::Cursor::Open(opened.streams.front(), only_headers ? headers : UINT32_MAX);
  KVTRIE_RETURN_IF_ERROR(first.status());
  opened.first = *std::move(first);
  KVTRIE_RETURN_IF_ERROR(ReadHeaders(coding, tokens, opened.first, opened.payload.groups));
  return opened;
}

Status ReadSymbols(const Coding& coding, Opened& opened) {
  std::vector<GroupSymbols>& groups = opened.payload.groups;
  for (size_t group = 0; group < groups.size(); ++group)
    groups[group].symbols = ShapeSymbols(coding, group, groups[group].headers);
  const std::vector<rans::Row> rows = SymbolRows(coding, groups);
  for (size_t stream = 0; stream < opened.streams.size(); ++stream) {
    Result<rans::Cursor> cursor = stream == 0 ? std::move(opened.first) : rans::Cursor::Open(opened.streams[stream]);
    KVTRIE_RETURN_IF_ERROR(cursor.status());
    coding.backend->DecodeSymbols(coding.quality->tables, *cursor, RowsOfStream(rows, stream, opened.streams.size()));
    if (!cursor->finished()) return Damaged("the entropy stream does not end with its symbols");
  }
  return {};
}

}  // namespace

std::vector<Token> IdsOf(const KvSlice& slice, TokenRange coded, std::span<const StandIn> stand_ins) {
  const std::span<const Token> known = slice.prompt.subspan(coded.begin, coded.size());
  std::vector<Token> ids(known.begin(), known.end());
  for (const StandIn& stand_in : stand_ins) {
    if (stand_in.row < ids.size()) ids[stand_in.row] = stand_in.id;
  }
  return ids;
}

KvRows FirstTokenOf(const KvSlice& slice) {
  return {*slice.geometry, *slice.view, slice.part, {slice.range.begin, Coded(slice.range).begin}};
}

KvRows RowOf(const Coding& coding, const KvSlice& slice, const ExactRow& exact) {
  const uint32_t token = Coded(slice.range).begin + exact.row;
  return {*slice.geometry, *slice.view, coding.PartOf(exact.group, *slice.geometry), {token, token + 1}};
}

void WriteExactRows(const Coding& coding, const KvSlice& slice, std::span<const ExactRow> rows, Bytes& out) {
  AppendField(out, static_cast<uint16_t>(rows.size()));
  for (const ExactRow& exact : rows) {
    AppendField(out, static_cast<uint16_t>(exact.group));
    AppendField(out, static_cast<uint8_t>(exact.row));
    RowOf(coding, slice, exact).AppendTo(out);
  }
}

Status ReadExactRows(const Coding& coding, const KvSlice& slice, FieldReader& reader, std::vector<ExactRow>& rows) {
  for (int left = reader.Read<uint16_t>(); left > 0 && !reader.overran(); --left) {
    ExactRow exact = {.group = reader.Read<uint16_t>(), .row = reader.Read<uint8_t>()};
    if (exact.group >= coding.groups() || exact.row >= Coded(slice.range).size()) {
      return Damaged("an exact row lies outside the frame");
    }
    exact.bytes = reader.Take(coding.model(exact.group).mean.size() * ElementBytes(slice.view->dtype));
    rows.push_back(exact);
  }
  return {};
}

void WritePayload(const Coding& coding, const KvSlice& slice, const Payload& payload, Bytes& out) {
  const uint32_t tokens = Coded(slice.range).size();
  const size_t start = out.size();
  AppendField(out, Opening{.quality = payload.quality,
                           .refined = static_cast<uint8_t>(payload.refined),
                           .has_stand_ins = static_cast<uint8_t>(!payload.stand_ins.empty())});
  FirstTokenOf(slice).AppendTo(out);
  out.erase(out.begin(), out.begin() + static_cast<ptrdiff_t>(ShrinkFirstToken(coding, slice, start, out)));
  if (!payload.stand_ins.empty()) WriteStandIns(payload.stand_ins, tokens, out);
  WriteExactRows(coding, slice, payload.exact_rows, out);

  SideRow headers(coding.groups() * tokens);
  for (const GroupSymbols& group : payload.groups) {
    for (const TokenHeader& header : group.headers) headers.Next() = header.symbol();
  }
  const std::vector<rans::Row> rows = SymbolRows(coding, payload.groups);
  uint32_t symbols = 0;
  for (const rans::Row& row : rows) symbols += row.count;
  const uint32_t streams = StreamsFor(symbols);
  for (uint32_t stream = 0; stream < streams; ++stream) {
    std::vector<rans::Row> dealt = RowsOfStream(rows, stream, streams);
    if (stream == 0) dealt.insert(dealt.begin(), headers.row());
    coding.backend->EncodeSymbols(coding.quality->tables, dealt).AppendTo(out);
  }
}

Result<Payload> ReadPayload(const Coding& coding, const KvSlice& slice, ByteSpan bytes) {
  Result<Opened> opened = OpenPayload(coding, slice, bytes);
  KVTRIE_RETURN_IF_ERROR(opened.status());
  KVTRIE_RETURN_IF_ERROR(ReadSymbols(coding, *opened));
  return std::move(opened->payload);
}

Result<Outline> ReadOutline(const Coding& coding, const KvSlice& slice, ByteSpan bytes) {
  const Result<Opened> opened = OpenPayload(coding, slice, bytes, /*only_headers=*/true);
  KVTRIE_RETURN_IF_ERROR(opened.status());
  Outline outline = {std::vector<LevelCounts>(coding.groups())};
  for (size_t group = 0; group < coding.groups(); ++group) {
    for (const TokenHeader& header : opened->payload.groups[group].headers) ++outline.levels[group].at(header.level);
  }
  if (bytes.front() != kShrunkPayloadVersion) return outline;
  outline.head = {{kPayloadVersion}, opened->first_token_end};
  AppendBytes(outline.head.bytes, bytes.subspan(1, kOpeningBytes - 1));
  AppendBytes(outline.head.bytes, opened->payload.first_token);
  return outline;
}

bool SaysRefined(ByteSpan bytes) { return FieldReader(bytes).Read<Opening>().refined == 1; }

}  // namespace kvtrie::predictive
