#include "common/rpc/address.h"

#include <algorithm>
#include <cctype>
#include <charconv>

namespace kvtrie {
namespace {

bool IsHost(std::string_view host) {
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const std::string_view punctuation = bracketed ? ":." : "-._";
  return !host.empty() && std::ranges::all_of(host, [punctuation](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 || punctuation.find(letter) != std::string_view::npos;
  });
}

}  // namespace

Result<Address> ParseAddress(std::string_view text) {
  if (const size_t colon = text.rfind(':'); colon != std::string_view::npos) {
    Address address{.host = std::string(text.substr(0, colon))};
    const char* const end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data() + colon + 1, end, address.port);
    if (parsed.ec == std::errc() && parsed.ptr == end && IsHost(address.host)) return address;
  }
  return Invalid("'", text, "' is not an address: write HOST:PORT, such as 127.0.0.1:7420");
}

Result<std::vector<Address>> ParseAddresses(std::string_view text) {
  std::vector<Address> addresses;
  for (size_t begin = 0; begin <= text.size();) {
    const size_t end = std::min(text.find(',', begin), text.size());
    std::string_view item = text.substr(begin, end - begin);
    item.remove_prefix(std::min(item.find_first_not_of(' '), item.size()));
    Result<Address> address = ParseAddress(item.substr(0, item.find_last_not_of(' ') + 1));
    KVTRIE_RETURN_IF_ERROR(address.status());
    addresses.push_back(*std::move(address));
    begin = end + 1;
  }
  return addresses;
}

}  // namespace kvtrie
