#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/result.h"

namespace kvtrie {

struct Address {
  std::string host;  // A name, an IPv4 address, or an IPv6 address in brackets.
  uint16_t port = 0;

  [[nodiscard]] std::string ToString() const { return Concat(host, ':', port); }
};

// Parses HOST:PORT.
Result<Address> ParseAddress(std::string_view text);

// Parses one or more of them, with commas between.
Result<std::vector<Address>> ParseAddresses(std::string_view text);

}  // namespace kvtrie
