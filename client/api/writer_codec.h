#pragma once

#include <memory>
#include <optional>

#include "client/api/reporter.h"
#include "client/core/context.h"
#include "client/publishing/profile_follower.h"

namespace kvtrie {

// What a client's puts code by. A writer that needs a profile and was given none follows the published one, and codes
// by the fallback while it has none. Any thread may call.
class WriterCodec {
 public:
  // All must outlive it.
  WriterCodec(const ClientOptions& options, const PipelineContext& context, const Reporter& reporter,
              std::optional<ProfileFile> own);

  // Fails if no put can be coded.
  [[nodiscard]] const Status& status() const { return status_; }

  [[nodiscard]] bool may_have_profile() const { return has_own_ || follower_; }

  // For one put, which keeps it to its end. The first waits a little to hear what is published.
  Task<std::shared_ptr<const FrameEncoder>> ForPut(bool is_hand_off, Deadline deadline);

  // A profile that does not fit is refused, and changes nothing.
  Status Use(std::optional<ProfileFile> profile);

 private:
  const PipelineContext* context_;
  const Reporter* reporter_;
  const bool has_own_;
  Status status_;
  Mutex mutex_;
  std::shared_ptr<const FrameEncoder> encoder_ KVTRIE_GUARDED_BY(mutex_);  // Null for want of a profile.
  std::optional<ProfileFollower> follower_;
};

}  // namespace kvtrie
