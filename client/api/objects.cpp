// The session's calls for opaque objects.
#include "client/api/session.h"
#include "client/read/object_read.h"
#include "client/write/object_write.h"
#include "common/base/fork.h"
#include "common/frame/object_frame.h"
#include "common/keys/sha256.h"

namespace kvtrie {
namespace {

Task<Status> StoreObject(const PipelineContext& context, ObjectKey key, ByteSpan bytes, std::chrono::milliseconds ttl,
                         Deadline deadline, ByteBudget& budget) {
  if (bytes.empty() || bytes.size() > kMaxObjectBytes)
    co_return Invalid("an object has from 1 to ", kMaxObjectBytes, " bytes, not ", bytes.size());
  if (ttl.count() < 0) co_return Invalid("a time to live cannot be negative");
  const LookupOptions options = {.purpose = v1::LookupRequest::PURPOSE_WRITE, .ttl = ttl};
  std::vector<SegmentWrite> objects;
  objects.push_back(PackObject(key, bytes));
  const Outcome outcome = co_await WriteObjects(context, std::move(objects), options, deadline, &budget);
  co_return outcome.reason;
}

Task<Result<Bytes>> LoadObject(const PipelineContext& context, ObjectKey key, Deadline deadline, ByteBudget& budget) {
  const Result<ByteBudget::Grant> grant = co_await budget.Take(kObjectPieceBytes, deadline);
  KVTRIE_CO_RETURN_IF_ERROR(grant.status());
  Outcome outcome = co_await ReadObject(context, key, deadline);
  if (outcome.state.empty()) co_return outcome.reason;
  co_return std::move(outcome.state);
}

template <typename T>
Task<> Fulfil(Task<T> task, CallQueue::Place place, std::promise<T> promise) {
  std::optional<T> result;
  try {
    result = co_await task;
  } catch (const std::exception& error) {
    result = Error(Code::kExhausted, "the client is out of memory or threads: ", error.what());
  }
  place.reset();
  promise.set_value(*std::move(result));
}

template <typename T>
std::future<T> StartObjectCall(CallQueue& queue, TaskGroup& calls, Task<T> task) {
  std::promise<T> promise;
  std::future<T> future = promise.get_future();
  const Status forked = NoteCall();
  Result<CallQueue::Place> place = forked.ok() ? queue.Enter() : forked;
  if (place.ok()) {
    calls.Spawn(EventLoop::NextShared(), Fulfil(std::move(task), *std::move(place), std::move(promise)));
  } else {
    promise.set_value(place.status());
  }
  return future;
}

}  // namespace

ObjectKey Session::KeyOf(const ObjectName& name) const {
  const Digest digest =
      Sha256().Add(AsBytes("kvtrie object 1")).Add(RootFor(name.salt, "")).Add(AsBytes(name.name)).Finish();
  FieldReader halves(digest);
  return {halves.Read<Link>(), halves.Read<Link>()};
}

std::future<Status> Session::PutObject(const ObjectName& name, ByteSpan bytes, std::chrono::milliseconds ttl,
                                       Deadline deadline) {
  return StartObjectCall(writes_, calls_, StoreObject(context_, KeyOf(name), bytes, ttl, deadline, writes_.budget()));
}

std::future<Result<Bytes>> Session::GetObject(const ObjectName& name, Deadline deadline) {
  return StartObjectCall(reads_, calls_, LoadObject(context_, KeyOf(name), deadline, reads_.budget()));
}

}  // namespace kvtrie
