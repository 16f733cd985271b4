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

const Part& PartOf(const Decoding* one) { return one->job->slice.part; }

// The jobs can share batches. Returns why those that are left in `run` were not decoded.
Status DecodeRun(Queue& queue, std::span<Decoding*>& run, const AcceleratorOptions& rank, DeviceProfiles& profiles,
                 Deadline deadline) {
  const CodecSpec& codec = run.front()->job->codec;
  std::shared_ptr<const LoadedProfile> profile;
  if (codec.id == CodecId::kPredictive) {
    Result<std::shared_ptr<const LoadedProfile>> loaded = profiles.Get(codec, Direction::kDecode, queue);
    KVTRIE_RETURN_IF_ERROR(loaded.status());
    profile = *std::move(loaded);
    // If the run takes several batches, each then has few spans, and large products.
    std::ranges::stable_sort(run, {}, PartOf);
    // A span of another pipeline stage has nothing for this rank.
    run = std::ranges::stable_partition(run, [&](const Decoding* one) { return !profile->SpanOf(PartOf(one)).ok(); });
  } else if (!HasPlainKernels(codec, rank.geometry)) {
    return NoKernels();
  }

  const auto launch = [&](Queue& target, size_t count) {
    const std::vector<FrameJob> frames = Stage(target, run.first(count));
    if (!profile) return target.Download(LaunchPlainDecode(target, codec, frames, rank.held), count);
    std::vector<const SpanWeights*> spans(count);
    std::ranges::transform(frames, spans.begin(),
                           [&](const FrameJob& frame) { return *profile->SpanOf(frame.slice.part); });
    return target.Download(LaunchSpanDecode(target, spans, frames), count);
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
    if (one.job->status.ok()) runs[BatchKey(one.job->codec, {})].push_back(&one);
  }
  const Queue::Level level = queue.level();
  for (auto& [key, run] : runs) {
    std::span<Decoding*> left = run;
    const Status failure = DecodeRun(queue, left, rank, profiles, deadline);
    for (Decoding* one : left) one->job->status = failure;
    queue.Rewind(level);
  }
}

}  // namespace kvtrie::cuda
