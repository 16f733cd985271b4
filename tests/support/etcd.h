#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "common/rpc/address.h"
#include "tests/support/folder.h"

namespace kvtrie::test {

// A real etcd cluster on free loopback ports, which is ready once this is made. Its shortest lease is a second.
class Etcd {
 public:
  explicit Etcd(size_t members = 1, const std::string& host = "127.0.0.1");
  Etcd(const Etcd&) = delete;
  Etcd& operator=(const Etcd&) = delete;
  ~Etcd();

  [[nodiscard]] const std::vector<Address>& endpoints() const { return endpoints_; }

  // SIGSTOP, SIGCONT and SIGKILL. The first and the last have taken effect on return.
  void Freeze(size_t member = 0);
  void Thaw(size_t member = 0);
  void Kill(size_t member = 0);

 private:
  // False if a member has exited, as when someone else took its port first.
  bool Start(size_t members, const std::string& host, const std::filesystem::path& folder);
  void KillAll();

  TemporaryFolder folder_;
  std::vector<Address> endpoints_;
  std::vector<pid_t> processes_;  // Zero for one that is gone.
};

}  // namespace kvtrie::test
