#pragma once

#include <memory>

#include "common/base/bytes.h"

namespace kvtrie {

// Bytes that pass between threads and transfers without being copied.
struct SharedBytes {
  ByteSpan span;
  std::shared_ptr<const void> owner;  // Null for bytes that last only for the call that they are passed to.
  bool borrowed = false;              // They lie in a connection's ring, and hold that connection up.

  // Whoever waits, or keeps them past a call, does this first. It copies only what is borrowed or has no owner.
  void Keep();
};

}  // namespace kvtrie
