#include "client/api/writer_codec.h"

#include <algorithm>
#include <utility>

namespace kvtrie {
namespace {

// A reader waits only about a second for a hand-off to be announced.
constexpr Clock::duration kHandOffPatience = std::chrono::milliseconds(250);
constexpr Clock::duration kPutPatience = std::chrono::seconds(10);

}  // namespace

WriterCodec::WriterCodec(const ClientOptions& options, const PipelineContext& context, const Reporter& reporter,
                         std::optional<ProfileFile> own)
    : context_(&context), reporter_(&reporter), has_own_(own.has_value()) {
  if (own || !context.codec->needs_profile) {
    status_ = Use(std::move(own));
    return;
  }
  if (!options.follow_published) return;
  follower_.emplace(
      *context.router, *context.profiles,
      options.published_checkpoint.empty() ? options.checkpoint : options.published_checkpoint,
      [this, &options](std::optional<ProfileFile> file) {
        if (!options.on_published) return Use(std::move(file));
        options.on_published(std::move(file));
        return Status();
      },
      [&reporter](const std::string& message) { reporter.Log(LogLevel::kWarning, message); });
}

Task<std::shared_ptr<const FrameEncoder>> WriterCodec::ForPut(bool is_hand_off, Deadline deadline) {
  if (follower_) {
    const Clock::duration patience = is_hand_off ? kHandOffPatience : kPutPatience;
    co_await follower_->AwaitFirstAnswer(After(std::min(patience, (deadline - Clock::now()) / 2)));
  }
  const MutexLock lock(mutex_);
  if (encoder_) co_return encoder_;
  context_->counters->puts_without_profile->Increment();
  co_return std::shared_ptr<const FrameEncoder>(std::shared_ptr<void>(), &context_->fallback);
}

Status WriterCodec::Use(std::optional<ProfileFile> profile) {
  const PipelineContext& context = *context_;
  std::shared_ptr<const FrameEncoder> encoder;
  if (profile) KVTRIE_RETURN_IF_ERROR(CheckProfile(*profile->profile, context.checkpoint, *context.geometry));
  if (profile || !context.codec->needs_profile) {
    Result<FrameEncoder> made =
        FrameEncoder::Make(context.codec->id, context.quality, context.turbo, profile, *context.backend);
    KVTRIE_RETURN_IF_ERROR(made.status());
    encoder = std::make_shared<const FrameEncoder>(*std::move(made));
  }
  if (follower_) {
    context.counters->profile_changes->Increment();
    reporter_->Log(LogLevel::kInfo, profile ? Concat("KV is stored at the quality ", QualityName(context.quality),
                                                     " with the published profile ", Hex(profile->profile->hash()))
                                            : "the published profile was rolled back");
  }
  const MutexLock lock(mutex_);
  encoder_ = std::move(encoder);
  return {};
}

}  // namespace kvtrie
