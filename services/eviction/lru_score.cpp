#include "services/eviction/lru_score.h"

#include <algorithm>
#include <cmath>

namespace kvtrie {
namespace {

// The share of LRU's hits that the policy may lose before it falls back. Without any, it could never try again.
constexpr double kAllowance = 0.005;

// Or this many standard deviations, if that is more: a few unlucky requests are no reason to stop trying.
constexpr double kLuck = 2.25;
constexpr double kRecentLuck = 1.5;

// A loss shows only long after the evictions that caused it, so the policy starts out careful. It earns the rest by a
// lead past one standard deviation, and has all of it when that is this many allowances.
constexpr double kFirstTrust = 0.125;
constexpr double kFullTrustAt = 1.5;

// So many of LRU's lifetimes, or so many requests if that is longer, since a few would be mostly luck.
struct Span {
  double lifetimes;
  double requests;

  [[nodiscard]] double RequestsAt(double lifetime) const { return std::max(lifetimes * lifetime, requests); }
};

// What the leads fade over.
constexpr Span kWholeSpan = {16, 4096};
constexpr Span kRecentSpan = {4, 256};

// A trust that changes no hit can earn no more, so it rises to 1 over this.
constexpr Span kPatience = {8, 1024};

double DeviationOf(const LruScore::Lead& lead) { return std::sqrt(std::max(lead.variance, 0.0)); }

}  // namespace

void LruScore::Fade(double requests, double lifetime, bool is_full) {
  const auto fade = [&](Lead& one, const Span& span) {
    const double kept = std::exp(-requests / span.RequestsAt(lifetime));
    one = {one.tokens * kept, one.variance * kept * kept};
    return kept;
  };
  fade(recent, kRecentSpan);
  const double kept = fade(lead, kWholeSpan);
  lru_hits *= kept;
  age = age * kept + (is_full ? requests / kPatience.RequestsAt(lifetime) : 0);
}

void LruScore::AddLead(int64_t tokens, double part) {
  for (Lead* const one : {&lead, &recent}) {
    one->tokens += part * static_cast<double>(tokens);
    one->variance += part * static_cast<double>(tokens) * static_cast<double>(tokens);
  }
}

void LruScore::Add(const LruScore& other, double nodes) {
  lru_hits += other.lru_hits * nodes;
  age = std::max(age, other.age);
  lead = {lead.tokens + other.lead.tokens * nodes, lead.variance + other.lead.variance * nodes};
  recent = {recent.tokens + other.recent.tokens * nodes, recent.variance + other.recent.variance * nodes};
}

double LruScore::trust() const {
  const double affordable = std::max(kAllowance * lru_hits, 1.0);
  const double luck = kLuck * DeviationOf(lead);
  const double untried = std::min(age, 1.0) * std::max(1 - luck / affordable, 0.0);
  const double level = std::lerp(kFirstTrust, 1.0, untried);
  const double change = lead.tokens < 0 ? level * lead.tokens
                                        : (1 - level) * std::max(lead.tokens - DeviationOf(lead), 0.0) / kFullTrustAt;
  const double earned = level + change / std::max(affordable, luck);
  const double recent_allowance = std::max(affordable / 2, kRecentLuck * DeviationOf(recent));
  return std::clamp(earned, 0.0, 1.0) * std::clamp(1 + recent.tokens / recent_allowance, 0.0, 1.0);
}

}  // namespace kvtrie
