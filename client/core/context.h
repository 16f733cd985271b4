#pragma once

#include <memory>
#include <optional>
#include <string>

#include "client/core/counters.h"
#include "client/core/frame_encoder.h"
#include "client/core/rank_shard.h"
#include "client/core/size_ratio.h"
#include "client/profiles/profile_cache.h"
#include "common/async/thread_pool.h"
#include "kernels/codecs/registry.h"
#include "kvtrie/v1/cache.pb.h"

namespace kvtrie {

class Extension;
class Router;

// What the calls of one client share. It is immutable, and all that it points to may be used by any thread.
struct PipelineContext {
  const Geometry* geometry = nullptr;
  std::string checkpoint;
  std::string state_format;
  Quality quality = Quality::kExact;
  const CodecInfo* codec = nullptr;  // That it writes by.
  std::optional<TurboWidths> turbo;  // Set if the client named that codec.
  FrameEncoder fallback;             // Lossless, and holds any KV.
  v1::Model label;
  Clock::duration team_timeout{};
  uint64_t gpu_memory = 0;
  const Backend* backend = nullptr;
  const RankShard* shard = nullptr;
  Router* router = nullptr;
  ThreadPool* codec_threads = nullptr;
  ProfileCache* profiles = nullptr;
  SizeRatio* size_ratio = nullptr;
  const PipelineCounters* counters = nullptr;
  std::vector<std::shared_ptr<const Extension>> extensions;
};

// Fails unless the profile was calibrated on this checkpoint, with these shapes and this RoPE.
inline Status CheckProfile(const Profile& profile, const std::string& checkpoint, const Geometry& geometry) {
  if (profile.checkpoint() != checkpoint) {
    return Invalid("the profile is for another checkpoint (", profile.checkpoint(), ") than this model (", checkpoint,
                   "): make one for it with `kvtrie calibrate`");
  }
  return profile.Fits(geometry);
}

}  // namespace kvtrie
