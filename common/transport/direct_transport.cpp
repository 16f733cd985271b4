#include "common/transport/direct_transport.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "common/transport/connection_pool.h"
#include "common/transport/grpc/grpc_transport.h"

namespace kvtrie {
namespace {

// What a label takes beside a PutRequest.
constexpr size_t kLabelBytes = 32;

// A connection has the credentials that got its ticket, and they may have been replaced since.
bool Outlived(const Status& ending) { return ending.code() == Code::kUnauthenticated; }

// A stream may outlive its transport.
struct Ways {
  Ways(const std::shared_ptr<Channel>& channel, DirectOptions options)
      : direct(channel, std::move(options)), grpc(MakeGrpcTransport(channel)) {}

  ConnectionPool direct;
  std::unique_ptr<Transport> grpc;
};

class DirectPutStream final : public PutStream {
 public:
  DirectPutStream(std::shared_ptr<Ways> ways, std::unique_ptr<Connection> connection, Deadline deadline,
                  Clock::duration timeout)
      : ways_(std::move(ways)), connection_(std::move(connection)), deadline_(deadline), timeout_(timeout) {}

  bool Send(const v1::PutRequest& header, ByteSpan frame) override {
    if (closed_ || !status_.ok()) return false;
    // A node speaks before the close only to refuse.
    if (begun_ && !connection_->pipe().Quiet()) {
      Close();
      return false;
    }
    begun_ = true;
    v1::Label label = LabelOf(v1::Label::KIND_DATA, deadline_);
    if (!frame.empty() && header.ByteSizeLong() <= kMaxHeadBytes - kLabelBytes) {
      *label.mutable_put() = header;
    } else {
      status_ = connection_->Send(LabelOf(v1::Label::KIND_PUT, deadline_), header, NextWait());
    }
    while (status_.ok() && !frame.empty()) {
      const ByteSpan piece = frame.first(std::min(frame.size(), kMaxUploadBytes));
      frame = frame.subspan(piece.size());
      status_ = connection_->Send(std::exchange(label, LabelOf(v1::Label::KIND_DATA)), piece, NextWait());
    }
    return status_.ok();
  }

  void Close() override {
    if (std::exchange(closed_, true) || !status_.ok()) return;
    status_ = connection_->Send(LabelOf(v1::Label::KIND_CLOSE, deadline_), ByteSpan(), NextWait());
  }

  Result<v1::PutResponse> Finish() override {
    Close();
    if (connection_ && status_.ok()) {
      Status ending;
      bool in_step = false;
      const auto read = [&](const v1::Label& label, ByteSpan body) {
        in_step = label.kind() == v1::Label::KIND_END;
        ending = EndingOf(label, body);
        if (ending.ok()) ending = ParseBody(body, response_);
        return false;
      };
      status_ = connection_->Receive(read, NextWait());
      if (status_.ok() && in_step && !Outlived(ending)) ways_->direct.Give(std::move(connection_));
      if (status_.ok()) status_ = ending;
    }
    if (connection_ && (status_.code() == Code::kUnavailable || Outlived(status_))) ways_->direct.DropIdle();
    connection_.reset();
    if (!status_.ok()) return ways_->direct.Blame(status_, deadline_);
    return response_;
  }

 private:
  [[nodiscard]] Wait NextWait() const {
    const Deadline now = Clock::now();
    return {now + std::min(timeout_, deadline_ - now)};
  }

  std::shared_ptr<Ways> ways_;
  std::unique_ptr<Connection> connection_;
  Deadline deadline_;
  Clock::duration timeout_;
  bool begun_ = false;
  bool closed_ = false;
  Status status_;
  v1::PutResponse response_;
};

// One fetch on one connection.
class DirectFetch {
 public:
  DirectFetch(const Transport::FrameSink& sink, Wait wait) : sink_(&sink), wait_(std::move(wait)) {}

  Status Run(Connection& connection, const v1::FetchRequest& request) {
    KVTRIE_RETURN_IF_ERROR(wait_.Check());
    KVTRIE_RETURN_IF_ERROR(connection.Send(LabelOf(v1::Label::KIND_FETCH, wait_.deadline), request, wait_));
    KVTRIE_RETURN_IF_ERROR(
        connection.Receive([this](const v1::Label& label, ByteSpan body) { return Accept(label, body); }, wait_));
    return status_;
  }

  [[nodiscard]] bool heard() const { return heard_; }
  [[nodiscard]] bool ended() const { return ended_; }
  [[nodiscard]] bool refused() const { return refused_; }  // By the sink.

 private:
  bool Accept(const v1::Label& label, ByteSpan body) {
    heard_ = true;
    if (label.kind() != v1::Label::KIND_FRAME) {
      ended_ = label.kind() == v1::Label::KIND_END;
      status_ = EndingOf(label, body);
      return false;
    }
    status_ = wait_.Check();
    if (!status_.ok()) return false;
    status_ = (*sink_)({label.frame().path(), label.frame().segment_id(), label.frame().matched_end(), body});
    refused_ = !status_.ok();
    return !refused_;
  }

  const Transport::FrameSink* sink_;
  Wait wait_;
  Status status_;
  bool heard_ = false;
  bool ended_ = false;
  bool refused_ = false;
};

class DirectTransport final : public Transport {
 public:
  explicit DirectTransport(std::shared_ptr<Ways> ways) : ways_(std::move(ways)) {}

  Status Fetch(const v1::FetchRequest& request, const FrameSink& sink, Deadline deadline,
               const std::stop_token& stop) override {
    if (std::unique_ptr<Connection> connection = ways_->direct.Take({deadline, stop})) {
      DirectFetch fetch(sink, {deadline, stop});
      const Status status = fetch.Run(*connection, request);
      if (fetch.ended() && !Outlived(status)) ways_->direct.Give(std::move(connection));
      // The node may have restarted since the connection was last used.
      const bool stale = !fetch.heard() && status.code() == Code::kUnavailable && !stop.stop_requested();
      if (!stale && !Outlived(status)) return fetch.refused() ? status : ways_->direct.Blame(status, deadline);
      ways_->direct.DropIdle();
    }
    return ways_->grpc->Fetch(request, sink, deadline, stop);
  }

  std::unique_ptr<PutStream> BeginPut(Deadline deadline, Clock::duration timeout) override {
    const Deadline now = Clock::now();
    std::unique_ptr<Connection> connection = ways_->direct.Take({now + std::min(timeout, deadline - now)});
    if (!connection) return ways_->grpc->BeginPut(deadline, timeout);
    return std::make_unique<DirectPutStream>(ways_, std::move(connection), deadline, timeout);
  }

 private:
  std::shared_ptr<Ways> ways_;
};

}  // namespace

std::unique_ptr<Transport> MakeDirectTransport(const std::shared_ptr<Channel>& channel, DirectOptions options) {
  return std::make_unique<DirectTransport>(std::make_shared<Ways>(channel, std::move(options)));
}

}  // namespace kvtrie
