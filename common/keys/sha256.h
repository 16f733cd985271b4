#pragma once

#include <memory>

#include "common/base/bytes.h"

struct evp_md_ctx_st;

namespace kvtrie {

// An incremental SHA-256. Reuse one for many small inputs: making it costs more than hashing a link.
class Sha256 {
 public:
  Sha256();

  Sha256& Add(ByteSpan bytes);

  // Returns the digest of what was added, and starts afresh.
  Digest Finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace kvtrie
