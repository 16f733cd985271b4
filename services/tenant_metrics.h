#pragma once

#include <map>

#include "common/base/mutex.h"
#include "common/metrics/series.h"

namespace kvtrie {

struct TenantSeries {
  TenantSeries(prometheus::Registry& into, const std::string& tenant) : registry(into), labels{{"tenant", tenant}} {}

  prometheus::Registry& registry;
  const prometheus::Labels labels;
  prometheus::Counter& lookup_tokens = AddCounter(registry, "kvtrie_tenant_lookup_tokens_total",
                                                  "Tokens that were looked up, hand-offs and repeats aside.", labels);
  prometheus::Counter& matched_tokens =
      AddCounter(registry, "kvtrie_tenant_matched_tokens_total", "Tokens that a lookup found.", labels);
  prometheus::Counter& prompt_tokens =
      AddCounter(registry, "kvtrie_tenant_prompt_tokens_total", "Tokens that engines had to prefill.", labels);
  prometheus::Counter& reused_tokens =
      AddCounter(registry, "kvtrie_tenant_reused_tokens_total", "Those that they loaded instead.", labels);
  prometheus::Counter& hand_off_tokens =
      AddCounter(registry, "kvtrie_tenant_hand_off_tokens_total", "Tokens that decode loaded after a prefill.", labels);
  prometheus::Counter& evictions =
      AddCounter(registry, "kvtrie_tenant_evictions_total", "Entries dropped to make room.", labels);
  prometheus::Gauge& stored_bytes =
      AddGauge(registry, "kvtrie_tenant_stored_bytes", "Capacity that entries and unfinished writes take.", labels);
  prometheus::Gauge& quota_bytes =
      AddGauge(registry, "kvtrie_tenant_quota_bytes", "Capacity that no other tenant can take away.", labels);
  prometheus::Gauge& eviction_gain =
      AddGauge(registry, "kvtrie_tenant_eviction_gain", "Recent hits over those that LRU would have had.", labels);
  prometheus::Gauge& eviction_trust = AddGauge(registry, "kvtrie_tenant_eviction_trust",
                                               "From 1 down to 0, at which eviction is just as by LRU.", labels);
};

// The series of the tenants that have been configured. Any thread may call.
class TenantMetrics {
 public:
  explicit TenantMetrics(prometheus::Registry& registry) : registry_(&registry) {}

  void Add(const std::string& tenant) {
    const MutexLock lock(mutex_);
    series_.try_emplace(tenant, *registry_, tenant);
  }

  // Null for any other tenant.
  const TenantSeries* Of(const std::string& tenant) const {
    const MutexLock lock(mutex_);
    const auto found = series_.find(tenant);
    return found == series_.end() ? nullptr : &found->second;
  }

 private:
  prometheus::Registry* registry_;
  mutable Mutex mutex_;
  std::map<std::string, TenantSeries> series_ KVTRIE_GUARDED_BY(mutex_);
};

}  // namespace kvtrie
