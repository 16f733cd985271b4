#include "kernels/cuda/launch/span_encoder.h"

#include <numeric>

#include "kernels/codecs/predictive/costs.h"
#include "kernels/codecs/predictive/stand_ins.h"
#include "kernels/cuda/launch/span_steps.h"

namespace kvtrie::cuda {

SpanEncoder::SpanEncoder(Queue& queue, const SpanWeights& weights, std::span<const KvSlice> slices,
                         uint64_t product_overhead)
    : queue_(&queue),
      weights_(&weights),
      share_(CeilDivide(slices.size(), queue.width())),
      frames_(share_ * queue.width()),
      first_own_(size_t{share_} * queue.rank()),
      product_overhead_(product_overhead) {
  const std::vector<FrameJob> jobs = PlanJobs(slices);
  all_.batch = UploadFrames(queue, jobs, weights.own, frames_ - jobs.size()).batch;
  all_.span = weights.tables;
  all_.encoder = weights.encoder;
  for (const GroupWeights& group : weights.groups) {
    all_.encoder.energy_column =
        std::max(all_.encoder.energy_column, has_others() ? group.analysis.outputs : group.survey_columns());
  }
  all_.encoder.stride = all_.encoder.energy_column + kProductUnit;
  UploadTerms(jobs);
  TakeScratch();
  queue.Launch(FillTurns, WarpForEachRow(frames_), kBlockThreads, all_);
  if (has_stand_ins_) LaunchStandIns();
  LaunchTransforms();
}

// A frame whose streams need more than a byte for each value is refused, and goes by exact.
std::vector<FrameJob> SpanEncoder::PlanJobs(std::span<const KvSlice> slices) {
  const size_t element_bytes = ElementBytes(slices.front().view->dtype);
  const GroupTables& last = weights_->groups.back().tables;
  const size_t width = last.first_column + last.width;
  const auto verbatim_bytes = [&](uint32_t tokens) {
    constexpr size_t kFields = kPredictiveOpeningBytes + kBlockTokens / 8 + 3 * kBlockTokens + 2;
    const size_t exact_row = kExactRowHeadBytes + weights_->Most(&GroupTables::width) * element_bytes;
    return kFields + width * element_bytes +
           predictive::MostExactRows(weights_->tables.group_count, tokens) * exact_row;
  };
  std::vector<FrameJob> jobs;
  std::vector<size_t> rooms;
  jobs.reserve(slices.size());
  for (const KvSlice& slice : slices) {
    const size_t verbatim = RoundUp(verbatim_bytes(slice.range.size()), Arena::kAlignment);
    all_.verbatim_stride = std::max(all_.verbatim_stride, static_cast<uint32_t>(verbatim));
    if (jobs.size() >= first_own_ && jobs.size() < first_own_ + share_)
      rooms.push_back(verbatim + width * slice.range.size());
    jobs.push_back({slice, slice.range.end});
    coded_rows_.push_back(predictive::Coded(slice.range).size());
  }

  // The payloads take the place of the symbols, and those take that of a team's residuals.
  const size_t residuals = has_others() ? size_t{frames_} * kBlockTokens * weights_->Most(&GroupTables::own_stride) : 0;
  symbols_ =
      queue_->Take<int16_t>(std::max({own_rows() * weights_->groups.size() * weights_->Most(&GroupTables::widest),
                                      std::reduce(rooms.begin(), rooms.end()) / 2 + 1, residuals}));
  auto* next = reinterpret_cast<uint8_t*>(symbols_);
  for (size_t own = 0; own < rooms.size(); next += rooms[own++])
    jobs[first_own_ + own].payload = encoded_.rooms.emplace_back(next, rooms[own]);
  return jobs;
}

void SpanEncoder::UploadTerms(std::span<const FrameJob> jobs) {
  std::vector<uint32_t> ids = IdsOfRows(jobs, frames_);
  std::vector<FrameTerms> terms(frames_);
  for (size_t index = 0; index < jobs.size(); ++index) {
    const KvSlice& slice = jobs[index].slice;
    const TokenRange coded = predictive::Coded(slice.range);
    const std::vector<predictive::StandIn> stand_ins = predictive::ListStandIns(*weights_->profile, slice);
    for (const predictive::StandIn& stand_in : stand_ins) ids[index * kBlockTokens + stand_in.row] = kUnknownId;
    has_stand_ins_ = has_stand_ins_ || !stand_ins.empty();
    const size_t first_token = size_t{slice.range.size() - coded.size()} * all_.batch.element_bytes *
                               slice.geometry->Width(slice.part.layer_begin, slice.part.layer_end);
    const size_t listed = stand_ins.empty() ? 0 : CeilDivide(coded.size(), 8) + 3 * stand_ins.size();
    terms[index] = {static_cast<uint32_t>(slice.prompt.size()) - 1 - coded.begin,
                    static_cast<uint32_t>(stand_ins.size()),
                    static_cast<uint32_t>(kPredictiveOpeningBytes + first_token + listed)};
  }
  all_.ids = queue_->Upload(ids);
  all_.terms = queue_->Upload(terms);
}

void SpanEncoder::TakeScratch() {
  Queue& queue = *queue_;
  const size_t groups = weights_->groups.size();
  const size_t all_rows = size_t{frames_} * kBlockTokens;
  const size_t own_plans = own_rows() * groups;
  const size_t residuals = all_rows * weights_->Most(&GroupTables::own_stride);
  const uint32_t widest = weights_->Most(&GroupTables::widest);
  all_.feature_stride = weights_->token_importance.inputs;
  all_.features = queue.Take<int8_t>(all_rows * all_.feature_stride);
  all_.turns = queue.Take<Turn>(all_rows * all_.span.pairs);
  all_.exact_at = queue.Zeros<uint32_t>(all_rows * groups);
  all_.verbatim = queue.Zeros<uint8_t>(size_t{frames_} * all_.verbatim_stride);
  if (has_others()) all_.partial = queue.Zeros<float>(all_rows * all_.encoder.stride);

  own_ = all_;
  own_.batch.frames += first_own_;
  own_.batch.reports += first_own_;
  own_.terms += first_own_;
  own_.ids += first_own_ * kBlockTokens;
  own_.features += first_own_ * kBlockTokens * all_.feature_stride;
  own_.exact_at += first_own_ * kBlockTokens * groups;
  if (has_others()) own_.verbatim = queue.Take<uint8_t>(size_t{share_} * all_.verbatim_stride);
  encoded_.reports = own_.batch.reports;

  // Two more pieces each serve stages that never overlap.
  own_.symbols = symbols_;
  own_.sum_stride = widest;
  all_.predicted = own_.sums =
      queue.Take<int32_t>(std::max(own_rows() * std::max(widest, predictive::kHiddenUnits), residuals));
  own_.sorted = reinterpret_cast<uint16_t*>(own_.sums);
  for (size_t streams = 1; streams <= predictive::kMaxStreams; ++streams)
    own_.word_stride = std::max(own_.word_stride, 2 * streams * StreamRoom(groups * kBlockTokens, streams, widest));
  const size_t transformed = own_plans * all_.encoder.stride;
  const size_t coefficients = has_others() ? 0 : own_rows() * widest;
  residuals_apart_ = has_others() ? 0 : residuals;
  own_.transformed = transformed_ = queue.Take<float>(
      std::max(transformed + coefficients + groups * residuals_apart_ / 2, share_ * own_.word_stride / 2));
  coefficients_ = transformed_ + transformed;
  residuals_ =
      has_others() ? reinterpret_cast<uint16_t*>(symbols_) : reinterpret_cast<uint16_t*>(coefficients_ + coefficients);
  own_.words = reinterpret_cast<uint16_t*>(transformed_);

  own_.levels = queue.Take<uint8_t>(own_plans);
  if (!has_others()) {
    own_.positions = positions_ = queue.Take<uint32_t>(own_plans);
    staged_levels_ = queue.TakePinned<uint8_t>(own_plans);
    staged_positions_ = queue.TakePinned<uint32_t>(own_plans);
  }
  own_.chained = queue.Take<int8_t>(own_rows() * own_.span.chained_stride);
  own_.plans = queue.Take<RowPlan>(own_plans);
  own_.costs = queue.Take<float>(own_plans);
  own_.errors = queue.Take<float>(own_plans);
  own_.warp_errors = queue.Take<float>(own_plans * widest / kWarpThreads);
  own_.shared_errors = queue.Take<float>(share_ * groups);
  own_.findings = queue.Zeros<Findings>(share_);
  own_.streams = queue.Take<WrittenStream>(size_t{share_} * predictive::kMaxStreams);
  own_.boosts = boosts_ = queue.Take<Boost>(share_);
  staged_boosts_ = queue.TakePinned<Boost>(share_);
  findings_ = queue.TakePinned<Findings>(share_);
  reports_ = queue.TakePinned<Report>(share_);
}

// Multiplies the rank's residuals of one group by a matrix.
void SpanEncoder::LaunchResiduals(const DeviceMatrix& matrix, float* out, size_t stride) {
  const GroupTables& group = weights_->groups[all_.group].tables;
  const uint32_t width = group.own_stride;
  const size_t rows = size_t{frames_} * kBlockTokens;
  if (width == 0) queue_->Clear(out, rows * stride * sizeof(float));
  all_.residuals = residuals_ + all_.group * residuals_apart_;
  queue_->Launch(GatherResiduals, ThreadForEachOctetPair(group.octet_pair_count, kGatherRows, frames_), kBlockThreads,
                 all_);
  queue_->Multiply({all_.residuals, rows, width, matrix, out, stride});
}

void SpanEncoder::LaunchStandIns() {
  using predictive::kSignatureUnits;
  own_.signatures = transformed_;
  queue_->Clear(own_.sums, size_t{frames_} * kBlockTokens * weights_->groups[0].tables.own_stride * sizeof(int32_t));
  LaunchResiduals(weights_->signature, has_others() ? all_.partial : transformed_, kSignatureUnits);
  if (has_others())
    queue_->ReduceScatter(all_.partial, transformed_, own_rows() * kSignatureUnits, Collective::Summand::kFloat);
  queue_->Launch(ChooseStandIns, {kBlockTokens / kStandInsAtOnce, share_}, kBlockThreads, own_);
  if (has_others()) queue_->AllGather(all_.ids, own_rows() * sizeof(uint32_t));
}

void SpanEncoder::LaunchTransforms() {
  const size_t stride = all_.encoder.stride;
  queue_->Launch(FillFeatures, WarpForEachRow(frames_), kBlockThreads, all_);
  for (; all_.group < weights_->groups.size(); ++all_.group) {
    const GroupWeights& group = weights_->groups[all_.group];
    float* const summed = transformed_ + all_.group * own_rows() * stride;
    if (!has_others()) all_.partial = summed;
    queue_->Multiply({all_.features, size_t{frames_} * kBlockTokens, all_.feature_stride, group.predictor, own_.sums,
                      group.tables.own_stride});
    LaunchResiduals(has_others() ? group.analysis : group.analysis.First(group.survey_columns(), group.analysis.inputs),
                    all_.partial, stride);
    queue_->Launch(SumResiduals, WarpForEachRow(frames_), kBlockThreads, all_);
    if (has_others()) queue_->ReduceScatter(all_.partial, summed, own_rows() * stride, Collective::Summand::kFloat);
  }
  own_.token_hidden = own_.sums;
  queue_->Multiply({own_.features, own_rows(), own_.feature_stride, weights_->token_importance, own_.sums,
                    predictive::kHiddenUnits});
  queue_->Launch(WeighTokens, WarpForEachRow(share_), kBlockThreads, own_);
}

void SpanEncoder::UploadBoosts(std::span<const Boost> boosts) {
  if (queue_->live()) std::fill(std::ranges::copy(boosts, staged_boosts_).out, staged_boosts_ + share_, Boost());
  queue_->Copy(boosts_, staged_boosts_, share_ * sizeof(Boost), cudaMemcpyHostToDevice);
}

// Gives each group's bands, or none if the queue has failed.
std::vector<std::vector<Band>> SpanEncoder::SortRows(std::span<const Boost> boosts) {
  const size_t groups = weights_->groups.size();
  std::vector<std::vector<Band>> bands(groups);
  queue_->Copy(staged_levels_, own_.levels, own_rows() * groups, cudaMemcpyDeviceToHost);
  if (!queue_->Finish().ok() || !queue_->live()) return bands;
  std::fill_n(staged_positions_, own_rows() * groups, kNoPosition);
  for (size_t group = 0; group < groups; ++group) {
    const auto for_each_row = [&](const auto& visit) {
      for (size_t frame = 0; frame < boosts.size(); ++frame) {
        const size_t first = (frame * groups + group) * kBlockTokens;
        for (size_t row = 0; row < coded_rows_[frame] && boosts[frame].factor != 0; ++row) visit(first + row);
      }
    };
    RowsByLevel rows{};
    for_each_row([&](size_t index) { ++rows.at(staged_levels_[index]); });
    bands[group] = CutIntoBands(rows, weights_->groups[group].tables, product_overhead_);
    RowsByLevel next{};
    for (const Band& band : bands[group]) {
      std::exclusive_scan(rows.begin() + band.level_begin, rows.begin() + band.level_end,
                          next.begin() + band.level_begin, band.first_position);
    }
    for_each_row([&](size_t index) { staged_positions_[index] = next[staged_levels_[index]]++; });
  }
  queue_->Copy(positions_, staged_positions_, own_rows() * groups * sizeof(uint32_t), cudaMemcpyHostToDevice);
  return bands;
}

// Of one group of a lone rank.
void SpanEncoder::LaunchAnalysis(std::span<const Band> bands) {
  const GroupWeights& group = weights_->groups[own_.group];
  const uint32_t width = group.tables.own_stride;
  DeviceMatrix analysis = group.analysis;
  analysis.data = static_cast<const uint16_t*>(analysis.data) + size_t{group.survey_columns()} * analysis.stride;
  own_.residuals = residuals_ + own_.group * residuals_apart_;
  own_.coefficients = coefficients_;
  own_.coefficient_stride = own_.sum_stride;
  queue_->Launch(SortResiduals, WarpForEachRow(share_), kBlockThreads, own_);
  for (const Band& band : bands) {
    queue_->Multiply({own_.sorted + size_t{band.first_position} * width, band.rows, width,
                      analysis.First(band.columns, width),
                      coefficients_ + size_t{band.first_position} * own_.coefficient_stride, own_.coefficient_stride});
  }
}

void SpanEncoder::Attempt(std::span<const Boost> boosts) {
  Queue& queue = *queue_;
  const uint32_t groups = own_.span.group_count;
  UploadBoosts(boosts);
  queue.Clear(own_.chained, own_rows() * own_.span.chained_stride);
  queue.Launch(ChooseLevels, {1, share_}, kBlockTokens, own_);
  const auto bands = has_others() ? std::vector<std::vector<Band>>() : SortRows(boosts);
  for (own_.group = 0; own_.group < groups; ++own_.group) {
    const GroupWeights& group = weights_->groups[own_.group];
    if (has_others()) {
      own_.coefficient_stride = own_.encoder.stride;
      own_.coefficients = transformed_ + own_.group * own_rows() * own_.encoder.stride + group.survey_columns();
    } else {
      LaunchAnalysis(bands[own_.group]);
    }
    const uint32_t widest = has_others() ? group.tables.widest : WidestOf(bands[own_.group]);
    LaunchChain(queue, own_, group, share_, widest);
    queue.Launch(Quantise, ThreadForEachColumn(widest, share_), kBlockThreads, own_);
  }
  queue.Launch(AssessRows, WarpForEachRow(share_, groups), kBlockThreads, own_);
  queue.Launch(FindSharedError, {groups, share_}, kBlockThreads, own_);
  queue.Launch(SumFindings, {1, share_}, kWarpThreads, own_);
  queue.Copy(findings_, own_.findings, share_ * sizeof(Findings), cudaMemcpyDeviceToHost);
  queue.Copy(reports_, own_.batch.reports, share_ * sizeof(Report), cudaMemcpyDeviceToHost);
}

// The rank that finishes a frame lacks the others' heads of what it stores as it is. Each fills in its own among zeros.
void SpanEncoder::Emit(std::span<const Boost> accepted) {
  Queue& queue = *queue_;
  const uint32_t groups = own_.span.group_count;
  UploadBoosts(accepted);
  if (has_others()) queue.AllGather(all_.exact_at, own_rows() * groups * sizeof(uint32_t));
  queue.Launch(GatherVerbatim, ThreadForEachColumn(weights_->Most(&GroupTables::own_width), frames_, groups),
               kBlockThreads, all_);
  if (has_others())
    queue.ReduceScatter(all_.verbatim, own_.verbatim, size_t{share_} * all_.verbatim_stride,
                        Collective::Summand::kByte);
  queue.Launch(EncodeStreams, WarpForEachStream(share_), kBlockStreams * kWarpThreads, own_);
  queue.Launch(WritePayloads, {predictive::kMaxStreams + 1, share_}, kBlockThreads, own_);
}

}  // namespace kvtrie::cuda
