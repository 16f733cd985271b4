// The reference entropy coder, one symbol at a time.
#pragma once

#include <span>

#include "kernels/format/rans.h"

namespace kvtrie::scalar {

rans::Stream EncodeSymbols(const rans::Tables& tables, std::span<const rans::Row> rows);
void DecodeSymbols(const rans::Tables& tables, rans::Cursor& cursor, std::span<const rans::Row> rows);

}  // namespace kvtrie::scalar
