// What becomes of the frames that a read has verified.
#pragma once

#include <functional>
#include <memory>

#include "client/read/frame_decoder.h"

namespace kvtrie {

struct ArrivedFrame {
  uint32_t path = 0;
  uint64_t segment_id = 0;
  std::shared_ptr<const Codec> codec;
  VerifiedFrame frame;  // It must be kept before any wait.
};

struct Settled {
  uint32_t path = 0;
  uint64_t segment_id = 0;
  Status status;
};

// One serves one fetch from one node. It settles each frame once, inside one of its calls.
class Loader {
 public:
  using Settle = std::function<void(const Settled&)>;

  Loader() = default;
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  virtual ~Loader() = default;

  // It may move from `arrival`.
  virtual Task<> Load(ArrivedFrame& arrival, const Settle& settle) = 0;
  virtual Task<> Finish(const Settle& settle) = 0;
};

// The decoder outlives the loader.
using LoaderMaker = std::function<std::unique_ptr<Loader>(const FrameDecoder&)>;

// Decodes into the host's memory, on the codec threads. All must outlive the loaders.
LoaderMaker HostLoaders(const PipelineContext& context, const KeyChain& keys, const KvView& destination);

}  // namespace kvtrie
