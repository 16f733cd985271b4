#include "client/read/layerwise_read.h"

#include <algorithm>
#include <atomic>

namespace kvtrie {
namespace {

// Each run costs a round trip and drains the decoders, so it has this much raw KV, unless that leaves too few runs.
constexpr uint64_t kRunBytes = 128 * kMiB;
constexpr uint32_t kFewestRuns = 4;

// A frame may also hold layers that the engine is reading by now. They get a table that has no pages.
KvView WithoutLayersBefore(uint32_t first, KvView view) {
  if (view.page_tokens == 0) {
    view.page_tokens = std::max(view.tokens, 1U);
    view.pages.assign(view.tables, 0);
  }
  std::vector<uint32_t> pages;
  for (size_t index = 0; index < view.pages.size(); ++index) {
    pages.push_back(view.pages[index]);
    if ((index + 1) % view.tables == 0) pages.push_back(kNoPage);
  }
  view.pages = std::move(pages);
  if (!view.page_sizes.empty()) view.page_sizes.push_back(view.page_tokens);
  for (LayerView& layer : std::span(view.layers).first(first)) layer.keys.table = layer.values.table = view.tables;
  ++view.tables;
  return view;
}

}  // namespace

Task<Outcome> ReadRowsLayerwise(const PipelineContext& context, RowRead read, const KvView& destination,
                                std::function<LoaderMaker(const KvView&)> loaders_into, LayerProgress& progress,
                                Deadline deadline) {
  const auto longest_run = (static_cast<uint32_t>(context.shard->layers().size()) + kFewestRuns - 1) / kFewestRuns;
  Outcome outcome = {.tokens = read.range.end};
  for (Part held : read.cache_group.Clip(context.shard->held())) {
    while (held.layer_begin < held.layer_end && read.range.begin < read.range.end) {
      Part run = held;
      run.layer_end = run.layer_begin + 1;
      while (run.layer_end < std::min(held.layer_end, run.layer_begin + longest_run) &&
             context.geometry->BytesOf(run, read.range.size()) < kRunBytes)
        ++run.layer_end;
      const KvView view = WithoutLayersBefore(run.layer_begin, destination);
      read.only = run;
      read.make_loader = loaders_into(view);
      // The frames that hold the run's last layer also load those after it, as far as the shortest of them reaches.
      std::atomic<uint32_t> reached = UINT32_MAX;
      read.on_frame = [&](const Part& part) {
        for (uint32_t least = reached; part.layer_end >= run.layer_end && part.layer_end < least;) {
          if (reached.compare_exchange_weak(least, part.layer_end)) break;
        }
      };
      const Outcome fetched = co_await ReadRows(context, read, deadline);
      outcome.bytes += fetched.bytes;
      if (fetched.tokens < outcome.tokens) {
        outcome.tokens = read.range.end = fetched.tokens;
        outcome.reason = fetched.reason;
      }
      held.layer_begin = std::min(reached == UINT32_MAX ? run.layer_end : reached.load(), held.layer_end);
      progress.Release(held.layer_begin, outcome.tokens);
    }
  }
  co_return outcome;
}

}  // namespace kvtrie
