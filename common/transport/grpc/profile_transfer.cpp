#include "common/transport/grpc/profile_transfer.h"

#include <condition_variable>
#include <thread>

#include "common/base/sleep.h"
#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"
#include "kvtrie/v1/cache.grpc.pb.h"

namespace kvtrie {
namespace {

constexpr auto kTimeoutPerPiece = std::chrono::seconds(5);

// Cancels a call of which one step takes too long. The blocking API has only the deadline of the whole.
class StallGuard {
 public:
  explicit StallGuard(grpc::ClientContext& call)
      : thread_([this, &call](const std::stop_token& stop) {
          while (!stop.stop_requested()) {
            if (Passed(due_)) call.TryCancel();
            SleepUntil(stop, After(std::chrono::milliseconds(100)));
          }
        }) {}

  template <typename Step>
  auto operator()(const Step& step) {
    due_ = After(kTimeoutPerPiece);
    auto result = step();
    due_ = Deadline::max();
    return result;
  }

 private:
  std::atomic<Deadline> due_ = Deadline::max();
  std::jthread thread_;
};

}  // namespace

Status OfferProfile(Channel& node, const Digest& hash, uint64_t size, const PieceSource& pieces, Deadline deadline,
                    const std::stop_token& stop) {
  v1::LookupRequest question;
  *question.mutable_greeting() = GreetingFor("");
  question.set_purpose(v1::LookupRequest::PURPOSE_PEEK);
  question.set_profile(std::string(AsText(hash)));
  const auto answer = node.Ask<v1::LookupResponse>(question, std::min(deadline, After(kTimeoutPerPiece))).get();
  if (!answer.ok() || answer->has_profile()) return answer.status();

  const Channel::Line line = node.Open();
  grpc::ClientContext context;
  line.Prepare(context, deadline);
  v1::PutProfileResponse response;
  StallGuard guarded(context);
  const auto writer = guarded([&] { return v1::CacheService::NewStub(line.channel)->PutProfile(&context, &response); });
  const std::stop_callback cancel(stop, [&context] { context.TryCancel(); });
  v1::PutProfileRequest message;
  message.set_profile(question.profile());
  message.set_size(size);
  Status source;
  for (uint64_t offset = 0; offset < size; offset += kPieceBytes) {
    const Result<ByteSpan> piece = pieces(offset);
    source = piece.status();
    if (!piece.ok() || !guarded([&] { return WritePieces(*piece, message, *writer); })) break;
  }
  guarded([&] { return writer->WritesDone(); });
  const Status sent = node.Close(line, guarded([&] { return writer->Finish(); }));
  return source.ok() ? sent : source;
}

Status OfferProfile(Channel& node, const Digest& hash, ByteSpan bytes, Deadline deadline) {
  const auto piece_at = [bytes](uint64_t offset) {
    return Result<ByteSpan>(bytes.subspan(offset, std::min(kPieceBytes, bytes.size() - offset)));
  };
  return OfferProfile(node, hash, bytes.size(), piece_at, deadline);
}

Status FetchProfile(Channel& node, const Digest& hash, Bytes& bytes, Deadline deadline, const std::stop_token& stop) {
  bytes.resize(bytes.size() / kPieceBytes * kPieceBytes);
  v1::FetchProfileRequest request;
  request.set_profile(std::string(AsText(hash)));
  request.set_offset(bytes.size());

  const Channel::Line line = node.Open();
  grpc::ClientContext context;
  line.Prepare(context, deadline);
  StallGuard guarded(context);
  const auto reader = guarded([&] { return v1::CacheService::NewStub(line.channel)->FetchProfile(&context, request); });
  const std::stop_callback cancel(stop, [&context] { context.TryCancel(); });
  bool possible = true;
  for (v1::FetchProfileResponse message; guarded([&] { return reader->Read(&message); });) {
    possible = possible && message.size() <= kMaxProfileBytes && bytes.size() + message.data().size() <= message.size();
    if (!possible) {
      context.TryCancel();
      continue;
    }
    bytes.reserve(message.size());
    AppendBytes(bytes, AsBytes(message.data()));
  }
  const Status fetched = node.Close(line, reader->Finish());
  return possible ? fetched : Damaged("the node sent a profile of an impossible size");
}

}  // namespace kvtrie
