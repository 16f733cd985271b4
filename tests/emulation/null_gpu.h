// A GPU that costs nothing, for timing the host's side: the emulation's memory and streams, with launches, products
// and copies that do nothing.
#pragma once

#include <cstdint>

namespace kvtrie::emulation {

// What its encoders report of each frame. The payloads are noise.
void SetPayloadBytes(uint32_t bytes);

}  // namespace kvtrie::emulation
