// The session's calls for opaque objects.
#include "client/api/checks.h"
#include "client/api/session.h"
#include "client/read/object_read.h"
#include "client/write/object_write.h"
#include "common/base/fork.h"
#include "common/frame/object_frame.h"
#include "common/keys/sha256.h"

namespace kvtrie {
namespace {

Task<Outcome> StoreObject(const PipelineContext& context, ObjectKey key, SaltTag salt_tag, ByteSpan bytes,
                          std::chrono::milliseconds ttl, Deadline deadline, ByteBudget& budget) {
  const LookupOptions options = {.purpose = v1::LookupRequest::PURPOSE_WRITE, .ttl = ttl};
  std::vector<SegmentWrite> objects;
  objects.push_back(PackObject(key, bytes));
  co_return co_await WriteObjects(context, std::move(objects), salt_tag, options, deadline, &budget);
}

Task<Outcome> LoadObject(const PipelineContext& context, ObjectKey key, Deadline deadline, ByteBudget& budget) {
  const Result<ByteBudget::Grant> grant = co_await budget.Take(kObjectPieceBytes, deadline);
  if (!grant.ok()) co_return Outcome{.reason = grant.status()};
  co_return co_await ReadObject(context, key, deadline);
}

template <typename Answer>
Task<> Fulfil(Reporter& reporter, Reporter::Operation operation, Task<Outcome> task, Result<CallQueue::Place> place,
              std::promise<Answer> promise) {
  const Clock::time_point began = Clock::now();
  Result<Outcome> ended = co_await RunIfPlaced(place.status(), std::move(task));
  Outcome outcome = ended.ok() ? *std::move(ended) : Outcome{.reason = ended.status()};
  outcome.seconds = SecondsSince(began);
  reporter.Report(operation, 0, outcome);
  place = CallQueue::Place();
  if constexpr (std::is_same_v<Answer, Status>) {
    promise.set_value(outcome.reason);
  } else {
    promise.set_value(outcome.state.empty() ? Answer(outcome.reason) : Answer(std::move(outcome.state)));
  }
}

}  // namespace

template <typename Answer>
std::future<Answer> Session::StartObjectCall(Operation operation, CallQueue& queue, const Status& checked,
                                             Task<Outcome> task) {
  std::promise<Answer> promise;
  std::future<Answer> future = promise.get_future();
  if (const Status refusal = checked.ok() ? NoteCall() : checked; !refusal.ok()) {
    promise.set_value(refusal);
    return future;
  }
  Result<CallQueue::Place> place = queue.Enter();
  const bool placed = place.ok();
  Launch(placed, Fulfil(reporter_, operation, std::move(task), std::move(place), std::move(promise)));
  return future;
}

ObjectKey Session::KeyOf(const ObjectName& name) const {
  const Digest digest =
      Sha256().Add(AsBytes("kvtrie object 1")).Add(RootFor(name.salt, "")).Add(AsBytes(name.name)).Finish();
  FieldReader halves(digest);
  return {halves.Read<Link>(), halves.Read<Link>()};
}

std::future<Status> Session::PutObject(const ObjectName& name, ByteSpan bytes, std::chrono::milliseconds ttl,
                                       Deadline deadline) {
  return StartObjectCall<Status>(
      Operation::kPutObject, writes_, CheckObject(bytes, ttl),
      StoreObject(context_, KeyOf(name), TagOfSalt(name.salt), bytes, ttl, deadline, writes_.budget()));
}

std::future<Result<Bytes>> Session::GetObject(const ObjectName& name, Deadline deadline) {
  return StartObjectCall<Result<Bytes>>(Operation::kGetObject, reads_, {},
                                        LoadObject(context_, KeyOf(name), deadline, reads_.budget()));
}

}  // namespace kvtrie
