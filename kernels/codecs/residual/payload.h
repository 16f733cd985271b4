// The fields of a residual payload. docs/formats.md has their layout.
#pragma once

#include "kernels/codecs/predictive/payload.h"
#include "kernels/codecs/residual/guide.h"
#include "kernels/format/residual.h"

namespace kvtrie::residual {

// What can be read without the bases.
struct Preamble {
  Quality quality = Quality::kHigh;
  std::vector<Reference> references;
  ByteSpan rest;
};

Result<Preamble> ReadPreamble(ByteSpan bytes, TokenRange range);

// What a guided row's energy is coded against: its own in the group before, or else that of the row before.
inline int EnergyBefore(std::span<const predictive::GroupSymbols> groups, const Guide& guide, size_t group,
                        size_t row) {
  if (group > 0) return groups[group - 1].headers[row].energy;
  return row > 0 && guide.Guides(row - 1) ? groups[0].headers[row - 1].energy : kSilent;
}

// `body` has no stand-ins, and the headers and symbols of its guided rows are those of format/residual.h.
void WritePayload(const predictive::Coding& coding, const KvSlice& slice, std::span<const Reference> references,
                  const Guide& guide, const predictive::Payload& body, Bytes& out);

// The result points into `rest` and the thread's workspace.
Result<predictive::Payload> ReadBody(const predictive::Coding& coding, const KvSlice& slice, const Guide& guide,
                                     ByteSpan rest);

}  // namespace kvtrie::residual
