#include "kernels/cuda/launch/frame_tables.h"

#include <map>
#include <tuple>

namespace kvtrie::cuda {
namespace {

Slot SlotOf(const KvView& view, const Plane& plane, uint32_t head, uint32_t dim, bool own) {
  const auto bytes = static_cast<int64_t>(ElementBytes(view.dtype));
  Slot slot = {.page_stride = view.page_tokens == 0 ? 0 : plane.page_stride * bytes,
               .token_stride = plane.token_stride * bytes,
               .dim_stride = plane.dim_stride * bytes,
               .dim = dim,
               .table = static_cast<uint16_t>(plane.table)};
  if (!own) return slot;
  slot.data = static_cast<uint8_t*>(plane.data) + (head - plane.first_head) * plane.head_stride * bytes;
  const uint64_t steps = reinterpret_cast<uintptr_t>(slot.data) | static_cast<uint64_t>(slot.page_stride) |
                         static_cast<uint64_t>(slot.token_stride);
  slot.has_octets = plane.dim_stride == 1 && dim % 8 == 0 && steps % (bytes == 1 ? 8 : 16) == 0;
  return slot;
}

struct SlotRun {
  size_t first = 0;
  uint32_t count = 0;
  uint32_t width = 0;
};

SlotRun AppendSlots(const KvSlice& slice, std::span<const Part> own, std::vector<Slot>& slots) {
  SlotRun run = {.first = slots.size()};
  for (uint32_t index = slice.part.layer_begin; index < slice.part.layer_end; ++index) {
    const LayerGeometry& layer = slice.geometry->layers[index];
    for (const bool keys : {true, false}) {
      const Plane& plane = keys ? slice.view->layers[index].keys : slice.view->layers[index].values;
      const uint32_t dim = keys ? layer.key_dim : layer.value_dim;
      for (uint32_t head = slice.part.head_begin; dim > 0 && head < std::min(slice.part.head_end, layer.heads);
           ++head) {
        Slot& slot = slots.emplace_back(SlotOf(*slice.view, plane, head, dim, HasHead(own, index, head)));
        slot.column = run.width;
        slot.scale = keys ? layer.key_scale : layer.value_scale;
        slot.holds_keys = keys;
        run.width += dim;
        ++run.count;
      }
    }
  }
  return run;
}

void AppendPlaces(const KvView& view, TokenRange range, std::vector<RowPlace>& places) {
  for (uint32_t token = range.begin; token < range.end; ++token) {
    for (uint32_t table = 0; table < view.tables; ++table)
      places.push_back({view.PageOf({.table = table}, token), view.RowInPage({.table = table}, token)});
  }
}

}  // namespace

FrameTables UploadFrames(Queue& queue, std::span<const FrameJob> jobs, std::span<const Part> own, size_t padding) {
  // The frames of one part share their slots, and those of one block their places.
  std::vector<Slot> slots;
  std::vector<RowPlace> places;
  std::map<std::pair<const KvView*, Part>, SlotRun> slot_runs;
  std::map<std::tuple<const KvView*, uint32_t, uint32_t>, size_t> place_runs;
  std::vector<std::pair<SlotRun, size_t>> runs;
  runs.reserve(jobs.size());
  for (const FrameJob& job : jobs) {
    const KvSlice& slice = job.slice;
    const auto [slot_run, new_part] = slot_runs.try_emplace({slice.view, slice.part});
    if (new_part) slot_run->second = AppendSlots(slice, own, slots);
    const auto [place_run, new_rows] = place_runs.try_emplace({slice.view, slice.range.begin, job.stop}, places.size());
    if (new_rows) AppendPlaces(*slice.view, {slice.range.begin, job.stop}, places);
    runs.emplace_back(slot_run->second, place_run->second);
  }

  const Slot* const all_slots = queue.Upload(slots);
  const RowPlace* const all_places = queue.Upload(places);
  std::vector<Frame> frames(jobs.size() + padding);
  FrameTables tables = {.frames = static_cast<uint32_t>(frames.size())};
  for (size_t index = 0; index < jobs.size(); ++index) {
    const FrameJob& job = jobs[index];
    const auto [run, first_place] = runs[index];
    frames[index] = {.slots = all_slots + run.first,
                     .places = all_places + first_place,
                     .payload = job.payload.data(),
                     .size = static_cast<uint32_t>(job.payload.size()),
                     .tables = job.slice.view->tables,
                     .slot_count = run.count,
                     .width = run.width,
                     .first_token = job.slice.range.begin,
                     .rows = job.slice.range.size(),
                     .wanted_rows = job.stop - job.slice.range.begin};
    tables.most_slots = std::max({tables.most_slots, run.count, 1U});
    tables.widest = std::max(tables.widest, run.width);
  }
  const DType dtype = jobs.front().slice.view->dtype;
  tables.batch = {queue.Upload(frames), queue.Zeros<Report>(frames.size()), dtype,
                  static_cast<uint32_t>(ElementBytes(dtype))};
  return tables;
}

}  // namespace kvtrie::cuda
