#include "kernels/cuda/runtime/staging.h"

#include "common/base/copy.h"
#include "kernels/backends/scalar/scalar_backend.h"
#include "kernels/codecs/predictive/first_token.h"
#include "kernels/codecs/predictive/predictive.h"

namespace kvtrie::cuda {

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

}  // namespace kvtrie::cuda
