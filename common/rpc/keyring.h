// The contents of a caller's or a node's credentials.
#pragma once

#include <memory>

#include "common/base/deadline.h"
#include "common/base/mutex.h"
#include "common/base/result.h"
#include "common/rpc/credentials.h"

namespace kvtrie {

// Without the white space around it. A failure never quotes the file.
Result<std::string> ReadToken(const std::filesystem::path& path);

// Any thread may call.
class Keyring {
 public:
  struct Keys {
    std::string ca;
    std::string cert;
    std::string key;
    std::string token;
    WallTime expires = WallTime::max();  // Of the certificate.

    bool operator==(const Keys&) const = default;
  };

  // Null for empty credentials. It checks the files, and starts nothing of gRPC.
  static Result<std::shared_ptr<Keyring>> Open(const Credentials& credentials);

  Keyring(Credentials credentials, Keys keys) : credentials_(std::move(credentials)), keys_(std::move(keys)) {}

  [[nodiscard]] const Credentials& credentials() const { return credentials_; }

  // As the files are now, to within a moment. While they are unsound, as in the middle of a renewal, the last sound
  // ones stand.
  Keys Current();

  // Why the files were not taken when they were last read.
  Status error() {
    const MutexLock lock(mutex_);
    return error_;
  }

 private:
  const Credentials credentials_;
  Mutex mutex_;
  Keys keys_ KVTRIE_GUARDED_BY(mutex_);
  Status error_ KVTRIE_GUARDED_BY(mutex_);
  Deadline fresh_until_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
