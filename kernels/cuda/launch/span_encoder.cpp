#include "kernels/cuda/launch/span_encoder.h"

#include "kernels/codecs/predictive/costs.h"
#include "kernels/codecs/predictive/stand_ins.h"
#include "kernels/cuda/launch/span_steps.h"

namespace kvtrie::cuda {

SpanEncoder::SpanEncoder(Queue& queue, const SpanWeights& weights, std::span<const KvSlice> slices)
    : queue_(&queue),
      weights_(&weights),
      share_(CeilDivide(slices.size(), queue.width())),
      frames_(share_ * queue.width()),
      first_own_(size_t{share_} * queue.rank()) {
  const std::vector<FrameJob> jobs = PlanJobs(slices);
  all_.batch = UploadFrames(queue, jobs, weights.own, frames_ - jobs.size()).batch;
  all_.span = weights.tables;
  all_.encoder = weights.encoder;
  UploadTerms(jobs);
  LaunchTurns(queue, all_, frames_);
  TakeScratch();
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
  jobs.reserve(slices.size());
  for (const KvSlice& slice : slices) {
    const size_t verbatim = RoundUp(verbatim_bytes(slice.range.size()), Arena::kAlignment);
    const size_t room = verbatim + width * slice.range.size();
    const bool own = jobs.size() >= first_own_ && jobs.size() < first_own_ + share_;
    all_.verbatim_stride = std::max(all_.verbatim_stride, static_cast<uint32_t>(verbatim));
    jobs.push_back({slice, slice.range.end});
    if (own) jobs.back().payload = encoded_.rooms.emplace_back(queue_->Take<uint8_t>(room), room);
  }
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

  // Three pieces each serve two stages that never overlap.
  own_.sum_stride = widest;
  own_.sums = queue.Take<int32_t>(std::max(own_rows() * std::max(widest, predictive::kHiddenUnits), residuals));
  own_.symbols = queue.Take<int16_t>(std::max(own_plans * widest, residuals));
  all_.residuals = reinterpret_cast<uint16_t*>(own_.symbols);
  for (size_t streams = 1; streams <= predictive::kMaxStreams; ++streams)
    own_.word_stride = std::max(own_.word_stride, 2 * streams * StreamRoom(groups * kBlockTokens, streams, widest));
  own_.transformed = transformed_ =
      queue.Take<float>(std::max(own_plans * all_.encoder.stride, share_ * own_.word_stride / 2));
  own_.words = reinterpret_cast<uint16_t*>(transformed_);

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
  const uint32_t width = weights_->groups[all_.group].tables.own_stride;
  const size_t rows = size_t{frames_} * kBlockTokens;
  if (width == 0) queue_->Clear(out, rows * stride * sizeof(float));
  queue_->Launch(GatherResiduals, ThreadForEachOctet(width, frames_), kBlockThreads, all_);
  queue_->Multiply({all_.residuals, rows, width, matrix, out, stride});
}

void SpanEncoder::LaunchStandIns() {
  using predictive::kSignatureUnits;
  own_.signatures = transformed_;
  LaunchResiduals(weights_->signature, has_others() ? all_.partial : transformed_, kSignatureUnits);
  if (has_others())
    queue_->ReduceScatter(all_.partial, transformed_, own_rows() * kSignatureUnits, Collective::Summand::kFloat);
  queue_->Launch(ChooseStandIns, {kBlockTokens / kStandInsAtOnce, share_}, kBlockThreads, own_);
  if (has_others()) queue_->AllGather(all_.ids, own_rows() * sizeof(uint32_t));
}

void SpanEncoder::LaunchTransforms() {
  const size_t stride = all_.encoder.stride;
  queue_->Launch(FillFeatures, WarpForEachRow(frames_), kBlockThreads, all_);
  all_.predicted = own_.sums;
  for (; all_.group < weights_->groups.size(); ++all_.group) {
    const GroupWeights& group = weights_->groups[all_.group];
    float* const summed = transformed_ + all_.group * own_rows() * stride;
    if (!has_others()) all_.partial = summed;
    queue_->Multiply({all_.features, size_t{frames_} * kBlockTokens, all_.feature_stride, group.predictor, own_.sums,
                      group.tables.own_stride});
    LaunchResiduals(group.analysis, all_.partial, stride);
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

void SpanEncoder::Attempt(std::span<const Boost> boosts) {
  Queue& queue = *queue_;
  const uint32_t groups = own_.span.group_count;
  UploadBoosts(boosts);
  queue.Clear(own_.chained, own_rows() * own_.span.chained_stride);
  queue.Launch(ChooseLevels, {1, share_}, kBlockTokens, own_);
  for (own_.group = 0; own_.group < groups; ++own_.group) {
    const GroupWeights& group = weights_->groups[own_.group];
    LaunchChain(queue, own_, group, share_, group.tables.widest);
    queue.Launch(Quantise, ThreadForEachColumn(group.tables.widest, share_), kBlockThreads, own_);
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
