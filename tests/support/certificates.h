#pragma once

#include <gtest/gtest.h>

#include "common/rpc/credentials.h"
#include "tests/support/folder.h"

namespace kvtrie::test {

// A folder with an authority, and certificates for the nodes and for two callers, `a` and `b`.
class Certificates {
 public:
  Certificates() {
    Certify("ca", "node", "DNS:nodes.example");
    Certify("ca", "a", "DNS:a.example");
    Certify("ca", "b", "URI:spiffe://example/b");
  }

  void Certify(const std::string& ca, const std::string& stem, const std::string& name) const {
    const std::string command =
        Concat(KVTRIE_TESTS_DIR "/support/certify.sh ", folder.path(), ' ', ca, ' ', stem, ' ', name);
    EXPECT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor, concurrency-mt-unsafe)
  }

  [[nodiscard]] Credentials Anonymous() const {
    return {.tls_ca = folder.path() / "ca.pem", .tls_server_name = "nodes.example"};
  }

  [[nodiscard]] Credentials Certified(const std::string& stem) const {
    Credentials credentials = Anonymous();
    credentials.tls_cert = folder.path() / (stem + ".pem");
    credentials.tls_key = folder.path() / (stem + ".key");
    return credentials;
  }

  TemporaryFolder folder;
};

}  // namespace kvtrie::test
