#pragma once

#include <memory>
#include <stop_token>

#include "client/core/context.h"
#include "common/async/task.h"
#include "common/frame/frame.h"

namespace kvtrie {

// It fails for a codec that this client cannot use. `profile` is the one that the frame names, or null.
Result<std::shared_ptr<const Codec>> CodecOfFrame(const PipelineContext& context, const FrameHeader& header,
                                                  std::shared_ptr<const Profile> profile);

// Turns the frames that one node sends into rows. Any thread may call.
class FrameDecoder {
 public:
  FrameDecoder(const PipelineContext& context, Channel& node, Deadline deadline, std::stop_token stop)
      : context_(&context), node_(&node), deadline_(deadline), stop_(std::move(stop)) {}

  [[nodiscard]] Deadline deadline() const { return deadline_; }
  [[nodiscard]] Channel& node() const { return *node_; }

  // It fetches the frame's profile from the node if need be.
  Task<Result<std::shared_ptr<const Codec>>> CodecFor(VerifiedFrame& frame) const;

  // Writes the client's share of the frame, whose part must lie in the model.
  Status Decode(const Codec& codec, const VerifiedFrame& frame, const KeyChain& keys, const KvView& destination) const;

 private:
  const PipelineContext* context_;
  Channel* node_;
  Deadline deadline_;
  std::stop_token stop_;
};

}  // namespace kvtrie
