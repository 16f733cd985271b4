// The keys of states: what windowed and recurrent layers hold after exactly one prefix.
//
// A state is an object. Those that end in the same link of a prompt form a group, which lets a lookup list them with no
// knowledge of where they end.
#pragma once

#include <string_view>

#include "common/keys/object_key.h"

namespace kvtrie {

// The chain, of one token, that names the state after `length` tokens. `length` is from 1 to keys.size().
KeyChain StateKey(const KeyChain& keys, std::string_view format, uint32_t length);

// A path that matches nothing, and whose short links are the states that end in the link that starts at `begin`.
BlockPath StatesAfter(const KeyChain& keys, std::string_view format, uint32_t begin);

}  // namespace kvtrie
