// The definition of ByteOps. Those with a `first` start there, a multiple of 8, so that the SIMD back end can leave
// them what does not fill a vector.
#pragma once

#include "kernels/backends/byte_ops.h"

namespace kvtrie::scalar {

void PeelBits(uint8_t* values, size_t first, PlanesOut planes);
void RestoreBits(PlanesIn planes, size_t first, uint8_t* values);

// `rest` starts at the first escape from `first` on.
size_t PeelTier(const uint8_t* ranks, size_t first, PlanesOut tier, uint8_t* rest);
void RestoreTier(PlanesIn tier, size_t first, const uint8_t* rest, uint8_t* ranks);
size_t CountEscapes(PlanesIn tier, size_t first);

const ByteOps& ReferenceByteOps();

}  // namespace kvtrie::scalar
