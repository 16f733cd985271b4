#pragma once

#include <prometheus/registry.h>

#include "common/metrics/series.h"
#include "services/tenant_metrics.h"

namespace kvtrie {

// A node's series, which all exist from the start. Any thread may update them.
struct NodeMetrics {
  explicit NodeMetrics(prometheus::Registry& into) : registry(into) { AddBuildInfo(registry, "kvtrie_build_info"); }

  prometheus::Histogram& AddDurations(const char* operation) {
    return AddHistogram(registry, "kvtrie_request_duration_seconds", "From a request's start to its end at the node.",
                        {0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10},
                        {{"operation", operation}});
  }

  prometheus::Counter& AddRefusals(const char* cause) {
    return AddCounter(registry, "kvtrie_refused_callers_total", "Calls of strangers, and of those who lack the right.",
                      {{"cause", cause}});
  }

  prometheus::Registry& registry;
  TenantMetrics tenants{registry};
  prometheus::Gauge& ready =
      AddGauge(registry, "kvtrie_ready", "0 while the node joins, recovers, drains, stops or is out of descriptors.");
  prometheus::Histogram& lookup_seconds = AddDurations("lookup");
  prometheus::Histogram& fetch_seconds = AddDurations("fetch");
  prometheus::Histogram& put_seconds = AddDurations("put");
  prometheus::Counter& unauthenticated_callers = AddRefusals("unauthenticated");
  prometheus::Counter& denied_callers = AddRefusals("denied");
  prometheus::Gauge& tenants_file_valid =
      AddGauge(registry, "kvtrie_tenants_file_valid", "0 while the file is unsound, and the last sound one stands.");
  prometheus::Gauge& certificate_expiry = AddGauge(registry, "kvtrie_certificate_expiry_timestamp_seconds",
                                                   "When the node's certificate ends. Infinite without TLS.");
  prometheus::Counter& lookups = AddCounter(registry, "kvtrie_lookups_total", "Lookup requests of readers.");
  prometheus::Counter& lookup_tokens =
      AddCounter(registry, "kvtrie_lookup_tokens_total", "Tokens that were looked up, hand-offs and repeats aside.");
  prometheus::Counter& matched_tokens =
      AddCounter(registry, "kvtrie_matched_tokens_total", "Tokens that a lookup found.");
  prometheus::Counter& prompt_tokens =
      AddCounter(registry, "kvtrie_prompt_tokens_total", "Tokens that engines had to prefill, as they report.");
  prometheus::Counter& local_tokens =
      AddCounter(registry, "kvtrie_local_tokens_total", "Those that an engine's own prefix cache had.");
  prometheus::Counter& reused_tokens =
      AddCounter(registry, "kvtrie_reused_tokens_total", "Those that an engine loaded in place of computing them.");
  prometheus::Counter& saved_prefill_seconds =
      AddCounter(registry, "kvtrie_saved_prefill_seconds_total", "What computing the reused tokens would have taken.");
  prometheus::Counter& hand_off_tokens =
      AddCounter(registry, "kvtrie_hand_off_tokens_total", "Tokens that decode loaded after a prefill elsewhere.");
  prometheus::Counter& missed_hand_offs =
      AddCounter(registry, "kvtrie_missed_hand_offs_total", "Hand-offs that decode did not get in full.");
  prometheus::Counter& received_bytes =
      AddCounter(registry, "kvtrie_received_bytes_total", "Bytes of frames received.");
  prometheus::Counter& sent_bytes = AddCounter(registry, "kvtrie_sent_bytes_total", "Bytes of frames sent.");
  prometheus::Family<prometheus::Counter>& direct_transfers = prometheus::BuildCounter()
                                                                  .Name("kvtrie_direct_transfers_total")
                                                                  .Help("Fetches and puts that did not go by gRPC.")
                                                                  .Register(registry);
  // Sessions count by label. These two make the usual lanes show from the start.
  prometheus::Counter& shared_memory_transfers = direct_transfers.Add({{"lane", "shared_memory"}});
  prometheus::Counter& tcp_transfers = direct_transfers.Add({{"lane", "tcp"}});
  prometheus::Gauge& direct_connections =
      AddGauge(registry, "kvtrie_direct_connections", "Connections through shared memory, TCP and RDMA.");
  prometheus::Counter& memory_reads = AddCounter(registry, "kvtrie_memory_reads_total", "Blobs served from memory.");
  prometheus::Counter& disk_reads = AddCounter(registry, "kvtrie_disk_reads_total", "Blobs served from disk.");
  prometheus::Gauge& memory_capacity_bytes =
      AddGauge(registry, "kvtrie_memory_capacity_bytes", "Memory for frames, profiles and the index.");
  prometheus::Gauge& disk_bytes = AddGauge(registry, "kvtrie_disk_bytes", "What the data folders take.");
  prometheus::Gauge& disk_garbage_bytes =
      AddGauge(registry, "kvtrie_disk_garbage_bytes", "How much of that is yet to be reclaimed.");
  prometheus::Gauge& disk_regions = AddGauge(registry, "kvtrie_disk_regions", "Files that hold blobs.");
  prometheus::Counter& disk_written_bytes =
      AddCounter(registry, "kvtrie_disk_written_bytes_total", "Bytes of new blobs written to disk.");
  prometheus::Counter& disk_moved_bytes =
      AddCounter(registry, "kvtrie_disk_moved_bytes_total", "Bytes written again, to reclaim the garbage beside them.");
  prometheus::Counter& disk_wiped_bytes =
      AddCounter(registry, "kvtrie_disk_wiped_bytes_total", "Bytes of garbage that were wiped where they lay.");
  prometheus::Gauge& write_queue_bytes =
      AddGauge(registry, "kvtrie_write_queue_bytes", "Memory of the blobs that are not on disk yet.");
  prometheus::Counter& shed_writes =
      AddCounter(registry, "kvtrie_shed_writes_total", "Puts that were cut short, since the disk was behind.");
  prometheus::Gauge& failed_drives =
      AddGauge(registry, "kvtrie_failed_drives", "Data folders that take no writes, or are being mended.");
  prometheus::Gauge& loading =
      AddGauge(registry, "kvtrie_index_loading", "1 while the node serves and has yet to load all of its index.");
  prometheus::Gauge& recovering_regions =
      AddGauge(registry, "kvtrie_recovering_regions", "Regions that are yet to be read again for the index.");
  prometheus::Counter& recovered_regions =
      AddCounter(registry, "kvtrie_recovered_regions_total", "Regions that were read again for the index.");
  prometheus::Counter& evictions = AddCounter(registry, "kvtrie_evictions_total", "Entries dropped to make room.");
  prometheus::Histogram& evicted_age =
      AddHistogram(registry, "kvtrie_evicted_age_seconds", "How long an evicted entry had been stored.",
                   {1, 10, 30, 60, 300, 900, 1800, 3600, 10800, 21600, 43200, 86400, 604800});
  prometheus::Counter& unwritten_bytes = AddCounter(registry, "kvtrie_unwritten_bytes_total",
                                                    "Bytes that were held back from the disk, and never written.");
  prometheus::Counter& abandoned_writes =
      AddCounter(registry, "kvtrie_abandoned_writes_total", "Segments and profiles that never arrived whole.");
  prometheus::Counter& integrity_failures = AddCounter(registry, "kvtrie_integrity_failures_total",
                                                       "Entries dropped because they were damaged or unreadable.");
  prometheus::Counter& disk_write_failures =
      AddCounter(registry, "kvtrie_disk_write_failures_total", "Writes that the disk tier refused.");
  prometheus::Gauge& entries = AddGauge(registry, "kvtrie_entries", "Segments and profiles that are stored.");
  prometheus::Gauge& stored_bytes =
      AddGauge(registry, "kvtrie_stored_bytes", "Capacity that entries and unfinished writes take.");
  prometheus::Gauge& capacity_bytes = AddGauge(registry, "kvtrie_capacity_bytes", "Capacity for entries.");
  prometheus::Gauge& memory_bytes =
      AddGauge(registry, "kvtrie_memory_bytes", "Memory that frames, profiles and the index take.");
  prometheus::Gauge& segments = AddGauge(registry, "kvtrie_segments", "Segments that are stored.");
  prometheus::Gauge& arriving_entries =
      AddGauge(registry, "kvtrie_arriving_entries", "Entries that are not whole yet.");
  prometheus::Gauge& leased_bytes = AddGauge(registry, "kvtrie_leased_bytes", "Capacity that leases hold.");
  prometheus::Gauge& pinned_bytes = AddGauge(registry, "kvtrie_pinned_bytes", "Capacity that pins hold.");
  prometheus::Gauge& retained_bytes = AddGauge(registry, "kvtrie_retained_bytes", "Capacity that retentions hold.");
  prometheus::Counter& expirations =
      AddCounter(registry, "kvtrie_expirations_total", "Segments that outlived their time to live.");
  prometheus::Counter& refused_leases = AddCounter(registry, "kvtrie_refused_leases_total",
                                                   "Lookups that got no lease, since leases were at their limit.");
  prometheus::Counter& refused_transfers =
      AddCounter(registry, "kvtrie_refused_transfers_total",
                 "Fetches and puts turned away, since those under way had all their memory.");
  prometheus::Counter& refused_connections =
      AddCounter(registry, "kvtrie_refused_connections_total", "Connections turned away, for want of descriptors.");
  prometheus::Gauge& transfer_bytes =
      AddGauge(registry, "kvtrie_transfer_bytes", "Memory that transfers and connections take.");
  prometheus::Gauge& promised_bytes =
      AddGauge(registry, "kvtrie_promised_bytes", "Capacity set aside for open hand-offs.");
  prometheus::Counter& cut_hand_offs =
      AddCounter(registry, "kvtrie_cut_hand_offs_total", "Hand-offs that were cut or refused, for want of room.");
  prometheus::Gauge& stalled_ratio =
      AddGauge(registry, "kvtrie_stalled_ratio", "The share of the last seconds in which the node could not answer.");
  prometheus::Gauge& members = AddGauge(registry, "kvtrie_members", "Nodes in this node's view of the cluster.");
  prometheus::Gauge& rebalancing =
      AddGauge(registry, "kvtrie_rebalancing", "1 while blocks are to be handed over, copied or removed.");
  prometheus::Counter& moved_bytes = AddCounter(registry, "kvtrie_moved_bytes_total", "Bytes copied to other nodes.");
  prometheus::Counter& refused_moves =
      AddCounter(registry, "kvtrie_refused_moves_total",
                 "Segments, or their pins, that were given up since an owner had no room.");
};

}  // namespace kvtrie
