// The policy against LRU, on workloads of many shapes. docs/eviction.md has figures.
#include <algorithm>
#include <cstdio>
#include <string>

#include "services/replay/simulation.h"
#include "tests/benchmarks/measure.h"
#include "tests/support/workloads.h"

// Takes the number of nodes, and then the seed.
int main(int argc, char** argv) {
  const auto nodes = static_cast<uint32_t>(argc > 1 ? std::max(std::stoi(argv[1]), 1) : 1);
  const auto seed = static_cast<uint32_t>(argc > 2 ? std::stoi(argv[2]) : 100);
  std::puts("| Workload | 1% | 3% | 10% | 30% | 80% |");
  for (const std::string& shape : kvtrie::test::WorkloadShapes()) {
    const kvtrie::Trace trace = kvtrie::test::MakeWorkload(shape, kvtrie::test::SizeOf(8000, 200), seed);
    std::printf("| %s |", shape.c_str());
    for (const uint64_t percent : {1, 3, 10, 30, 80}) {
      const uint64_t capacity = trace.distinct_blocks * percent / 100;
      const double reuse = kvtrie::Replay(trace, {capacity, kvtrie::PolicyChoice::kReuse, nodes});
      const double lru = kvtrie::Replay(trace, {capacity, kvtrie::PolicyChoice::kLru, nodes});
      std::printf(" %.3f (%.3f)%s |", reuse, lru, reuse < 0.99 * lru ? " UNDER" : "");
    }
    std::puts("");
  }
}
