#include "tests/support/rig.h"

#include <fstream>

#include "common/transport/direct_transport.h"
#include "common/transport/grpc/grpc_transport.h"
#include "tests/support/blocking.h"
#include "tests/support/ports.h"

namespace kvtrie::test {
namespace {

// It waits for a direct connection, or the first frames would go by gRPC.
std::unique_ptr<Transport> TransportUnder(const Meddling& meddling, const std::shared_ptr<Channel>& channel) {
  if (meddling.transport == TransportChoice::kGrpc) return MakeGrpcTransport(channel);
  return MakeDirectTransport(channel, {meddling.transport, std::chrono::seconds(60)});
}

class MeddlingStream final : public PutStream {
 public:
  MeddlingStream(std::unique_ptr<PutStream> real, std::function<void(Bytes&)> change)
      : real_(std::move(real)), change_(std::move(change)) {}

  void Send(v1::PutRequest header, SharedBytes frame) override {
    Bytes changed(frame.span.begin(), frame.span.end());
    if (!changed.empty()) change_(changed);
    real_->Send(std::move(header), ShareBuffer(std::move(changed)));
  }
  void Close() override { real_->Close(); }
  Progress progress() override { return real_->progress(); }

 private:
  std::unique_ptr<PutStream> real_;
  std::function<void(Bytes&)> change_;
};

class MeddlingTransport final : public Transport {
 public:
  MeddlingTransport(const std::shared_ptr<Channel>& channel, std::shared_ptr<Meddling> meddling)
      : sender_(channel->node()), real_(TransportUnder(*meddling, channel)), meddling_(std::move(meddling)) {}

  // The hooks may block, so it all runs off the event loop.
  Task<Status> Fetch(const v1::FetchRequest& request, const FrameSink& sink, Deadline deadline,
                     const std::stop_token& stop) override {
    if (!meddling_->before_transfer && !meddling_->on_frame && !meddling_->fetched)
      co_return co_await real_->Fetch(request, sink, deadline, stop);
    const auto meddle = [&] { return Meddle(request, sink, deadline, stop); };
    co_return co_await Offload(meddle);
  }

  Task<std::unique_ptr<PutStream>> BeginPut(const PutOptions& options) override {
    if (meddling_->before_transfer) co_await Offload(std::ref(meddling_->before_transfer));
    PutOptions patient = options;
    patient.connect_by = Deadline::max();
    std::unique_ptr<PutStream> stream = co_await real_->BeginPut(patient);
    if (meddling_->sent) stream = std::make_unique<MeddlingStream>(std::move(stream), meddling_->sent);
    co_return stream;
  }

 private:
  Status Meddle(const v1::FetchRequest& request, const FrameSink& sink, Deadline deadline,
                const std::stop_token& stop) {
    if (meddling_->before_transfer) meddling_->before_transfer();
    std::vector<CaughtFrame> frames;
    const auto take = [&](FetchedFrame frame) {
      if (meddling_->on_frame) meddling_->on_frame(sender_);
      if (!meddling_->fetched) return SyncWait(sink.take(frame));
      const ByteSpan bytes = frame.bytes.span;
      frames.push_back({frame.path, frame.segment_id, frame.matched_end, {bytes.begin(), bytes.end()}});
      return Status();
    };
    Status status = FetchBlocking(*real_, request, take, deadline, stop);
    if (meddling_->fetched) meddling_->fetched(frames);
    for (const CaughtFrame& caught : frames) {
      FetchedFrame frame = {caught.path, caught.segment_id, caught.matched_end, ShareBuffer(caught.bytes)};
      KVTRIE_RETURN_IF_ERROR(SyncWait(sink.take(frame)));
    }
    return status;
  }

