#include "client/api/prompt.h"

#include <algorithm>
#include <atomic>

#include "client/lookup/lookup.h"
#include "client/parallel/gpu_loader.h"
#include "client/parallel/joint_read.h"
#include "client/read/layerwise_read.h"
#include "client/read/object_read.h"
#include "client/read/reader.h"
#include "common/async/spawn.h"
#include "common/keys/state_key.h"

namespace kvtrie {
namespace {

class PromptReader {
 public:
  PromptReader(const PipelineContext& context, const PromptKeys& keys, Findings found, const KvView& destination,
               GpuWork* gpu, LayerProgress* progress, Deadline deadline)
      : context_(&context),
        keys_(&keys),
        found_(std::move(found)),
        destination_(&destination),
        gpu_(gpu),
        progress_(progress),
        deadline_(deadline) {
    found_.full_rows = std::min(found_.full_rows, keys.full.size());
    const Geometry& geometry = *context.geometry;
    if (geometry.recurrent || destination.layers.size() < geometry.layers.size()) found_.windowed_rows = 0;
  }

  Task<Outcome> Run() {
    if (context_->geometry->full_layers() > 0)
      found_.full_rows =
          co_await Rows(CacheGroup::Full(*keys_, *context_->geometry), found_.routes->full, 0, found_.longest());
    // Each failure takes a candidate out of the findings.
    for (bool complete = false; found_.longest() > 0 && !complete;) complete = co_await Completes(found_.longest());
    outcome_.tokens = found_.longest();
    if (first_frame_.load() != Clock::time_point()) {
      outcome_.seconds_since_last_frame = SecondsSince(last_frame_);
      outcome_.seconds_since_first_frame = SecondsSince(first_frame_);
    }
    if (outcome_.reason.ok() || outcome_.tokens == keys_->full.size()) {
      outcome_.reason = ReasonForPrefix(outcome_.tokens, keys_->full, found_.routes->error);
    }
    co_return std::move(outcome_);
  }

 private:
  // Loads what a hit of this length needs beside the rows of full attention.
  Task<bool> Completes(uint32_t length) {
    if (length > found_.by_rows()) co_return co_await LoadsState(length);
    if (!keys_->windowed) co_return true;
    const uint32_t begin = context_->geometry->FirstWindowedRow(length) / kBlockTokens * kBlockTokens;
    if (begin < windowed_.begin || length > windowed_.end) {
      const CacheGroup cache_group = CacheGroup::Windowed(*keys_->windowed, *context_->geometry);
      const uint32_t end = co_await Rows(cache_group, found_.routes->windowed, begin, length);
      windowed_ = {begin, end};
    }
    if (windowed_.end >= length) co_return true;
    found_.windowed_rows = !Passed(deadline_) || begin == 0 ? windowed_.end : 0;
    co_return false;
  }

  Task<bool> LoadsState(uint32_t length) {
    const auto placement = found_.routes->states.find(length);
    Outcome read;
    if (placement != found_.routes->states.end()) {
      const ObjectKey key = ObjectKey::Of(StateKey(keys_->full, context_->state_format, length));
      read = co_await ReadObject(*context_, key, placement->second, found_.routes->arriving, deadline_);
    }
    Note(read);
    outcome_.state = std::move(read.state);
    if (outcome_.state.empty()) std::erase(found_.states, length);
    co_return !outcome_.state.empty();
  }

  // Returns the token up to which the rows were loaded.
  Task<uint32_t> Rows(CacheGroup cache_group, const BlockLocations& locations, uint32_t begin, uint32_t end) {
    TokenRange range = {begin, end};
    // Where the destination has no pages, nothing need be fetched. Ranks must begin alike, whatever each has found.
    const uint32_t first_held = destination_->FirstHeld(cache_group.layers, {range.begin, cache_group.keys->size()});
    range.begin = std::max(range.begin, first_held / kBlockTokens * kBlockTokens);
    RowRead rows = {
        .cache_group = cache_group, .locations = &locations, .range = range, .arriving = found_.routes->arriving};
    const std::function loaders_into = [this, keys = cache_group.keys](const KvView& view) {
      return gpu_ != nullptr ? GpuLoaders(*context_, *keys, view, *gpu_) : HostLoaders(*context_, *keys, view);
    };
    rows.make_loader = loaders_into(*destination_);
    rows.on_frame = [this](const Part& /*part*/) {
      Clock::time_point none;
      first_frame_.compare_exchange_strong(none, last_frame_ = Clock::now());
    };
    if (gpu_ != nullptr) rows.memory = gpu_->accelerator().fetch_memory();
    // Which windowed rows a rank asks for depends on what it has found, so it fetches those few by itself.
    const bool is_full = cache_group.keys == &keys_->full;
    const bool jointly = gpu_ != nullptr && is_full && ReadsJointly(*context_, *gpu_);
    if (gpu_ != nullptr && !jointly) rows.streams = StreamsToGpu(*context_, rows);
    Outcome read;
    if (jointly) {
      const auto with_team = [&] { return ReadRowsJointly(*context_, rows, *destination_, *gpu_, deadline_); };
      read = co_await Offload(with_team);
    } else if (progress_ != nullptr && is_full) {
      read = co_await ReadRowsLayerwise(*context_, rows, *destination_, loaders_into, *progress_, deadline_);
    } else {
      read = co_await ReadRows(*context_, rows, deadline_);
    }
    Note(read);
    co_return read.tokens;
  }

  void Note(const Outcome& read) {
    outcome_.bytes += read.bytes;
    // Trouble says more than a miss.
    if (outcome_.reason.ok() || (outcome_.reason.code() == Code::kNotFound && !read.reason.ok())) {
      outcome_.reason = read.reason;
    }
  }

  const PipelineContext* context_;
  const PromptKeys* keys_;
  Findings found_;
  const KvView* destination_;
  GpuWork* gpu_;
  LayerProgress* progress_;
  Deadline deadline_;

  TokenRange windowed_;  // The rows of windowed layers that are in the destination.
  std::atomic<Clock::time_point> first_frame_;
  std::atomic<Clock::time_point> last_frame_;
  Outcome outcome_;
};

}  // namespace

Task<Outcome> ReadPrompt(const PipelineContext& context, const PromptKeys& keys, Findings found,
                         const KvView& destination, GpuWork* gpu, LayerProgress* progress, Deadline deadline) {
  PromptReader reader(context, keys, std::move(found), destination, gpu, progress, deadline);
  co_return co_await reader.Run();
}

}  // namespace kvtrie
