#include "kernels/cuda/launch/span_decoder.h"

#include "kernels/cuda/device/predictive_decode.h"
#include "kernels/cuda/launch/span_steps.h"

namespace kvtrie::cuda {
namespace {

using predictive::kLevels;

// The rows of some neighbouring levels, which share a product.
struct Band {
  size_t level_begin = 0;
  size_t level_end = 0;
  uint32_t rows = 0;
  uint32_t columns = 0;
  uint32_t first_position = 0;
  size_t first_factor = 0;
};

// The cut of a group's levels that costs least, in padded columns and in products.
std::vector<Band> CutIntoBands(const std::array<uint32_t, kLevels>& rows, const GroupTables& group, uint32_t lead,
                               uint64_t product_overhead) {
  std::array<uint64_t, kLevels + 1> cost{};
  std::array<Band, kLevels + 1> last;
  for (size_t end = 1; end <= kLevels; ++end) {
    cost[end] = UINT64_MAX;
    for (Band band = {end, end}; band.level_begin-- > 0;) {
      band.rows += rows[band.level_begin];
      if (rows[band.level_begin] > 0) band.columns = std::max<uint32_t>(band.columns, group.columns[band.level_begin]);
      const uint64_t total = cost[band.level_begin] + (band.rows == 0 ? 0 : product_overhead) +
                             uint64_t{band.rows} * (lead + band.columns) * group.own_stride;
      if (total < cost[end]) std::tie(cost[end], last[end]) = std::pair(total, band);
    }
  }
  std::vector<Band> bands;
  for (size_t end = kLevels; end > 0; end = last[end].level_begin) bands.push_back(last[end]);
  return bands;
}

// Where all rows of a batch go.
struct RowOrder {
  RowOrder(const SpanWeights& weights, std::span<const FrameJob> jobs, uint64_t product_overhead)
      : levels(jobs.size() * weights.groups.size() * kLevels) {
    for (size_t group = 0; group < weights.groups.size(); ++group) {
      std::array<uint32_t, kLevels> rows{};
      for (const FrameJob& job : jobs) std::ranges::transform(rows, job.levels[group], rows.begin(), std::plus());
      uint32_t position = 0;
      for (Band& band :
           bands.emplace_back(CutIntoBands(rows, weights.groups[group].tables, weights.lead, product_overhead))) {
        band.first_position = position;
        band.first_factor = factors;
        for (size_t frame = 0; frame < jobs.size(); ++frame) {
          for (size_t level = band.level_begin; level < band.level_end; ++level) {
            const uint32_t count = jobs[frame].levels[group][level];
            levels[(frame * weights.groups.size() + group) * kLevels + level] = {
                count, position, static_cast<uint32_t>(factors), band.columns};
            position += count;
            factors += size_t{count} * (weights.lead + band.columns);
          }
        }
      }
      most_rows = std::max(most_rows, position);
    }
  }

  std::vector<std::vector<Band>> bands;  // By group.
  std::vector<LevelPlace> levels;
  size_t factors = 0;
  uint32_t most_rows = 0;
};

uint32_t WidestOf(std::span<const Band> bands) { return std::ranges::max(bands, {}, &Band::columns).columns; }

}  // namespace

const Report* LaunchSpanDecode(Queue& queue, const SpanWeights& weights, std::span<const FrameJob> jobs,
                               uint64_t product_overhead) {
  const auto frames = static_cast<uint32_t>(jobs.size());
  const size_t rows = jobs.size() * kBlockTokens;
  const size_t plans = rows * weights.groups.size();
  const RowOrder order(weights, jobs, product_overhead);
  DecodeArgs args;
  args.batch = UploadFrames(queue, jobs, weights.own).batch;
  args.span = weights.tables;
  args.lead = weights.lead;
  args.ids = queue.Upload(IdsOfRows(jobs, frames));
  args.levels = queue.Upload(order.levels);
  args.opened = queue.Zeros<OpenedFrame>(frames);
  args.exact_at = queue.Zeros<uint32_t>(plans);
  args.chained = queue.Zeros<int8_t>(rows * args.span.chained_stride);
  args.plans = queue.Take<RowPlan>(plans);
  args.positions = queue.Take<uint32_t>(plans);
  args.symbols = queue.Take<int16_t>(order.factors);
  for (const std::vector<Band>& bands : order.bands) args.sum_stride = std::max(args.sum_stride, WidestOf(bands));

  // A group is done with its sums before it has its values.
  args.sums = queue.Take<int32_t>(
      std::max(rows * args.sum_stride, size_t{order.most_rows} * weights.Most(&GroupTables::own_stride)));
  auto* const values = reinterpret_cast<float*>(args.sums);
  args.values = values;

  queue.Launch(OpenFrames, {1, frames}, kWarpThreads, args);
  queue.Launch(PlaceRows, {1, frames}, kBlockTokens, args);
  queue.Launch(DecodeStreams, WarpForEachStream(frames), kBlockStreams * kWarpThreads, args);
  queue.Launch(FillLeads, WarpForEachRow(frames), kBlockThreads, args);
  LaunchTurns(queue, args, frames);
  for (; args.group < weights.groups.size(); ++args.group) {
    const GroupWeights& group = weights.groups[args.group];
    const uint32_t widest = WidestOf(order.bands[args.group]);
    const uint32_t stride = group.tables.own_stride;
    LaunchChain(queue, args, group, frames, widest);
    queue.Launch(Dequantise, ThreadForEachColumn(widest, frames), kBlockThreads, args);
    for (const Band& band : order.bands[args.group]) {
      queue.Multiply({args.symbols + band.first_factor, band.rows, args.lead + band.columns,
                      group.synthesis.First(stride, args.lead + band.columns),
                      values + size_t{band.first_position} * stride, stride});
    }
    queue.Launch(ScatterValues, ThreadForEachOctet(stride, frames), kBlockThreads, args);
  }
  return args.batch.reports;
}

}  // namespace kvtrie::cuda