  Address sender_;
  std::unique_ptr<Transport> real_;
  std::shared_ptr<Meddling> meddling_;
};

}  // namespace

Rig::Rig()
    : settings{.listen = Concat("127.0.0.1:", ReservePort()),
               .data_dirs = {folder.path() / "data"},
               .memory_bytes = 64 * kMiB,
               .disk_bytes = 256 * kMiB} {
  UseModel(std::move(model));
  StartNode();
}

void Rig::UseModel(ToyModel toy) {
  model = std::move(toy);
  // Large enough to travel in several pieces.
  model.SetTensor("padding", {5 * kMiB / 2}, std::vector<uint8_t>(5 * kMiB / 2, 1));
  std::ofstream(folder.path() / "toy.kvprofile") << AsText(SafetensorsOf(model.tensors(), ToyModel::kCheckpoint));
}

void Rig::StartNode() {
  StopNode();
  node = Must(Node::Start(settings));
  settings.listen = node->address().ToString();
}

ClientOptions Rig::Options(Quality quality) {
  return {.address = settings.listen,
          .model = {.weights = ToyModel::kCheckpoint, .geometry = model.geometry()},
          .quality = quality,
          .profile = quality == Quality::kExact ? "" : folder.path() / "toy.kvprofile",
          .leave_last_tokens = false,
          .lookup_timeout = std::chrono::seconds(60),
          .lease = {},  // Their release does not wait, so what is evicted next would depend on timing.
          .log = [this](LogLevel /*level*/, const std::string& line) {
            const std::scoped_lock lock(log_mutex_);
            log_ += line + '\n';
          }};
}

std::unique_ptr<Client> Rig::ConnectRaw() {
  ClientOptions options = Options();
  options.codec = CodecId::kRaw;
  return Must(Client::Connect(options));
}

std::unique_ptr<Client> Rig::ConnectReader(Quality quality, Meddling meddling) {
  ClientOptions options = Options(quality);
  options.profile.clear();
  return Connect(std::move(options), std::move(meddling));
}

std::unique_ptr<Client> Rig::Connect(ClientOptions options, Meddling meddling) {
  const auto wrap = [hooks = std::make_shared<Meddling>(std::move(meddling))](const std::shared_ptr<Channel>& channel) {
    return Result<std::unique_ptr<Transport>>(std::make_unique<MeddlingTransport>(channel, hooks));
  };
  return Must(Client::Connect(std::move(options), wrap));
}

std::shared_ptr<Channel> Rig::Wire() { return std::make_shared<Channel>(node->address(), loop_); }

void Rig::Lose(uint64_t segment_id) {
  v1::ReportDamageRequest report;
  report.set_segment_id(segment_id);
  report.set_undecodable(true);
  Must(Wire()->Ask<v1::ReportDamageResponse>(report, Soon()).get().status());
}

Outcome Rig::Put(Client& client, const std::vector<Token>& tokens) {
  return Put(client, tokens, model.Prefill(tokens));
}

Outcome Rig::Put(Client& client, const std::vector<Token>& tokens, const OwnedKv& kv, Provenance provenance) {
  return Must(client.Put({{{tokens}, kv.view(), provenance}}, Soon()).get().at(0));
}

Loaded Rig::Get(Client& client, const std::vector<Token>& tokens, Layout layout) {
  OwnedKv kv(model.geometry(), static_cast<uint32_t>(tokens.size()), layout);
  const Outcome outcome = Must(client.Get({{{tokens}, kv.view()}}, Soon()).get().at(0));
  return {outcome, std::move(kv)};
}

uint32_t Rig::Stored(Client& client, const std::vector<Token>& tokens) {
  return Must(client.Lookup({{tokens}}, Soon()).get().at(0)).tokens;
}

void Rig::ExpectHit(Client& client, const std::vector<Token>& tokens, uint32_t length) {
  const Loaded hit = Get(client, tokens, Layout::kPaged);
  ASSERT_EQ(hit.tokens, length) << hit.reason.message();
  EXPECT_EQ(hit.reason.ok(), length == tokens.size());
  const OwnedKv truth = model.Prefill(std::span(tokens).first(length));
  if (hit.provenance.quality == Quality::kExact) {
    EXPECT_TRUE(hit.kv.Bits({0, length}) == truth.Bits({0, length}));
  } else {
    EXPECT_LT(LargestError(hit.kv, truth, {0, length}),
              ToyModel::Tolerance(hit.provenance.quality, model.geometry().dtype));
  }
}

std::string Rig::Log() {
  const std::scoped_lock lock(log_mutex_);
  return log_;
}

std::vector<Token> Branch(std::vector<Token> tokens, size_t shared, size_t length, uint32_t seed) {
  std::vector<Token> rest = ToyModel::Text(seed, length - shared);
  if (!rest.empty() && shared < tokens.size() && rest[0] == tokens[shared])
    rest[0] = (rest[0] + 1) % ToyModel::kVocabulary;
  tokens.resize(shared);
  tokens.insert(tokens.end(), rest.begin(), rest.end());
  return tokens;
}

}  // namespace kvtrie::test
