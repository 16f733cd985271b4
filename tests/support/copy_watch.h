// Shows a test the copies that kvtrie's own code makes. The linker sends the calls of the three functions that copy to
// copy_watch.cpp, so other shared libraries and the kernel are not seen.
#pragma once

#include "common/base/bytes.h"

namespace kvtrie::test {

// Any thread may call the watcher, whose own copies it does not see. Null for none.
[[gnu::visibility("default")]] void WatchCopies(void (*watcher)(ByteSpan from, const void* to));

}  // namespace kvtrie::test
