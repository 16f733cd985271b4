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
        alone_(threads.max_threads() == 1),
        window_(threads, ThreadPool::Urgency::kUrgent, decoder.deadline()) {}

  void Load(ArrivedFrame arrival, const Settle& settle) override {
    // Handing a frame to another thread takes a copy of it, and raw decodes by one copy.
    if (alone_ || arrival.codec->id() == CodecId::kRaw) {
      settle(Decode(arrival));
      return;
    }
    while (window_.full()) settle(window_.Pop());
    arrival.frame.Keep();
    const size_t bytes = arrival.frame.payload().size();
    window_.Push(bytes, [this, kept = std::move(arrival)] { return Decode(kept); });
  }

  void Finish(const Settle& settle) override {
    while (!window_.empty()) settle(window_.Pop());
  }

 private:
  [[nodiscard]] Settled Decode(const ArrivedFrame& arrival) const {
    return {arrival.path, arrival.segment_id, decoder_->Decode(*arrival.codec, arrival.frame, *keys_, *destination_)};
  }

  const FrameDecoder* decoder_;
  const KeyChain* keys_;
  const KvView* destination_;
  bool alone_;
  TaskWindow<Settled> window_;  // Last, since its tasks use the rest.
};

}  // namespace

LoaderMaker HostLoaders(const PipelineContext& context, const KeyChain& keys, const KvView& destination) {
  return [&](const FrameDecoder& decoder) {
    return std::make_unique<HostLoader>(*context.codec_threads, decoder, keys, destination);
  };
}

}  // namespace kvtrie
