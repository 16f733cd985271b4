#include "services/auth/tenants.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "common/keys/sha256.h"
#include "common/rpc/keyring.h"
#include "services/toml_file.h"

namespace kvtrie {
namespace {

constexpr std::array<std::pair<std::string_view, Rights>, 4> kRightNames = {
    {{"read", kMayRead}, {"write", kMayWrite}, {"admin", kMayAdminister}, {"operator", kMayOperate}}};

std::string InLowerCase(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

Status CheckKeys(const toml::table& table, std::initializer_list<std::string_view> known) {
  for (const auto& [key, value] : table) {
    if (std::ranges::count(known, key.str()) > 0) continue;
    std::string choices;
    for (const std::string_view name : known) choices += Concat(choices.empty() ? "" : ", ", name);
    return InvalidAt(value, "the key '", Printable(key.str()), "' is not one of: ", choices);
  }
  return {};
}

Result<double> ParseQuota(const toml::node& quota) {
  const std::string text = quota.value_or(std::string());
  double percent = 0;
  const char* rest = std::from_chars(text.data(), text.data() + text.size(), percent).ptr;
  if (std::string_view(rest) == "%" && percent > 0 && percent <= 100) return percent / 100;
  return InvalidAt(quota, "a quota is a percentage above 0 and up to 100, in quotes, such as \"40%\"");
}

Result<Rights> ParseRights(const toml::table& caller) {
  const toml::array* names = caller["rights"].as_array();
  if (names == nullptr || names->empty())
    return InvalidAt(caller, R"(a caller needs rights, such as ["read", "write"])");
  Rights rights = 0;
  for (const toml::node& name : *names) {
    const auto* const right =
        std::ranges::find(kRightNames, InLowerCase(name.value_or(std::string())), [](auto one) { return one.first; });
    if (right == kRightNames.end()) return InvalidAt(name, "a right is ", NamesOf(kAllRights & ~kIsNode));
    rights |= right->second;
  }
  return rights;
}

class TenantsParser {
 public:
  TenantsParser(std::filesystem::path folder, const std::string& node_name)
      : folder_(std::move(folder)), node_name_(CanonicalName(node_name)) {}

  Result<Tenants> Parse(const toml::table& file) {
    KVTRIE_RETURN_IF_ERROR(CheckKeys(file, {"tenants"}));
    const toml::table* all = file["tenants"].as_table();
    if (all == nullptr || all->empty()) return InvalidAt(file, "there is no table such as [tenants.NAME]");
    if (all->size() > Tenants::kMost)
      return InvalidAt(*all, "the file is past the limit of ", Tenants::kMost, " tenants");
    for (const auto& [name, tenant] : *all) KVTRIE_RETURN_IF_ERROR(AddTenant(std::string(name.str()), tenant));
    KVTRIE_RETURN_IF_ERROR(ShareTheRest(*all));
    return std::move(tenants_);
  }

 private:
  Status AddTenant(const std::string& name, const toml::node& tenant) {
    if (!IsTenantName(name) || !tenant.is_table()) {
      return InvalidAt(tenant, "a tenant is a table, named by 1 to 63 lower-case letters, digits, '-', '_' and '.'");
    }
    const toml::table& fields = *tenant.as_table();
    KVTRIE_RETURN_IF_ERROR(CheckKeys(fields, {"quota", "callers"}));
    const Result<double> share = fields.contains("quota") ? ParseQuota(fields.at("quota")) : 0.0;
    KVTRIE_RETURN_IF_ERROR(share.status());
    tenants_.shares[name] = *share;
    const toml::array* callers = fields["callers"].as_array();
    if (callers == nullptr) return InvalidAt(tenant, "the tenant ", name, " needs a list of callers");
    for (const toml::node& caller : *callers) {
      if (!caller.is_table()) return InvalidAt(caller, "a caller is a table");
      KVTRIE_RETURN_IF_ERROR(AddCaller(name, *caller.as_table()));
    }
    return {};
  }

  Status AddCaller(const std::string& tenant, const toml::table& caller) {
    KVTRIE_RETURN_IF_ERROR(CheckKeys(caller, {"certificate", "token_file", "rights"}));
    const Result<Rights> rights = ParseRights(caller);
    KVTRIE_RETURN_IF_ERROR(rights.status());
    const std::string name = CanonicalName(caller["certificate"].value_or(std::string()));
    const std::string file = caller["token_file"].value_or(std::string());
    if (caller.size() != 2 || name.empty() == file.empty()) {
      return InvalidAt(caller, "a caller has either a certificate's name or a token_file");
    }
    if (file.empty()) {
      if (name != node_name_ && tenants_.by_certificate.emplace(name, Grant{tenant, *rights}).second) return {};
      return InvalidAt(caller, "the name ", Printable(name), " is also that of another caller, or of the nodes");
    }
    const Result<std::string> token = ReadToken(folder_ / file);
    if (!token.ok()) return InvalidAt(caller, token.status().message());
    if (tenants_.by_token.emplace(HashOfToken(*token), Grant{tenant, *rights}).second) return {};
    return InvalidAt(caller, "another caller has the same token");
  }

  Status ShareTheRest(const toml::table& all) {
    constexpr double kRounding = 1e-9;
    double rest = 1;
    double without = 0;
    for (const auto& [name, share] : tenants_.shares) {
      rest -= share;
      without += share == 0 ? 1 : 0;
    }
    if (rest < -kRounding) return InvalidAt(all, "the quotas add up to more than 100%");
    if (without > 0 && rest < kRounding)
      return InvalidAt(all, "the quotas leave nothing for the tenants that have none");
    for (auto& [name, share] : tenants_.shares) share = share == 0 ? rest / without : share;
    return {};
  }

  const std::filesystem::path folder_;
  const std::string node_name_;
  Tenants tenants_ = {.shares = {}};
};

}  // namespace

Result<Tenants> Tenants::Read(const std::filesystem::path& path, const std::string& node_name) {
  const Result<toml::table> file = ReadTomlFile(path);
  KVTRIE_RETURN_IF_ERROR(file.status());
  return TenantsParser(path.parent_path(), node_name).Parse(*file);
}

std::string CanonicalName(std::string name) {
  return name.find("://") == std::string::npos ? InLowerCase(std::move(name)) : name;
}

Digest HashOfToken(std::string_view token) { return Sha256().Add(AsBytes(token)).Finish(); }

bool IsTenantName(std::string_view name) {
  return !name.empty() && name.size() < 64 &&
         name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_.") == std::string_view::npos;
}

std::string NamesOf(Rights rights) {
  std::string names;
  for (const auto& [name, right] : kRightNames) {
    if ((rights & right) != 0) names += Concat(names.empty() ? "" : " or ", name);
  }
  return names;
}

}  // namespace kvtrie
