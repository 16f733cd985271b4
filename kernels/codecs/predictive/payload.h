// The fields of a predictive payload. docs/formats.md has their layout.
#pragma once

#include <vector>

#include "kernels/codecs/predictive/span.h"

namespace kvtrie::predictive {

// A token whose id the writer did not know, and the one that the frame codes it as.
struct StandIn {
  uint32_t row = 0;
  Token id = 0;
};

// A token's values in one group, as they are. They replace what its symbols decode to.
struct ExactRow {
  size_t group = 0;
  uint32_t row = 0;
  ByteSpan bytes;  // Only in a payload that was read.
};

// Rows count from the segment's first coded token.
struct Payload {
  Quality quality = Quality::kHigh;
  bool refined = false;  // The guard has spent more bits than usual.
  Bytes first_token;     // Its elements. Only in a payload that was read.
  std::vector<StandIn> stand_ins;
  std::vector<ExactRow> exact_rows;
  std::vector<GroupSymbols> groups;
};

void WriteExactRows(const Coding& coding, const KvSlice& slice, std::span<const ExactRow> rows, Bytes& out);
Status ReadExactRows(const Coding& coding, const KvSlice& slice, FieldReader& reader, std::vector<ExactRow>& rows);

// Takes what is stored as it is from the slice.
void WritePayload(const Coding& coding, const KvSlice& slice, const Payload& payload, Bytes& out);

// Reads and checks all of it, which takes no token ids. The result points into `bytes` and the thread's workspace.
Result<Payload> ReadPayload(const Coding& coding, const KvSlice& slice, ByteSpan bytes);

// How many of a group's rows are at each level.
using LevelCounts = std::array<uint16_t, kLevels>;

// In place of so many of a payload's first bytes, these make it one of the first version. One that is has none.
struct ExpandedHead {
  Bytes bytes;
  size_t replaces = 0;
};

// What the host must read of a payload that a GPU decodes. That goes no further than the headers.
struct Outline {
  std::vector<LevelCounts> levels;
  ExpandedHead head;
};

Result<Outline> ReadOutline(const Coding& coding, const KvSlice& slice, ByteSpan bytes);

bool SaysRefined(ByteSpan bytes);

// The ids that the tokens `coded` are predicted from.
std::vector<Token> IdsOf(const KvSlice& slice, TokenRange coded, std::span<const StandIn> stand_ins);

// The parts of a view that a payload stores as they are.
KvRows FirstTokenOf(const KvSlice& slice);
KvRows RowOf(const Coding& coding, const KvSlice& slice, const ExactRow& exact);

}  // namespace kvtrie::predictive
