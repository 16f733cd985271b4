// A whole codec, as an example. Nothing outside this folder knows of it.
#pragma once

#include "kernels/codecs/codec_info.h"

namespace kvtrie::test {

// It keeps the upper byte of each 16-bit value.
CodecInfo ToyCodecInfo();

}  // namespace kvtrie::test
