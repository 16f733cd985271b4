#pragma once

#include <functional>
#include <set>

#include "services/caller.h"

namespace kvtrie {

// What each tenant has of a node's capacity, and whose turn it is to give some up. What a tenant leaves of its share is
// lent to the others. Its owner serialises the calls.
class Quotas {
 public:
  struct Account {
    double share = 0;  // Zero for a tenant that is not configured.
    uint64_t taken = 0;
  };

  // The part of what is short that a tenant holds, or is about to.
  using Load = std::function<double(const std::string& tenant)>;

  void SetShares(const Shares& shares) {
    for (auto& [tenant, account] : accounts_) account.share = 0;
    for (const auto& [tenant, share] : shares) accounts_[tenant].share = share;
  }

  Account& operator[](const std::string& tenant) { return accounts_[tenant]; }
  [[nodiscard]] const std::map<std::string, Account>& accounts() const { return accounts_; }

  // The tenant that is furthest over its share, but for those that are `spent`. One that is within its share pays only
  // for its own writes, or when there is no writer. Null if nobody can.
  [[nodiscard]] const std::string* Payer(const std::string& writer, const Load& load_of,
                                         const std::set<std::string>& spent) const {
    const std::string* payer = nullptr;
    double furthest = -1;
    for (const auto& [tenant, account] : accounts_) {
      const double fullness = load_of(tenant) / std::max(account.share, 1e-12);
      const bool liable = fullness > 1 || tenant == writer || writer.empty();
      if (!liable || fullness <= furthest || spent.contains(tenant)) continue;
      payer = &tenant;
      furthest = fullness;
    }
    return payer;
  }

 private:
  std::map<std::string, Account> accounts_;
};

}  // namespace kvtrie
