// Frames past their checksum, as a real client gets them from a node that may send anything.
#include <fstream>
#include <mutex>

#include "client/api/client.h"
#include "client/extensions/near_duplicates/similarity_record.h"
#include "common/frame/checksum.h"
#include "common/frame/frame.h"
#include "common/keys/sha256.h"
#include "common/transport/grpc/grpc_transport.h"
#include "services/rpc/node.h"
#include "tests/fuzz/target.h"
#include "tests/support/blocking.h"
#include "tests/support/checks.h"
#include "tests/support/edited.h"
#include "tests/support/folder.h"
#include "tests/support/safetensors.h"
#include "tests/support/toy_model.h"
#include "tests/support/waiting.h"

namespace kvtrie::test {
namespace {

// The answers to a client's fetches, in order. Each frame is a Place and its bytes up to the checksum.
struct FetchScript {
  struct Place {
    uint8_t fetch = 0;
    uint8_t path = 0;
    uint16_t segment = 0;
    uint16_t matched_end = 0;
  };

  std::mutex mutex;
  Bytes bytes;
  uint8_t fetches = 0;
  bool recording = true;

  void Begin(ByteSpan input) {
    const std::scoped_lock lock(mutex);
    bytes.assign(input.begin(), input.end());
    fetches = 0;
  }
};

class ScriptedTransport final : public Transport {
 public:
  ScriptedTransport(const std::shared_ptr<Channel>& channel, FetchScript& script)
      : real_(MakeGrpcTransport(channel)), script_(&script) {}

  Task<Status> Fetch(const v1::FetchRequest& request, const FrameSink& sink, Deadline deadline,
                     const std::stop_token& stop) override {
    const auto run = [&] { return Run(request, sink, deadline, stop); };
    co_return co_await Offload(run);
  }

  Task<std::unique_ptr<PutStream>> BeginPut(const PutOptions& options) override { return real_->BeginPut(options); }

 private:
  Status Run(const v1::FetchRequest& request, const FrameSink& sink, Deadline deadline, const std::stop_token& stop) {
    std::unique_lock lock(script_->mutex);
    const uint8_t number = script_->fetches++;
    const Bytes script = script_->bytes;
    lock.unlock();
    if (!script_->recording) return Play(script, number, sink);
    const auto record = [&](FetchedFrame frame) {
      lock.lock();
      AppendField(script_->bytes,
                  FetchScript::Place{number, static_cast<uint8_t>(frame.path), static_cast<uint16_t>(frame.segment_id),
                                     static_cast<uint16_t>(frame.matched_end)});
      AppendSized(script_->bytes, frame.bytes.span.first(frame.bytes.span.size() - sizeof(Checksum)));
      lock.unlock();
      return SyncWait(sink.take(frame));
    };
    return FetchBlocking(*real_, request, record, deadline, stop);
  }

  static Status Play(ByteSpan script, uint8_t number, const FrameSink& sink) {
    for (FieldReader reader(script); !AtEnd(reader);) {
      const auto place = reader.Read<FetchScript::Place>();
      Bytes frame = TakeSized(reader);
      if (place.fetch != number) continue;
      SealFrame(frame);
      frame.shrink_to_fit();
      FetchedFrame fetched = {place.path, place.segment, place.matched_end, {frame}};
      KVTRIE_RETURN_IF_ERROR(SyncWait(sink.take(fetched)));
    }
    return {};
  }

