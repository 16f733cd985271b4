#include "tests/support/copy_watch.h"

#include <atomic>

namespace {

// Smaller ones are keys, headers and text.
constexpr size_t kLeastBytes = 1024;

std::atomic<void (*)(kvtrie::ByteSpan, const void*)> current_watcher = nullptr;
thread_local bool is_inside = false;

template <typename Copy>
void Watched(void* to, const void* from, size_t bytes, const Copy& copy) {
  auto* const watcher = current_watcher.load();
  if (bytes < kLeastBytes || watcher == nullptr || is_inside) {
    copy();
    return;
  }
  is_inside = true;
  watcher({static_cast<const uint8_t*>(from), bytes}, to);
  copy();
  is_inside = false;
}

}  // namespace

void kvtrie::test::WatchCopies(void (*watcher)(ByteSpan from, const void* to)) { current_watcher = watcher; }

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming, misc-use-internal-linkage)
#pragma GCC visibility push(default)
extern "C" {
void* __real_memcpy(void* to, const void* from, size_t bytes);
void* __real_memmove(void* to, const void* from, size_t bytes);
void __real_KvtrieCopyPastCache(const uint8_t* from, size_t bytes, uint8_t* to);

void* __wrap_memcpy(void* to, const void* from, size_t bytes) {
  Watched(to, from, bytes, [=] { __real_memcpy(to, from, bytes); });
  return to;
}

void* __wrap_memmove(void* to, const void* from, size_t bytes) {
  Watched(to, from, bytes, [=] { __real_memmove(to, from, bytes); });
  return to;
}

void __wrap_KvtrieCopyPastCache(const uint8_t* from, size_t bytes, uint8_t* to) {
  Watched(to, from, bytes, [=] { __real_KvtrieCopyPastCache(from, bytes, to); });
}
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming, misc-use-internal-linkage)
