#pragma once

#include "common/metrics/series.h"

namespace kvtrie {

// What happens inside a client's calls.
struct PipelineCounters {
  explicit PipelineCounters(prometheus::Registry& registry)
      : encoded_frames(
            &AddCounter(registry, "kvtrie_client_encoded_frames_total", "Frames that were coded to be sent.")),
        refined_frames(&AddCounter(registry, "kvtrie_client_refined_frames_total",
                                   "Frames that took more bits, because their KV was unlike the calibration's.")),
        fallback_frames(&AddCounter(registry, "kvtrie_client_fallback_frames_total",
                                    "Frames that the usual codec could not take, which were sent by exact.")),
        puts_without_profile(&AddCounter(registry, "kvtrie_client_puts_without_profile_total",
                                         "Puts of a lossy quality that were stored exactly, for want of a profile.")),
        profile_changes(&AddCounter(registry, "kvtrie_client_profile_changes_total",
                                    "Times that the writer took up a published profile, or gave one up.")),
        host_frames(&AddCounter(registry, "kvtrie_client_host_frames_total",
                                "Frames of KV on a GPU that the CPU coded, for want of kernels or of gpu_memory.")),
        gpu_profile_evictions(&AddCounter(registry, "kvtrie_client_gpu_profile_evictions_total",
                                          "Profiles that left the GPU to make room for another within gpu_memory.")),
        hedges(&AddCounter(registry, "kvtrie_client_hedges_total",
                           "Fetches that were begun at another replica because the first was slow.")),
        failovers(&AddCounter(registry, "kvtrie_client_failovers_total",
                              "Blocks that one replica gave after another had failed to.")),
        repairs(&AddCounter(registry, "kvtrie_client_repairs_total",
                            "Blocks that a node was asked to pass on to a replica that lacked them.")),
        dropped_writes(&AddCounter(registry, "kvtrie_client_dropped_writes_total",
                                   "Puts and hand-offs that were turned away because too many were under way.")),
        residual_frames(&AddCounter(registry, "kvtrie_client_residual_frames_total",
                                    "Frames that were coded against a near-duplicate.")),
        base_bytes(&AddCounter(registry, "kvtrie_client_base_bytes_total",
                               "Bytes that puts and gets fetched of near-duplicates.")),
        dropped_replicas(&AddCounter(registry, "kvtrie_client_dropped_replicas_total",
                                     "Slow replicas that a write went on without, and left to a repair.")),
        orphans(&AddCounter(registry, "kvtrie_client_orphans_total",
                            "Replicas of residual segments that were dropped because a base was gone.")) {}

  prometheus::Counter* encoded_frames;
  prometheus::Counter* refined_frames;
  prometheus::Counter* fallback_frames;
  prometheus::Counter* puts_without_profile;
  prometheus::Counter* profile_changes;
  prometheus::Counter* host_frames;
  prometheus::Counter* gpu_profile_evictions;
  prometheus::Counter* hedges;
  prometheus::Counter* failovers;
  prometheus::Counter* repairs;
  prometheus::Counter* dropped_writes;
  prometheus::Counter* residual_frames;
  prometheus::Counter* base_bytes;
  prometheus::Counter* dropped_replicas;
  prometheus::Counter* orphans;
};

}  // namespace kvtrie
