// The file of tenants. docs/security.md has its format.
#pragma once

#include <filesystem>
#include <map>

#include "common/base/bytes.h"
#include "common/base/result.h"
#include "services/caller.h"

namespace kvtrie {

struct Grant {
  std::string tenant;
  Rights rights = 0;

  bool operator==(const Grant&) const = default;
};

struct Tenants {
  static constexpr size_t kMost = 256;

  Shares shares = {{kDefaultTenant, 1}};
  std::map<std::string, Grant> by_certificate;  // By CanonicalName.
  std::map<Digest, Grant> by_token;             // By HashOfToken, so that no comparison's time depends on a token.

  // A failure names the line. No caller may have `node_name`.
  static Result<Tenants> Read(const std::filesystem::path& path, const std::string& node_name);

  bool operator==(const Tenants&) const = default;
};

// Letter case counts in a URI, and not in a host's name.
std::string CanonicalName(std::string name);

Digest HashOfToken(std::string_view token);
bool IsTenantName(std::string_view name);

// As in the file, with "or" between.
std::string NamesOf(Rights rights);

}  // namespace kvtrie
