// What `kvtrie replay` finds, and how it is shown.
#pragma once

#include <algorithm>
#include <optional>
#include <ostream>
#include <vector>

#include "services/replay/engine_caches.h"
#include "services/replay/model_size.h"
#include "services/replay/simulation.h"

namespace kvtrie {

// What it takes to hold a capacity, over all nodes and replicas, in bytes of the flags of `kvtrie serve`.
struct Purchase {
  double memory_alone = 0;
  double disk = 0;
  double memory_with_disk = 0;
};

struct Saving : Prefill {
  std::optional<double> seconds;  // Of one engine.
};

struct ReplayPoint {
  uint64_t capacity_blocks = 0;
  double hit_ratio = 0;  // Of the policy that was asked for. These five leave the engines' caches aside.
  double lru = 0;
  double s3_fifo = 0;
  double arc = 0;
  double belady = 0;
  double with_engines = 0;  // The hit ratio of that policy and the engines' caches together.
  Saving saved;             // By that policy, beyond the engines' caches.
  std::optional<Purchase> purchase;
};

struct ReplayReport {
  // The advice is the least capacity that adds this share of what an unlimited one would.
  static constexpr double kEnough = 0.9;

  const Trace* trace = nullptr;
  const char* policy = "";
  uint32_t nodes = 1;
  uint32_t replicas = 1;
  std::optional<ModelSize> model;
  std::optional<Engines> engines;
  double engine_hit_ratio = 0;
  Saving saved_by_engines;
  double limit = 0;
  Saving most_saved;               // Beyond the engines' caches.
  ReplayPoint chosen;              // The capacity that was asked for, or else the advice.
  bool advised = false;            // Which of the two.
  std::vector<ReplayPoint> curve;  // Rising. It may be empty.

  // Replicas lie on different nodes.
  [[nodiscard]] uint32_t sized_nodes() const { return std::max(nodes, replicas); }
  [[nodiscard]] bool can_help() const { return most_saved.blocks > 0; }
};

void PrintReplay(const ReplayReport& report, std::ostream& out);
void PrintReplayJson(const ReplayReport& report, std::ostream& out);

// As SVG. It needs the curve.
void PlotReplay(const ReplayReport& report, std::ostream& out);

}  // namespace kvtrie
