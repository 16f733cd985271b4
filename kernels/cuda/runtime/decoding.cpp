#include "kernels/cuda/runtime/decoding.h"

#include "kernels/cuda/launch/plain.h"
#include "kernels/cuda/launch/span_decoder.h"
#include "kernels/cuda/runtime/batches.h"

namespace kvtrie::cuda {
namespace {

Status StatusOfDecoded(const Report& report) {
  if (report.status == FrameStatus::kOk) return {};
  if (report.status == FrameStatus::kNewer) return {Code::kIncompatible, "the payload is of a later release's format"};
  return Damaged("the payload is not one that a writer of this model gives");
}

// The jobs can share batches. Returns why those that are left in `run` were not decoded.
Status DecodeRun(Queue& queue, std::span<Decoding* const>& run, const AcceleratorOptions& rank,
                 DeviceProfiles& profiles, Deadline deadline) {
  const DecodeJob& first = *run.front()->job;
  std::shared_ptr<const LoadedProfile> profile;
  const SpanWeights* weights = nullptr;
  if (first.codec.id == CodecId::kPredictive) {
    Result<std::shared_ptr<const LoadedProfile>> loaded = profiles.Get(first.codec, Direction::kDecode, queue);
    KVTRIE_RETURN_IF_ERROR(loaded.status());
    profile = *std::move(loaded);
    const Result<const SpanWeights*> span = profile->SpanOf(first.slice.part);
    if (!span.ok()) {  // It has nothing for this rank.
      run = {};
      return {};
    }
    weights = *span;
  } else if (!HasPlainKernels(first.codec, rank.geometry)) {
    return NoKernels();
  }

  const auto launch = [&](Queue& target, size_t count) {
    const std::vector<FrameJob> frames = Stage(target, run.first(count));
    return target.Download(weights != nullptr ? LaunchSpanDecode(target, *weights, frames)
                                              : LaunchPlainDecode(target, first.codec, frames, rank.held),
                           count);
  };
  for (const Queue::Level level = queue.level(); !run.empty(); queue.Rewind(level)) {
    if (Passed(deadline)) return DeadlinePassed();
    const std::span<const Report> reports = launch(queue, std::max<size_t>(MostThatFit(queue, run.size(), launch), 1));
    KVTRIE_RETURN_IF_ERROR(queue.Finish());
    for (size_t index = 0; index < reports.size(); ++index) run[index]->job->status = StatusOfDecoded(reports[index]);
    run = run.subspan(reports.size());
  }
  return {};
}

}  // namespace

void DecodeAll(Queue& queue, std::span<Decoding> decodings, const AcceleratorOptions& rank, DeviceProfiles& profiles,
               Deadline deadline) {
  Runs<Decoding> runs;
  for (Decoding& one : decodings) {
    if (one.job->status.ok()) runs[BatchKey(one.job->codec, one.job->slice.part)].push_back(&one);
  }
  const Queue::Level level = queue.level();
  for (const auto& [key, run] : runs) {
    std::span<Decoding* const> left = run;
    const Status failure = DecodeRun(queue, left, rank, profiles, deadline);
    for (Decoding* one : left) one->job->status = failure;
    queue.Rewind(level);
  }
}

}  // namespace kvtrie::cuda
