#include "kernels/cuda/runtime/staging.h"

#include "common/base/copy.h"
#include "kernels/backends/scalar/scalar_backend.h"
#include "kernels/codecs/predictive/predictive.h"

namespace kvtrie::cuda {

Decoding ParseJob(DecodeJob& job) {
  Decoding decoding = {&job, {job.slice, job.stop}};
  job.status = {};
  if (job.codec.id != CodecId::kPredictive) return decoding;
  const Result<predictive::Coding> coding =
      PredictiveCodec(ScalarBackend(), job.codec.profile, job.codec.quality).CodingOf(job.slice.part);
  Result<predictive::Outline> outline =
      coding.ok() ? ReadOutline(*coding, job.slice, job.payload) : Damaged(coding.status().message());
  job.status = outline.status();
  if (!outline.ok()) return decoding;
  decoding.frame.levels = std::move(outline->levels);
  decoding.head = std::move(outline->head);
  return decoding;
}

std::vector<FrameJob> Stage(Queue& queue, std::span<Decoding* const> batch) {
  std::vector<FrameJob> frames;
  frames.reserve(batch.size());
  for (const Decoding* one : batch) {
    FrameJob& frame = frames.emplace_back(one->frame);
    const bool is_on_gpu = !frame.payload.empty();
    const Bytes& head = one->head.bytes;
    if (is_on_gpu && head.empty()) continue;
    const auto pin = [&queue](ByteSpan bytes) {
      auto* const pinned = queue.TakePinned<uint8_t>(bytes.size());
      if (queue.live()) CopyPastCache(bytes, pinned);
      return pinned;
    };
    const ByteSpan rest = (is_on_gpu ? frame.payload : one->job->payload).subspan(one->head.replaces);
    frame.payload = {queue.Take<uint8_t>(head.size() + rest.size()), head.size() + rest.size()};
    if (!head.empty()) queue.Copy(frame.payload.data(), pin(head), head.size(), cudaMemcpyHostToDevice);
    queue.Copy(frame.payload.data() + head.size(), is_on_gpu || one->is_pinned ? rest.data() : pin(rest), rest.size(),
               is_on_gpu ? cudaMemcpyDeviceToDevice : cudaMemcpyHostToDevice);
  }
  return frames;
}

}  // namespace kvtrie::cuda
