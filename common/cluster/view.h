// The nodes of a cluster, and which of them hold what.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "common/base/result.h"
#include "common/keys/link.h"

namespace kvtrie {

inline constexpr size_t kMaxNodes = 1024;
inline constexpr uint32_t kMaxReplicas = 8;

struct Member {
  std::string name;
  std::string address;  // Empty for a node that is alone.
  double weight = 1;
  bool draining = false;
  bool unsettled = false;  // It may hold placement ranges that their owners do not have yet.
  bool joining = false;    // It has started, and may still lack placement ranges that it owns.
  std::string zone;        // An empty zone or host is shared with no other member.
  std::string host;
};

// Places each placement range by weighted rendezvous hashing on its placement key. Immutable, so any thread may call.
class View {
 public:
  // Indexes into members(), the best first.
  using Ranking = std::vector<uint32_t>;

  View() = default;
  View(std::string cluster, std::vector<Member> members, uint32_t replicas);

  [[nodiscard]] const std::string& cluster() const { return cluster_; }
  [[nodiscard]] const std::vector<Member>& members() const { return members_; }
  [[nodiscard]] uint32_t replicas() const { return replicas_; }
  [[nodiscard]] bool unsettled() const { return std::ranges::any_of(members_, &Member::unsettled); }

  // Of everything, and of just what decides the owners. Neither is zero, except in an empty view made by default.
  [[nodiscard]] uint64_t fingerprint() const { return fingerprint_; }
  [[nodiscard]] uint64_t placement() const { return placement_; }

  // The members that should hold a placement range.
  [[nodiscard]] Ranking Owners(const Link& placement_key) const;

  // Those that would, if no member named a zone or a host. Clients of the first release write to these.
  [[nodiscard]] Ranking OwnersByCost(const Link& placement_key) const;

  // Appends the `count` best of the members that are `eligible`, and at most kMaxReplicas + 1. Each is on a host, and
  // then in a zone, that has as few of those before it as can be.
  template <typename Eligible>
  void AppendBest(const Link& placement_key, uint32_t count, const Eligible& eligible, Ranking& out) const {
    if (domains_.empty()) {
      AppendCheapest(placement_key, count, eligible, out);
    } else {
      AppendSpread(placement_key, count, std::cref(eligible), out);
    }
  }

 private:
  struct Seat {
    uint64_t seed = 0;
    double inverse_weight = 0;
  };

  // A member's failure domains, each as the index of one member that is in it.
  struct Domains {
    uint32_t zone = 0;
    uint32_t host = 0;
  };

  void FindDomains();
  void AppendSpread(const Link& placement_key, uint32_t count, const std::function<bool(uint32_t)>& eligible,
                    Ranking& out) const;

  template <typename Eligible>
  void AppendCheapest(const Link& placement_key, uint32_t count, const Eligible& eligible, Ranking& out) const {
    std::array<std::pair<double, uint32_t>, kMaxReplicas + 2> best{};  // By rising cost.
    count = std::min(count, kMaxReplicas + 1);
    uint32_t found = 0;
    const uint64_t key = LinkHash()(placement_key);
    for (uint32_t index = 0; index < seats_.size() && count > 0; ++index) {
      // The cost is exponential with the weight as its rate. It is never below this bound, which spares most
      // logarithms. With equal weights the bound ranks as the cost does.
      const double draw = Draw(key, seats_[index].seed);
      const double bound = draw * seats_[index].inverse_weight;
      if ((found == count && bound >= best[count - 1].first) || !eligible(index)) continue;
      const double cost = Cost(draw, seats_[index]);
      uint32_t place = found;
      for (; place > 0 && cost < best[place - 1].first; --place) best[place] = best[place - 1];
      best[place] = {cost, index};
      found = std::min(found + 1, count);
    }
    for (uint32_t place = 0; place < found; ++place) out.push_back(best[place].second);
  }

  [[nodiscard]] double Cost(double draw, const Seat& seat) const {
    return (equal_weights_ ? draw : -std::log1p(-draw)) * seat.inverse_weight;
  }

  // Uniform in [0, 1). The constants are those of MurmurHash3's finaliser.
  static double Draw(uint64_t key, uint64_t seed) {
    uint64_t bits = key ^ seed;
    bits = (bits ^ (bits >> 33)) * 0xFF51AFD7ED558CCD;
    bits = (bits ^ (bits >> 33)) * 0xC4CEB9FE1A85EC53;
    return static_cast<double>(static_cast<int64_t>(bits >> 11)) * 0x1p-53;
  }

  std::string cluster_;
  std::vector<Member> members_;  // By name.
  std::vector<Seat> seats_;
  std::vector<Domains> domains_;  // Empty if they would change no placement.
  bool equal_weights_ = true;
  uint32_t replicas_ = 1;
  uint64_t fingerprint_ = 0;
  uint64_t placement_ = 0;
};

}  // namespace kvtrie
