#include "client/write/batch_encoder.h"

namespace kvtrie {

std::vector<BatchEncoder::Filled> BatchEncoder::Encode(std::span<const FrameOrder> orders, Deadline deadline) {
  const FrameEncoder& fallback = context_->fallback;
  std::vector<Filled> filled = TryEncode(orders, deadline);
  std::vector<FrameOrder> refused;
  const auto is_refused = [&](size_t index) {
    return filled[index].status().code() == Code::kInvalidArgument && orders[index].encoder != &fallback;
  };
  for (size_t index = 0; index < orders.size(); ++index) {
    if (is_refused(index)) refused.emplace_back(orders[index]).encoder = &fallback;
  }
  std::vector<Filled> lossless = refused.empty() ? std::vector<Filled>() : TryEncode(refused, deadline);
  auto next = lossless.begin();
  for (size_t index = 0; index < orders.size(); ++index) {
    const bool by_fallback = is_refused(index);
    if (by_fallback) filled[index] = std::move(*next++);
    if (!filled[index].ok()) continue;
    for (const Made& made : *filled[index]) CountFrame(*context_->counters, made.frame, by_fallback);
  }
  return filled;
}

BatchEncoder::Filled BatchEncoder::One(const Part& part, Result<EncodedFrame> frame) {
  if (!frame.ok()) return Invalid(frame.status().message());
  std::vector<Made> made;
  made.push_back({part, *std::move(frame)});
  return made;
}

std::vector<BatchEncoder::Filled> HostEncoder::TryEncode(std::span<const FrameOrder> orders, Deadline /*deadline*/) {
  std::vector<Filled> filled;
  filled.reserve(orders.size());
  for (const FrameOrder& order : orders) {
    const KvSlice slice = {context().geometry, kv_, order.part, order.range, order.keys->tokens()};
    filled.push_back(One(order.part, order.encoder->Encode(*order.keys, slice)));
  }
  return filled;
}

}  // namespace kvtrie
