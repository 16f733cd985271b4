#pragma once

#include "tests/stress/user.h"
#include "tests/support/owned_kv.h"

namespace kvtrie::test {

// Writes enough to keep disks of several GiB full, and reads old prompts back. One thread calls.
class BulkUser {
 public:
  static constexpr uint64_t kPromptBytes = kMiB;

  BulkUser(const std::string& address, uint32_t seed, User::Fail fail);

  void PutNext();

  // One of the latest `count`. Returns whether it gave KV.
  bool Read(uint64_t count);

 private:
  static std::vector<Token> TextOf(uint64_t prompt);
  void Fill(uint64_t prompt);

  OwnedKv written_;
  OwnedKv read_;
  std::unique_ptr<Client> client_;
  Random random_;
  User::Fail fail_;
  uint64_t prompts_ = 0;
};

}  // namespace kvtrie::test