  std::unique_ptr<Transport> real_;
  FetchScript* script_;
};

class FrameTarget final : public FuzzTarget {
 public:
  FrameTarget() {
    model_.Forget();
    model_.ModelFirstToken();
    std::ofstream(folder_.path() / "profile") << AsText(SafetensorsOf(model_.tensors(), ToyModel::kCheckpoint));
    ClientOptions options = {.address = node_->address().ToString(),
                             .model = {.weights = ToyModel::kCheckpoint, .geometry = model_.geometry()},
                             .leave_last_tokens = false,
                             .lookup_timeout = std::chrono::seconds(60),
                             .lease = {},
                             .threads = 1,
                             .log = [](LogLevel /*level*/, const std::string& /*line*/) {}};
    const std::vector<Token> text = ToyModel::Text(1, 96);
    const auto first = [&text](ptrdiff_t count) { return std::vector(text.begin(), text.begin() + count); };
    AddRead(options, {first(2), first(4)});
    options.rank = {.layers = {1, 2}};
    AddRead(options, {}, first(4));
    options.rank = {};
    options.quality = Quality::kHigh;
    options.profile = folder_.path() / "profile";
    options.near_duplicates = true;
    AddRead(options, {text, Edited(text, 1, 1, 2)});
    options = {options.address, {.weights = "state", .geometry = {.recurrent = true}, .state_format = "bytes"}};
    options.log = [](LogLevel /*level*/, const std::string& /*line*/) {};
    AddRead(options, {first(20)});
    script_.recording = false;

    const KeyChain keys = Must(KeyChain::Make({}, text));
    const SegmentWrite record = near::PackSimilarityRecord(keys, {BlockPath::To(keys, 96), 0, keys.At(0)}).front();
    AddSeed({kSimilarityRecord}, record.pieces.front().make());
  }

  bool Run(ByteSpan input) override {
    FieldReader reader(input);
    const auto choice = reader.Read<uint8_t>();
    if (choice == kSimilarityRecord)
      return near::SimilarityRecord::Parse(reader.rest(),
                                           FieldReader(Sha256().Add(reader.rest()).Finish()).Read<Link>())
          .ok();
    const Read& read = reads_[choice % reads_.size()];
    script_.Begin(reader.rest());
    return Get(read).tokens == read.tokens.size();
  }

 private:
  static constexpr uint8_t kSimilarityRecord = 0xFF;

  struct Read {
    std::unique_ptr<Client> client;
    Geometry held;
    std::vector<Token> tokens;
    Findings found;
  };

  // Stores the prompts, and records the fetches of the last.
  void AddRead(const ClientOptions& options, const std::vector<std::vector<Token>>& prompts,
               const std::vector<Token>& tokens = {}) {
    const auto scripted = [this](const std::shared_ptr<Channel>& channel) {
      return Result<std::unique_ptr<Transport>>(std::make_unique<ScriptedTransport>(channel, script_));
    };
    Read read = {Must(Client::Connect(options, scripted)), options.model.geometry,
                 prompts.empty() ? tokens : prompts.back()};
    if (!options.rank.layers.empty()) read.held.layers = {read.held.layers[1], read.held.layers[2]};
    for (const std::vector<Token>& prompt : prompts) {
      const bool state = read.held.recurrent;
      const OwnedKv kv = state ? OwnedKv(read.held, static_cast<uint32_t>(prompt.size())) : model_.Prefill(prompt);
      const PutRequest put = {.prompt = {prompt}, .kv = kv.view(), .state = AsBytes(state ? "a state" : "")};
      Must(Must(read.client->Put({put}, Soon()).get()[0]).reason);
    }
    read.found = Must(read.client->Lookup({{read.tokens}}, Soon()).get()[0]).found;
    script_.Begin({});
    Must(Get(read).reason);
    AddSeed({static_cast<uint8_t>(reads_.size())}, script_.bytes);
    reads_.push_back(std::move(read));
  }

  static Outcome Get(const Read& read) {
    const OwnedKv kv(read.held, static_cast<uint32_t>(read.tokens.size()));
    Outcome outcome = Must(read.client->Get({{{read.tokens}, kv.view(), read.found}}, Soon()).get()[0]);
    Require(outcome.tokens <= read.tokens.size(), "a hit is no longer than its prompt");
    Require(outcome.reason.ok() == (outcome.tokens == read.tokens.size()), "a short hit has a reason");
    return outcome;
  }

  const TemporaryFolder folder_;
  ToyModel model_;
  const std::unique_ptr<Node> node_ = Must(Node::Start({.listen = "127.0.0.1:0", .memory_bytes = 16 * kMiB}));
  FetchScript script_;
  std::vector<Read> reads_;
};

}  // namespace

void AddFrameTarget(FuzzTargets& targets) {
  targets["frame"] = [] { return std::make_unique<FrameTarget>(); };
}

}  // namespace kvtrie::test
