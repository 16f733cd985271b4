#include "client/publishing/profile_follower.h"

#include <algorithm>
#include <utility>

#include "client/publishing/publisher.h"
#include "common/async/signal.h"
#include "common/base/sleep.h"
#include "common/rpc/wire.h"

namespace kvtrie {
namespace {

constexpr auto kLongestDownload = std::chrono::minutes(10);

}  // namespace

Task<> ProfileFollower::AwaitFirstAnswer(Deadline deadline) {
  std::call_once(started_, [this] { thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); }); });
  while (!has_asked_ && !Passed(deadline)) co_await Sleep(std::chrono::milliseconds(1));
}

void ProfileFollower::Run(const std::stop_token& stop) {
  for (std::optional<Code> last; !stop.stop_requested(); SleepUntil(stop, After(kInterval))) {
    const Status status = Follow(stop);
    if (std::exchange(last, status.code()) != status.code() && !status.ok() && !stop.stop_requested())
      warn_(Concat(used_.empty() ? "KV is stored exactly" : "the profile stays as it is", ", because ",
                   status.message()));
    has_asked_ = true;
  }
}

Status ProfileFollower::Follow(const std::stop_token& stop) {
  const Result<std::vector<v1::Publication>> listed =
      ListPublications(*router_, checkpoint_, After(router_->lookup_timeout()));
  if (!listed.ok()) return Error(listed.status().code(), "no node says what is published: ", listed.status().message());
  const auto is_used = [this](const v1::Publication& one) { return one.profile() == used_; };
  const auto own = std::ranges::find_if(*listed, is_used);
  const v1::Publication* const current = CurrentOf(*listed, checkpoint_);
  // A node that lists nothing may only have lost its disk, or not have heard yet.
  if (own != listed->end() && own->rolled_back() && (current == nullptr || !is_used(*current))) {
    used_.clear();
    KVTRIE_RETURN_IF_ERROR(use_(std::nullopt));
  }
  if (current == nullptr)
    return Error(Code::kNotFound, "no profile is published for this checkpoint: run `kvtrie calibrate --publish`");
  if (is_used(*current) || current->profile() == refused_) return {};

  const Result<Digest> hash = DigestFromWire(current->profile());
  Result<ProfileFile> file = hash.ok() ? Fetch(*hash, stop) : hash.status();
  if (!file.ok()) return Error(Code::kUnavailable, "the published profile was not fetched: ", file.status().message());
  const Status used = use_(*std::move(file));
  (used.ok() ? used_ : refused_) = current->profile();
  return used.ok() ? used : Invalid("the published profile ", Hex(*hash), " is refused: ", used.message());
}

Result<ProfileFile> ProfileFollower::Fetch(const Digest& hash, const std::stop_token& stop) {
  Result<ProfileFile> file = Error(Code::kUnavailable, "the client is closing");
  for (const SharedNode& node : NodesInTurn(*router_)) {
    if (file.ok() || stop.stop_requested()) break;
    file = profiles_->Get(hash, node->channel(), After(kLongestDownload), stop);
  }
  return file;
}

}  // namespace kvtrie
