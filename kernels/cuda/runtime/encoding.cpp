#include "kernels/cuda/runtime/encoding.h"

#include "common/base/copy.h"
#include "kernels/backends/kv_rows.h"
#include "kernels/backends/scalar/scalar_backend.h"
#include "kernels/codecs/predictive/costs.h"
#include "kernels/codecs/predictive/first_token.h"
#include "kernels/codecs/predictive/guard.h"
#include "kernels/codecs/predictive/predictive.h"
#include "kernels/cuda/launch/plain.h"
#include "kernels/cuda/launch/span_encoder.h"
#include "kernels/cuda/runtime/batches.h"

namespace kvtrie::cuda {
namespace {

std::vector<KvSlice> SlicesOf(std::span<EncodeJob* const> jobs) {
  std::vector<KvSlice> slices(jobs.size());
  std::ranges::transform(jobs, slices.begin(), &EncodeJob::slice);
  return slices;
}

// Attempts each frame until its guard accepts or refuses it. The last boost of those that it accepts is left.
std::vector<Boost> Refine(Queue& queue, SpanEncoder& encoder, std::span<EncodeJob* const> own, uint32_t groups) {
  using predictive::Guard;
  std::vector<Guard> guards(own.size());
  std::vector<Boost> accepted(own.size());
  std::vector<Boost> boosts(own.size(), {1, 0});
  while (std::ranges::any_of(boosts, [](Boost boost) { return boost.factor != 0; })) {
    encoder.Attempt(boosts);
    if (!queue.Finish().ok()) break;
    for (size_t index = 0; index < own.size(); ++index) {
      if (boosts[index].factor == 0) continue;
      const Findings& found = encoder.findings(index);
      const bool hopeless = !encoder.finite(index) ||
                            found.exact_rows > predictive::MostExactRows(groups, own[index]->slice.range.size());
      const Guard::Verdict verdict =
          hopeless ? Guard::Verdict::kRefuse
                   : guards[index].Judge(predictive::Excess::Of(found.error, found.shared_error, found.allowed));
      if (verdict == Guard::Verdict::kAccept) accepted[index] = boosts[index];
      boosts[index] = verdict == Guard::Verdict::kRefine ? Boost{guards[index].boost(), guards[index].lift()} : Boost();
    }
  }
  return accepted;
}

// Brings what an encoder leaves to the host: into the pool's buffers, or else through the lane's pinned staging. Only
// the bytes that a payload has are copied.
class Collector {
 public:
  Collector(Queue& queue, Encoded encoded) : queue_(&queue), encoded_(std::move(encoded)) {
    reports_ = queue.TakePinned<Report>(encoded_.rooms.size());
    for (const std::span<uint8_t> room : encoded_.rooms) staged_.push_back(queue.TakePinned<uint8_t>(room.size()));
  }

  void Collect(std::span<EncodeJob* const> jobs, FramePool* pinned) {
    queue_->Copy(reports_, encoded_.reports, jobs.size() * sizeof(Report), cudaMemcpyDeviceToHost);
    if (!queue_->Finish().ok()) return;
    for (size_t index = 0; index < jobs.size(); ++index) {
      if (reports_[index].status != FrameStatus::kOk) continue;
      EncodeJob& job = *jobs[index];
      const size_t bytes = reports_[index].size;
      if (pinned != nullptr && job.seal_bytes > 0) job.pinned = pinned->Take(job.out.size() + bytes + job.seal_bytes);
      uint8_t* const to = job.pinned.owner ? &job.pinned.span[job.out.size()] : staged_[index];
      queue_->Copy(to, encoded_.rooms[index].data(), bytes, cudaMemcpyDeviceToHost);
    }
    if (!queue_->Finish().ok()) return;
    for (size_t index = 0; index < jobs.size(); ++index) {
      EncodeJob& job = *jobs[index];
      job.status = reports_[index].status == FrameStatus::kOk ? Status() : Refused();
      if (job.pinned.owner) {
        CopyBytes(job.out, job.pinned.span.data());
      } else if (job.status.ok()) {
        job.out.reserve(job.out.size() + reports_[index].size + kSealBytes);
        AppendBytes(job.out, {staged_[index], reports_[index].size});
      }
    }
  }

 private:
  Queue* queue_;
  Encoded encoded_;
  Report* reports_ = nullptr;
  std::vector<uint8_t*> staged_;
};

}  // namespace

size_t EncodeBatch::MostThatFit(const Queue& queue) const {
  return cuda::MostThatFit(queue, jobs.size(), [this](Queue& rehearsal, size_t count) {
    const std::vector<KvSlice> slices = SlicesOf(jobs.first(count));
    const Collector collector(rehearsal, weights == nullptr ? LaunchPlainEncode(rehearsal, *codec, slices)
                                                            : SpanEncoder(rehearsal, *weights, slices).encoded());
  });
}

std::span<EncodeJob* const> EncodeBatch::Run(Queue& queue) const {
  const std::vector<KvSlice> slices = SlicesOf(jobs);
  if (weights == nullptr) {
    Collector(queue, LaunchPlainEncode(queue, *codec, slices)).Collect(jobs, pinned);
    return jobs;
  }
  SpanEncoder encoder(queue, *weights, slices);
  Collector collector(queue, encoder.encoded());
  const std::span<EncodeJob* const> own = jobs.subspan(std::min(encoder.first_own(), jobs.size()), encoder.own_count());
  encoder.Emit(Refine(queue, encoder, own, weights->tables.group_count));
  std::vector<size_t> starts(own.size());
  std::ranges::transform(own, starts.begin(), [](const EncodeJob* job) { return job->out.size(); });
  collector.Collect(own, pinned);
  const PredictiveCodec on_host(ScalarBackend(), codec->profile, codec->quality);
  for (size_t index = 0; index < own.size(); ++index) {
    EncodeJob& job = *own[index];
    const auto shrink = [&](std::span<uint8_t> frame) {
      return ShrinkFirstToken(*on_host.CodingOf(job.slice.part), job.slice, starts[index], frame);
    };
    if (job.pinned.owner) {
      job.pinned.span = job.pinned.span.subspan(shrink(job.pinned.span));
    } else if (job.out.size() > starts[index]) {
      job.out.erase(job.out.begin(), job.out.begin() + static_cast<ptrdiff_t>(shrink(job.out)));
    }
  }
  return own;
}

}  // namespace kvtrie::cuda
