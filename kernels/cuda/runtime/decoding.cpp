#include "kernels/cuda/runtime/decoding.h"

#include "common/base/copy.h"
#include "kernels/backends/scalar/scalar_backend.h"
#include "kernels/codecs/predictive/first_token.h"
#include "kernels/codecs/predictive/predictive.h"
#include "kernels/cuda/launch/plain.h"
#include "kernels/cuda/launch/span_decoder.h"
#include "kernels/cuda/runtime/batches.h"

namespace kvtrie::cuda {
namespace {

// Brings the payloads that are still on the host to the GPU. Each crosses while the next is being copied to pinned
// memory, if it must be.
std::vector<FrameJob> Stage(Queue& queue, std::span<Decoding* const> batch) {
  std::vector<FrameJob> frames;
  frames.reserve(batch.size());
  for (const Decoding* one : batch) {
    FrameJob& frame = frames.emplace_back(one->frame);
    if (!frame.payload.empty()) continue;
    ByteSpan payload = one->job->payload;
    if (!one->is_pinned) {
      auto* const pinned = queue.TakePinned<uint8_t>(payload.size());
      if (queue.live()) CopyPastCache(payload, pinned);
      payload = {pinned, payload.size()};
    }
    frame.payload = {queue.Take<uint8_t>(payload.size()), payload.size()};
    queue.Copy(frame.payload.data(), payload.data(), payload.size(), cudaMemcpyHostToDevice);
  }
  return frames;
}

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

Decoding ParseJob(DecodeJob& job) {
  Decoding decoding = {&job, {job.slice, job.stop}};
  job.status = {};
  if (job.codec.id != CodecId::kPredictive) return decoding;
  const Result<predictive::Coding> coding =
      PredictiveCodec(ScalarBackend(), job.codec.profile, job.codec.quality).CodingOf(job.slice.part);
  Result<Bytes> expanded =
      coding.ok() ? ExpandFirstToken(*coding, job.slice, job.payload) : Damaged(coding.status().message());
  job.status = expanded.status();
  if (!job.status.ok()) return decoding;
  if (!expanded->empty()) job.payload = job.expanded = *std::move(expanded);
  auto levels = CountLevels(*coding, job.slice, job.payload);
  job.status = levels.status();
  if (levels.ok()) decoding.frame.levels = *std::move(levels);
  return decoding;
}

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
