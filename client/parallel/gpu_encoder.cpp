#include "client/parallel/gpu_encoder.h"

#include "client/core/scratch_kv.h"
#include "common/frame/checksum.h"
#include "kernels/codecs/raw/raw.h"

namespace kvtrie {

// The first has about as many frames of each span as a lane of the default size takes at once.
uint64_t GpuEncoder::batch_bytes() const {
  return usual().codec->id() == CodecId::kPredictive ? 160 * kMiB : 16 * kMiB;
}

std::vector<BatchEncoder::Filled> GpuEncoder::TryEncode(std::span<const FrameOrder> orders, Deadline deadline) {
  Part layers = {kMaxLayers, 0};
  for (const FrameOrder& order : orders)
    layers = {std::min(layers.layer_begin, order.part.layer_begin), std::max(layers.layer_end, order.part.layer_end)};
  if (const Status ready = work_->Await(layers, deadline); !ready.ok()) return {orders.size(), ready};

  std::vector<Filled> filled;
  while (filled.size() < orders.size()) {
    const std::span<const FrameOrder> rest = orders.subspan(filled.size());
    const auto other =
        std::ranges::find_if(rest, [&](const FrameOrder& order) { return order.encoder != rest[0].encoder; });
    std::ranges::move(EncodeAlike({rest.begin(), other}, deadline), std::back_inserter(filled));
  }
  return filled;
}

GpuEncoder::Jobs GpuEncoder::Begin(std::span<const FrameOrder> orders) const {
  Jobs begun;
  for (const FrameOrder& order : orders) {
    const auto& unknown = begun.unknown_ids.emplace_back(PlaceholdersIn(*order.keys, order.range));
    const KvSlice slice = {context().geometry, kv_, order.part, order.range, order.keys->tokens(), unknown};
    begun.jobs.push_back({.slice = slice,
                          .out = order.encoder->Begin(*order.keys, slice),
                          .urgency = order.urgent ? Urgency::kUrgent : Urgency::kUsual,
                          .seal_bytes = sizeof(Checksum)});
  }
  return begun;
}

BatchEncoder::Filled GpuEncoder::End(const FrameOrder& order, EncodeJob job) {
  KVTRIE_RETURN_IF_ERROR(job.status);
  return One(order.part, job.pinned.owner ? order.encoder->End(std::move(job.pinned), order.range)
                                          : order.encoder->End(std::move(job.out), order.range));
}

std::vector<BatchEncoder::Filled> GpuEncoder::EncodeAlike(std::span<const FrameOrder> orders, Deadline deadline) {
  Jobs begun = Begin(orders);
  work_->accelerator().Encode(orders.front().encoder->codec->spec(), begun.jobs, deadline);
  std::vector<Filled> filled;
  filled.reserve(orders.size());
  for (EncodeJob& job : begun.jobs) {
    const FrameOrder& order = orders[filled.size()];
    const bool unfit = job.status.code() == Code::kExhausted;
    filled.push_back(unfit ? EncodeOnHost(order, job.slice, deadline) : End(order, std::move(job)));
  }
  return filled;
}

BatchEncoder::Filled GpuEncoder::EncodeOnHost(const FrameOrder& order, KvSlice slice, Deadline deadline) {
  Filled filled = std::vector<Made>();
  KVTRIE_RETURN_IF_ERROR(OnHost(slice, deadline, [&](const KvSlice& copy) {
    filled = One(order.part, order.encoder->Encode(*order.keys, copy));
  }));
  return filled;
}

Status GpuEncoder::OnHost(KvSlice slice, Deadline deadline, const SliceUser& use) {
  KVTRIE_RETURN_IF_ERROR(work_->Await(slice.part, deadline));
  const RawCodec raw;
  std::array copy = {EncodeJob{slice}};
  work_->accelerator().Encode(raw.spec(), copy, deadline);
  KVTRIE_RETURN_IF_ERROR(copy[0].status);
  const ScratchKv scratch(*context().geometry, slice.part, slice.range);
  slice.view = &scratch.view();
  KVTRIE_RETURN_IF_ERROR(raw.Decode(copy[0].out, slice, slice.range.end));
  context().counters->host_frames->Increment();
  use(slice);
  return {};
}

}  // namespace kvtrie
