#include "client/lookup/node_client.h"

#include <algorithm>
#include <utility>

#include "common/cluster/greeting.h"

namespace kvtrie {
namespace {

constexpr auto kRefusalLasts = std::chrono::milliseconds(50);
constexpr auto kOutrunLasts = std::chrono::seconds(1);
constexpr auto kSlownessLasts = std::chrono::seconds(10);
constexpr Clock::duration kEarliestHedge = std::chrono::milliseconds(50);
constexpr Clock::duration kLatestHedge = std::chrono::seconds(1);

}  // namespace

void NodeClient::Lookup(const v1::LookupRequest& request, LookupDone done) {
  {
    const MutexLock lock(mutex_);
    if (unanswered_++ == 0) quiet_since_ = Clock::now();
  }
  channel_->Start<v1::LookupResponse>(
      request, After(timeout_),
      [self = shared_from_this(), done = std::move(done), due = After(grace())](Result<v1::LookupResponse> answer) {
        {
          const MutexLock lock(self->mutex_);
          --self->unanswered_;
          if (answer.ok()) {
            self->quiet_since_ = Clock::now();
            self->refusing_until_ = {};
            self->silent_ = false;
            if (Passed(due)) self->slow_until_ = After(kSlownessLasts);
          }
        }
        self->NoteFailure(answer.status());
        done(std::move(answer));
      });
}

void NodeClient::NoteFailure(const Status& failure) {
  {
    const MutexLock lock(mutex_);
    if (failure.code() == Code::kUnavailable || failure.code() == Code::kIncompatible ||
        failure.code() == Code::kUnauthenticated) {
      refusing_until_ = After(kRefusalLasts);
    }
    if (failure.code() != Code::kDeadlineExceeded) return;
    silent_ = true;
    if (std::exchange(probing_, true)) return;
  }
  Probe();
}

void NodeClient::Probe() {
  v1::LookupRequest request;
  *request.mutable_greeting() = GreetingFor("");
  request.set_purpose(v1::LookupRequest::PURPOSE_PEEK);
  channel_->Start<v1::LookupResponse>(request, After(timeout_),
                                      [weak = weak_from_this()](const Result<v1::LookupResponse>& answer) {
                                        const SharedNode self = weak.lock();
                                        if (!self) return;
                                        if (answer.status().code() == Code::kDeadlineExceeded) {
                                          self->Probe();
                                          return;
                                        }
                                        const MutexLock lock(self->mutex_);
                                        self->silent_ = self->probing_ = false;
                                      });
}

NodeClient::Health NodeClient::health() {
  const MutexLock lock(mutex_);
  if (silent_) return Health::kSilent;
  return Passed(refusing_until_) ? Health::kSound : Health::kRefusing;
}

Clock::time_point NodeClient::quiet_since() {
  const MutexLock lock(mutex_);
  return unanswered_ > 0 ? quiet_since_ : Clock::now();
}

// It rises quickly, so that a link that is merely slow is soon spared the hedges.
void NodeClient::NoteGap(Clock::duration between_frames) {
  const MutexLock lock(mutex_);
  usual_gap_ += (between_frames - usual_gap_) / (between_frames > usual_gap_ ? 2 : 16);
}

Clock::duration NodeClient::hedge_after() {
  const MutexLock lock(mutex_);
  return std::clamp(4 * usual_gap_, kEarliestHedge, kLatestHedge);
}

void NodeClient::NoteOutrun() {
  const MutexLock lock(mutex_);
  outrun_until_ = After(kOutrunLasts);
}

void NodeClient::NoteSlow() {
  const MutexLock lock(mutex_);
  slow_until_ = After(kSlownessLasts);
}

bool NodeClient::slow() {
  const MutexLock lock(mutex_);
  return !Passed(slow_until_) || (unanswered_ > 0 && Passed(quiet_since_ + grace()));
}

bool NodeClient::suspect() {
  if (slow()) return true;
  const MutexLock lock(mutex_);
  return silent_ || !Passed(std::max(refusing_until_, outrun_until_));
}

}  // namespace kvtrie
