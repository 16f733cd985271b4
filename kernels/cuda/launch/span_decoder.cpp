#include "kernels/cuda/launch/span_decoder.h"

#include "kernels/cuda/device/predictive_decode.h"
#include "kernels/cuda/launch/span_steps.h"

namespace kvtrie::cuda {
namespace {

using predictive::kLevels;

// The frames of one span: where their rows go, their scratch and their products.
class SpanFrames {
 public:
  SpanFrames(const SpanWeights& weights, std::span<const FrameJob> jobs, uint64_t product_overhead)
      : weights_(&weights), frames_(static_cast<uint32_t>(jobs.size())), levels_(jobs.size() * groups() * kLevels) {
    for (size_t group = 0; group < groups(); ++group) {
      RowsByLevel rows{};
      for (const FrameJob& job : jobs) std::ranges::transform(rows, job.levels[group], rows.begin(), std::plus());
      first_factors_.push_back(factors_);
      for (const Band& band : bands_.emplace_back(CutIntoBands(rows, weights.groups[group].tables, product_overhead)))
        PlaceBand(jobs, group, band);
    }
  }

  [[nodiscard]] uint32_t frames() const { return frames_; }
  [[nodiscard]] size_t groups() const { return weights_->groups.size(); }
  [[nodiscard]] uint32_t widest(size_t group) const { return group < groups() ? WidestOf(bands_[group]) : 0; }
  [[nodiscard]] uint32_t octet_pairs(size_t group) const {
    return group < groups() ? weights_->groups[group].tables.octet_pair_count : 0;
  }

  // `args` has what is the frames' own of the tables that all spans share.
  DecodeArgs TakeScratch(Queue& queue, DecodeArgs args) const {
    const size_t rows = size_t{frames_} * kBlockTokens;
    args.span = weights_->tables;
    args.frames = frames_;
    args.lead = weights_->lead;
    args.levels = queue.Upload(levels_);
    args.exact_at = queue.Zeros<uint32_t>(rows * groups());
    args.chained = queue.Zeros<int8_t>(rows * args.span.chained_stride);
    args.turns = queue.Take<Turn>(rows * args.span.pairs);
    args.plans = queue.Take<RowPlan>(rows * groups());
    args.positions = queue.Take<uint32_t>(rows * groups());
    args.symbols = queue.Take<int16_t>(factors_);
    for (size_t group = 0; group < groups(); ++group) args.sum_stride = std::max(args.sum_stride, widest(group));

    // A group is done with its sums before it has its values.
    args.sums = queue.Take<int32_t>(
        std::max(rows * args.sum_stride, size_t{most_rows_} * weights_->Most(&GroupTables::own_stride)));
    args.values = reinterpret_cast<const float*>(args.sums);
    return args;
  }

  void LaunchChain(Queue& queue, const DecodeArgs& args, size_t group) const {
    if (group < groups()) cuda::LaunchChain(queue, args, weights_->groups[group], frames_, widest(group));
  }

  void LaunchSynthesis(Queue& queue, const DecodeArgs& args, size_t group) const {
    if (group >= groups()) return;
    const uint32_t stride = weights_->groups[group].tables.own_stride;
    const int16_t* factors = args.symbols + first_factors_[group];
    for (const Band& band : bands_[group]) {
      const uint32_t inputs = args.lead + band.columns;
      queue.Multiply({factors, band.rows, inputs, weights_->groups[group].synthesis.First(stride, inputs),
                      args.sums + size_t{band.first_position} * stride, stride});
      factors += size_t{band.rows} * inputs;
    }
  }

 private:
  void PlaceBand(std::span<const FrameJob> jobs, size_t group, const Band& band) {
    uint32_t position = band.first_position;
    for (size_t frame = 0; frame < jobs.size(); ++frame) {
      for (size_t level = band.level_begin; level < band.level_end; ++level) {
        const uint32_t count = jobs[frame].levels[group][level];
        levels_[(frame * groups() + group) * kLevels + level] = {count, position, static_cast<uint32_t>(factors_),
                                                                 band.columns};
        position += count;
        factors_ += size_t{count} * (weights_->lead + band.columns);
      }
    }
    most_rows_ = std::max(most_rows_, position);
  }

  const SpanWeights* weights_;
  uint32_t frames_;
  std::vector<LevelPlace> levels_;
  std::vector<std::vector<Band>> bands_;  // These two by group.
  std::vector<size_t> first_factors_;
  size_t factors_ = 0;
  uint32_t most_rows_ = 0;
};

}  // namespace

const Report* LaunchSpanDecode(Queue& queue, std::span<const SpanWeights* const> weights,
                               std::span<const FrameJob> jobs, uint64_t product_overhead) {
  DecodeArgs rest;
  rest.batch = UploadFrames(queue, jobs, weights.front()->own).batch;
  rest.ids = queue.Upload(IdsOfRows(jobs, jobs.size()));
  rest.opened = queue.Zeros<OpenedFrame>(jobs.size());
  std::vector<SpanFrames> spans;
  std::vector<DecodeArgs> args;
  for (size_t first = 0, count = 1; first < jobs.size(); first += std::exchange(count, 1)) {
    while (first + count < jobs.size() && weights[first + count] == weights[first]) ++count;
    args.push_back(
        spans.emplace_back(*weights[first], jobs.subspan(first, count), product_overhead).TakeScratch(queue, rest));
    rest.batch.frames += count;
    rest.batch.reports += count;
    rest.ids += count * kBlockTokens;
    rest.opened += count;
  }
  const auto most = [&spans](auto measure, auto... arguments) {
    size_t largest = 0;
    for (const SpanFrames& span : spans) largest = std::max<size_t>(largest, (span.*measure)(arguments...));
    return static_cast<uint32_t>(largest);
  };
  const uint32_t frames = most(&SpanFrames::frames);
  const auto depth = static_cast<uint32_t>(spans.size());

  DecodePass pass = {queue.Upload(args)};
  queue.Launch(OpenFrames, {1, frames, depth}, kWarpThreads, pass);
  queue.Launch(PlaceRows, {1, frames, depth}, kBlockTokens, pass);
  queue.Launch(DecodeStreams, WarpForEachStream(frames, depth), kBlockStreams * kWarpThreads, pass);
  queue.Launch(FillLeads, WarpForEachRow(frames, depth), kBlockThreads, pass);
  for (; pass.group < most(&SpanFrames::groups); ++pass.group) {
    for (size_t span = 0; span < depth; ++span) spans[span].LaunchChain(queue, args[span], pass.group);
    queue.Launch(Dequantise, ThreadForEachColumn(most(&SpanFrames::widest, pass.group), frames, depth), kBlockThreads,
                 pass);
    for (size_t span = 0; span < depth; ++span) spans[span].LaunchSynthesis(queue, args[span], pass.group);
    queue.Launch(ScatterValues,
                 ThreadForEachOctetPair(most(&SpanFrames::octet_pairs, pass.group), kScatterRows, frames, depth),
                 kBlockThreads, pass);
  }
  return args.front().batch.reports;
}

}  // namespace kvtrie::cuda
