#include "services/rpc/profile_fetcher.h"

#include <spdlog/spdlog.h>

#include "common/base/random_id.h"
#include "common/base/sleep.h"
#include "common/transport/grpc/profile_transfer.h"
#include "services/rpc/uploads.h"

namespace kvtrie {
namespace {

constexpr auto kLongestFetch = std::chrono::minutes(10);
constexpr auto kLongestPause = std::chrono::minutes(1);

Status Store(CacheStore& store, const Caller& caller, const Digest& hash, ByteSpan bytes) {
  ProfileUpload upload(store, caller);
  v1::PutProfileRequest message;
  message.set_profile(std::string(AsText(hash)));
  message.set_size(bytes.size());
  for (size_t offset = 0; offset < bytes.size(); offset += kPieceBytes) {
    message.set_data(std::string(AsText(bytes.subspan(offset)).substr(0, kPieceBytes)));
    KVTRIE_RETURN_IF_ERROR(upload.Accept(message));
  }
  return upload.Finish();
}

}  // namespace

ProfileFetcher::ProfileFetcher(CacheStore& store, MembershipView& membership_view)
    : store_(&store), membership_view_(&membership_view), thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void ProfileFetcher::Run(const std::stop_token& stop) {
  const Clock::duration usual = membership_view_->probe_interval();
  for (Clock::duration pause = usual; !stop.stop_requested(); SleepUntil(stop, After(pause))) {
    bool failed = false;
    for (const Publications::ProfileOfTenant& wanted : store_->MissingProfiles()) {
      const Status fetched = Fetch(wanted, stop);
      if (!fetched.ok() && pause == 2 * usual)
        spdlog::warn("this node lacks the published profile {}: {}", Hex(wanted.second), fetched.message());
      failed = failed || !fetched.ok();
    }
    pause = failed ? std::min<Clock::duration>(2 * pause, kLongestPause) : usual;
  }
}

// Each node begins at a member of its own choice, so that those that have fetched it serve the rest.
Status ProfileFetcher::Fetch(const Publications::ProfileOfTenant& wanted, const std::stop_token& stop) {
  const MembershipView::ClusterState state = membership_view_->cluster_state();
  const std::vector<Member>& members = state.view->members();
  const Caller caller = {wanted.first, After(kLongestFetch)};
  Status status = Error(Code::kNotFound, "no other node is a member");
  Bytes bytes;
  const auto first = static_cast<uint32_t>(RandomId());
  for (size_t turn = 0; turn < members.size() && state.self && !stop.stop_requested(); ++turn) {
    const size_t index = (first + turn) % members.size();
    if (index == *state.self) continue;
    const std::shared_ptr<Channel> peer = membership_view_->ChannelTo(members[index])->ActingFor(caller.tenant);
    status = FetchProfile(*peer, wanted.second, bytes, caller.deadline, stop);
    if (status.ok()) return Store(*store_, caller, wanted.second, bytes);
  }
  return status;
}

}  // namespace kvtrie
