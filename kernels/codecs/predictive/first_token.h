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

// A payload of the first version has the row as it is, which is all that a GPU's kernels know. This turns the one that
// begins at `start` into the second version where that is smaller. What follows the row stays where it is, so the
// result is how many bytes later the frame now begins.
size_t ShrinkFirstToken(const Coding& coding, const KvSlice& slice, size_t start, std::span<uint8_t> frame);

}  // namespace kvtrie::predictive
