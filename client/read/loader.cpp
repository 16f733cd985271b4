#include "client/read/loader.h"

#include "client/core/task_window.h"

namespace kvtrie {
namespace {

class HostLoader final : public Loader {
 public:
  HostLoader(ThreadPool& threads, const FrameDecoder& decoder, const KeyChain& keys, const KvView& destination)
      : decoder_(&decoder),
        keys_(&keys),
        destination_(&destination),
        window_(threads, ThreadPool::Urgency::kUrgent, decoder.deadline()) {}

  Task<> Load(ArrivedFrame& arrival, const Settle& settle) override {
    if ((*FindCodec(arrival.codec->id()))->only_copies) {
      settle(Decode(arrival));
      co_return;
    }
    arrival.frame.Keep();
    while (window_.full()) settle(co_await window_.Pop());
    const size_t bytes = arrival.frame.payload().size();
    window_.Push(bytes, [this, kept = std::move(arrival)] { return Decode(kept); });
  }

  Task<> Finish(const Settle& settle) override {
    while (!window_.empty()) settle(co_await window_.Pop());
  }

 private:
  [[nodiscard]] Settled Decode(const ArrivedFrame& arrival) const {
    return {arrival.path, arrival.segment_id, decoder_->Decode(*arrival.codec, arrival.frame, *keys_, *destination_)};
  }

  const FrameDecoder* decoder_;
  const KeyChain* keys_;
  const KvView* destination_;
  TaskWindow<Settled> window_;  // Last, since its tasks use the rest.
};

}  // namespace

LoaderMaker HostLoaders(const PipelineContext& context, const KeyChain& keys, const KvView& destination) {
  return [&](const FrameDecoder& decoder) {
    return std::make_unique<HostLoader>(*context.codec_threads, decoder, keys, destination);
  };
}

}  // namespace kvtrie
