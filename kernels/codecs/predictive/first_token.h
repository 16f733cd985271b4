// A sequence's first token. Attention leans on it far more than on any other, but it differs little between prompts.
#pragma once

#include <optional>

#include "kernels/codecs/predictive/span.h"

namespace kvtrie::predictive {

// An entropy stream that stands for the row's elements. None if the profile has no model of it, or the row is smaller
// as it is.
std::optional<Bytes> EncodeFirstToken(const Coding& coding, const KvSlice& slice, ByteSpan row);

// Takes such a stream from the reader, and gives the elements.
Result<Bytes> DecodeFirstToken(const Coding& coding, const KvSlice& slice, FieldReader& reader);

// A payload of the first version has the row as it is, which is all that a GPU's kernels know. These turn the one that
// begins at `start` into the second version where that is smaller, and back. The last gives no bytes for any other.
void ShrinkFirstToken(const Coding& coding, const KvSlice& slice, size_t start, Bytes& out);
Result<Bytes> ExpandFirstToken(const Coding& coding, const KvSlice& slice, ByteSpan payload);

}  // namespace kvtrie::predictive
