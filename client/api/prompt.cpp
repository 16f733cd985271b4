#include "client/api/prompt.h"

#include <algorithm>

#include "client/lookup/lookup.h"
#include "client/parallel/gpu_loader.h"
#include "client/parallel/joint_read.h"
#include "client/read/reader.h"
#include "client/read/state.h"

namespace kvtrie {
namespace {

class PromptReader {
 public:
  PromptReader(const PipelineContext& context, const PromptKeys& keys, Findings found, const KvView& destination,
               GpuWork* gpu, Deadline deadline)
      : context_(&context),
        keys_(&keys),
        found_(std::move(found)),
        destination_(&destination),
        gpu_(gpu),
        deadline_(deadline) {
    found_.full_rows = std::min(found_.full_rows, keys.full.size());
    const Geometry& geometry = *context.geometry;
    if (geometry.recurrent || destination.layers.size() < geometry.layers.size()) found_.windowed_rows = 0;
  }

  Outcome Run() {
    if (const uint32_t length = found_.longest(); context_->geometry->full_layers() > 0) {
      found_.full_rows = Rows(CacheGroup::Full(*keys_, *context_->geometry), found_.routes->full, {0, length});
    }
    // Each failure takes a candidate out of the findings.
    while (found_.longest() > 0 && !Completes(found_.longest())) {
    }
    outcome_.tokens = found_.longest();
    if (outcome_.reason.ok() || outcome_.tokens == keys_->full.size()) {
      outcome_.reason = ReasonForPrefix(outcome_.tokens, keys_->full, found_.routes->error);
    }
    return std::move(outcome_);
  }

 private:
  // Loads what a hit of this length needs beside the rows of full attention.
  bool Completes(uint32_t length) {
    if (length > found_.by_rows()) return LoadsState(length);
    if (!keys_->windowed) return true;
    const uint32_t begin = context_->geometry->FirstWindowedRow(length) / kBlockTokens * kBlockTokens;
    if (begin < windowed_.begin || length > windowed_.end) {
      windowed_ = {begin, Rows(CacheGroup::Windowed(*keys_->windowed, *context_->geometry), found_.routes->windowed,
                               {begin, length})};
    }
    if (windowed_.end >= length) return true;
    found_.windowed_rows = !Passed(deadline_) || begin == 0 ? windowed_.end : 0;
    return false;
  }

  bool LoadsState(uint32_t length) {
    const auto placement = found_.routes->states.find(length);
    Outcome read;
    if (placement != found_.routes->states.end()) {
      read = ReadState(*context_, keys_->full, length, placement->second, found_.routes->arriving, deadline_);
    }
    Note(read);
    outcome_.state = std::move(read.state);
    if (read.tokens < length) std::erase(found_.states, length);
    return read.tokens == length;
  }

  // Returns the token up to which the rows were loaded.
  uint32_t Rows(const CacheGroup& cache_group, const BlockLocations& locations, TokenRange range) {
    // Where the destination has no pages, nothing need be fetched. Ranks must begin alike, whatever each has found.
    const uint32_t first_held = destination_->FirstHeld(cache_group.layers, {range.begin, cache_group.keys->size()});
    range.begin = std::max(range.begin, first_held / kBlockTokens * kBlockTokens);
    const RowRead rows = {cache_group, &locations, range,
                          gpu_ != nullptr ? GpuLoaders(*context_, *cache_group.keys, *destination_, *gpu_)
                                          : HostLoaders(*context_, *cache_group.keys, *destination_),
                          found_.routes->arriving};
    // Which windowed rows a rank asks for depends on what it has found, so it fetches those few by itself.
    const bool jointly = gpu_ != nullptr && cache_group.keys == &keys_->full && ReadsJointly(*context_, *gpu_);
    const Outcome read = jointly ? ReadRowsJointly(*context_, rows, *destination_, *gpu_, deadline_)
                                 : ReadRows(*context_, rows, deadline_);
    Note(read);
    return read.tokens;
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
  Deadline deadline_;

  TokenRange windowed_;  // The rows of windowed layers that are in the destination.
  Outcome outcome_;
};

}  // namespace

Outcome ReadPrompt(const PipelineContext& context, const PromptKeys& keys, Findings found, const KvView& destination,
                   GpuWork* gpu, Deadline deadline) {
  return PromptReader(context, keys, std::move(found), destination, gpu, deadline).Run();
}

}  // namespace kvtrie
