#include "common/base/copy.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace kvtrie {

void KvtrieCopyPastCache(const uint8_t* source, size_t bytes, uint8_t* to) {
  ByteSpan from(source, bytes);
#ifdef __SSE2__
  constexpr size_t kLine = 64;
  constexpr size_t kLeastBytes = size_t{16} * 1024;
  if (from.size() >= kLeastBytes) {
    const size_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
    const size_t end = head + (from.size() - head) / kLine * kLine;
    CopyBytes(from.first(head), to);
    for (size_t line = head; line < end; line += kLine) {
#pragma GCC unroll 4
      for (size_t step = 0; step < kLine; step += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + line + step),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(&from[line + step])));
      }
    }
    _mm_sfence();
    from = from.subspan(end);
    to += end;
  }
#endif
  CopyBytes(from, to);
}

}  // namespace kvtrie
