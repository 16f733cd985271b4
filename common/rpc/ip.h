// Numeric addresses.
#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "common/base/result.h"

namespace kvtrie {

class Ip {
 public:
  // `host` is an Address's. IPv4 comes first, and the list is never empty.
  static Result<std::vector<Ip>> Resolve(const std::string& host);

  // It asks no name server.
  static Result<Ip> Parse(const std::string& text);

  [[nodiscard]] sockaddr_storage WithPort(uint16_t port) const;
  [[nodiscard]] socklen_t socket_bytes() const;
  [[nodiscard]] bool is_v6() const { return storage_.ss_family == AF_INET6; }
  [[nodiscard]] bool is_wildcard() const { return text_ == "0.0.0.0" || text_ == "::"; }
  [[nodiscard]] bool is_loopback() const { return text_.starts_with("127.") || text_ == "::1"; }
  [[nodiscard]] const std::string& text() const { return text_; }

  bool operator==(const Ip& other) const { return text_ == other.text_; }

 private:
  explicit Ip(const sockaddr& address);

  static Result<std::vector<Ip>> Find(const std::string& host, int flags);

  sockaddr_storage storage_{};
  std::string text_;
};

uint16_t PortOf(const sockaddr_storage& address);

}  // namespace kvtrie
