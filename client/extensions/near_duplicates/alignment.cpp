#include "client/extensions/near_duplicates/alignment.h"

#include <algorithm>
#include <cstdlib>

namespace kvtrie::near {
namespace {

// Shorter ones are mostly chance. Two prompts that begin alike have the same KV there, however short the run.
constexpr uint32_t kShortestRun = 4;

bool Counts(const SharedRun& run) { return run.length >= (run.own == 0 && run.stored == 0 ? 1 : kShortestRun); }

std::vector<SharedRun> MaximalRuns(const Excerpt& own, const Excerpt& stored) {
  std::vector<SharedRun> runs;
  for (uint32_t here = 0; here < own.ids.size(); ++here) {
    for (uint32_t there = 0; there < stored.ids.size(); ++there) {
      if (own.ids[here] != stored.ids[there]) continue;
      if (here > 0 && there > 0 && own.ids[here - 1] == stored.ids[there - 1]) continue;
      const std::span<const Token> rest = own.ids.subspan(here);
      const auto length = std::ranges::mismatch(rest, stored.ids.subspan(there)).in1 - rest.begin();
      const SharedRun run = {own.begin + here, stored.begin + there, static_cast<uint32_t>(length)};
      if (Counts(run)) runs.push_back(run);
    }
  }
  return runs;
}

// The part of `run` that lies after `before` and ahead of `after`, in both prompts.
SharedRun Between(const SharedRun& run, const SharedRun& before, const SharedRun& after) {
  const int64_t first = std::max(
      {int64_t{0}, int64_t{before.own} + before.length - run.own, int64_t{before.stored} + before.length - run.stored});
  const int64_t end = std::min({int64_t{run.length}, int64_t{after.own} - run.own, int64_t{after.stored} - run.stored});
  if (end <= first) return {};
  const auto skipped = static_cast<uint32_t>(first);
  return {run.own + skipped, run.stored + skipped, static_cast<uint32_t>(end - first)};
}

}  // namespace

std::vector<SharedRun> Align(const Excerpt& own, const Excerpt& stored) {
  std::vector<SharedRun> runs = MaximalRuns(own, stored);
  std::ranges::stable_sort(runs, {}, [](const SharedRun& run) {
    return std::pair(-int64_t{run.length}, std::abs(int64_t{run.own} - run.stored));
  });
  std::vector<SharedRun> chosen = {{}, {UINT32_MAX, UINT32_MAX}};
  for (const SharedRun& run : runs) {
    for (size_t gap = 1; gap < chosen.size(); ++gap) {
      const SharedRun fitted = Between(run, chosen[gap - 1], chosen[gap]);
      if (Counts(fitted)) chosen.insert(chosen.begin() + static_cast<ptrdiff_t>(gap++), fitted);
    }
  }
  return {chosen.begin() + 1, chosen.end() - 1};
}

}  // namespace kvtrie::near
