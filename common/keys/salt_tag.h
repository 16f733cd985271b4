#pragma once

#include "common/keys/sha256.h"

namespace kvtrie {

// What a node keeps of a salt, so that a drop can name it. It has no part in the keys.
using SaltTag = uint64_t;

// For KV whose user is not known. Every drop of a salt takes it too.
inline constexpr SaltTag kUnknownSalt = 0;

// An adapter may put words of its own before the user's salt, and a zero byte between.
inline SaltTag TagOfSalt(std::string_view salt) {
  return FieldReader(Sha256().Add(AsBytes(salt.substr(salt.rfind('\0') + 1))).Finish()).Read<SaltTag>() | 1;
}

}  // namespace kvtrie
