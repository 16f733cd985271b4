#pragma once

#include <filesystem>
#include <string>

namespace kvtrie {

// How a caller checks the nodes, and proves who it is. The files are read again for new connections, so they may be
// replaced while it runs. docs/security.md describes them.
struct Credentials {
  std::filesystem::path tls_ca;  // It turns TLS on, and the rest need it.
  std::filesystem::path tls_cert;
  std::filesystem::path tls_key;
  std::string tls_server_name;  // What every node's certificate must name. Empty for each node's own host.
  std::filesystem::path token_file;

  bool operator==(const Credentials&) const = default;
};

}  // namespace kvtrie
