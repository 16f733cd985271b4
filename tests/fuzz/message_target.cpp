// The packets of a direct connection, from a peer that may send anything, and those of lookups.
#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"
#include "common/transport/client_connection.h"
#include "services/rpc/direct_session.h"
#include "tests/fuzz/target.h"
#include "tests/support/blocking.h"
#include "tests/support/made_up_blocks.h"

namespace kvtrie::test {
namespace {

// It gives its script in small pieces, and then ends.
class ScriptedStream final : public ByteStream {
 public:
  explicit ScriptedStream(ByteSpan script) : rest_(script) {}

  Result<size_t> Write(std::span<const ByteSpan> pieces) override {
    size_t bytes = 0;
    for (const ByteSpan piece : pieces) bytes += piece.size();
    return bytes;
  }

  // Each read waits a turn of the loop, in which the calls' own tasks run.
  Result<size_t> Read(std::span<uint8_t> into) override {
    paused_ = !paused_;
    if (paused_) {
      EventLoop::Current()->Post([this, alive = std::weak_ptr(alive_)] {
        if (alive.lock()) Ready();
      });
      return size_t{0};
    }
    if (rest_.empty()) return Error(Code::kUnavailable, "the script is over");
    const size_t bytes = std::min({into.size(), rest_.size(), size_t{50}});
    std::ranges::copy(rest_.first(bytes), into.begin());
    rest_ = rest_.subspan(bytes);
    return bytes;
  }

  [[nodiscard]] size_t write_bytes() const override { return kMiB; }
  [[nodiscard]] std::string name() const override { return "script"; }

 private:
  ByteSpan rest_;
  bool paused_ = false;
  std::shared_ptr<int> alive_ = std::make_shared<int>();
};

Task<> ServeScript(DataPlane& data, DirectSession::Terms terms, ByteSpan script) {
  const auto connection = std::make_shared<Connection>(std::make_unique<ScriptedStream>(script));
  const auto session = std::make_shared<DirectSession>(data, connection, std::move(terms), v1::TRAFFIC_WRITE);
  const Status ending = co_await session->Run();
  connection->Close(ending);
}

Task<> FetchScripted(ByteSpan script, TaskGroup& tasks, Status& ending) {
  const auto client = std::make_shared<ClientConnection>(
      std::make_shared<Connection>(std::make_unique<ScriptedStream>(script)), "node");
  const std::shared_ptr<void> running(nullptr, [client, hold = tasks.Hold()](void* /*same*/) {});
  Spawn(*EventLoop::Current(), client->Run(), running);
  const Transport::FrameSink sink = {[](FetchedFrame& /*frame*/) -> Task<Status> { co_return Status(); }};
  const v1::FetchRequest request;
  const std::stop_token never;
  bool heard = false;
  ending = co_await client->Fetch(request, sink, Soon(), never, heard);
}

// An input is a lookup, a script for a fresh node that the lookup then asks, and an answer for a client.
class MessageTarget final : public FuzzTarget {
 public:
  MessageTarget() {
    for (const uint64_t write_id : {0U, 7U}) AddCalls(write_id);
    v1::LookupResponse response;
    AddToWire(BlockMatch{16, 1, false, {{20, {}}}}, response);
    v1::Member& member = *response.mutable_view()->add_members();
    member.set_name("node");
    member.set_address("127.0.0.1:1");
    member.set_weight(1);
    response.mutable_view()->set_replicas(1);
    response.mutable_view()->set_cluster("kvtrie");
    Bytes script;
    AppendSized(script, AsBytes(response.SerializeAsString()));
    v1::Label frame = LabelOf(v1::Label::KIND_FRAME);
    frame.mutable_frame()->set_size(21);
    Say(script, 1, frame, "a frame in ");
    Say(script, 1, LabelOf(v1::Label::KIND_DATA), "two pieces");
    Say(script, 1, LabelOf(v1::Label::KIND_END), "");
    AddSeed({kToClient}, script);
  }

  bool Run(ByteSpan input) override {
    FieldReader reader(input);
    const bool to_client = reader.Read<uint8_t>() == kToClient;
    const Bytes lookup = TakeSized(reader);
    return to_client ? ReadAsClient(reader.rest(), lookup) : Serve(reader.rest(), lookup);
  }

 private:
  static constexpr uint8_t kToClient = 1;

  static void Say(Bytes& script, uint32_t call, const v1::Label& label, std::string_view body) {
    const std::string head = label.SerializeAsString();
    AppendField(script, PacketHeader{call, static_cast<uint32_t>(head.size()), static_cast<uint32_t>(body.size())});
    AppendBytes(script, AsBytes(head));
    AppendBytes(script, AsBytes(body));
  }

  static v1::Label First(v1::Label::Kind kind) {
    v1::Label label = LabelOf(kind);
    label.set_microseconds(60'000'000);
    return label;
  }

  // A segment of two parts, one that extends it, and a fetch of both.
  void AddCalls(uint64_t write_id) {
    const BlockPath whole = MadeUpPath(1, 0);
    const BlockPath path = whole.CutAt(40, whole.slots[2]);
    v1::LookupRequest lookup;
    *lookup.mutable_greeting() = GreetingFor("");
    AddToWire(path, *lookup.mutable_paths());
    lookup.set_lease_milliseconds(100);
    lookup.add_log_probabilities(-3);
    v1::LookupRequest::Strand& cache_group = *lookup.add_strands();
    cache_group.set_paths(1);
    cache_group.set_tokens(40);
    if (write_id != 0) lookup.add_pins(5);
    Bytes script;
    AppendSized(script, AsBytes(lookup.SerializeAsString()));

    v1::PutRequest opening;
    opening.mutable_terms()->set_write_id(write_id);
    opening.mutable_terms()->set_hand_off(write_id != 0);
    opening.mutable_terms()->mutable_model()->set_name("toy");
    ToWire({path.CutAt(16, path.slots[0]), 0, path.anchor, {0, 2, 0, 1}}, *opening.add_opens());
    ToWire({path, 16, path.slots[0], {0, 2, 0, 1}}, *opening.add_opens());
    Say(script, 1, First(v1::Label::KIND_PUT), opening.SerializeAsString());
    for (uint32_t frame = 0; frame < 4; ++frame) {
      v1::Label label = LabelOf(v1::Label::KIND_DATA);
      v1::FrameStart& start = *label.mutable_put()->mutable_frame();
      start.set_segment(frame / 2);
      start.set_size(5);
      ToWire(Part{frame % 2, frame % 2 + 1, 0, 1}, *start.mutable_part());
      Say(script, 1, label, "frame");
    }
    Say(script, 1, LabelOf(v1::Label::KIND_CLOSE), "");
    v1::FetchRequest fetch;
    *fetch.mutable_paths() = lookup.paths();
    fetch.set_arriving(write_id != 0);
    ToWire(Part{0, 1, 0, 1}, *fetch.add_share());
    fetch.set_window_bytes(1);
    Say(script, 2, First(v1::Label::KIND_FETCH), fetch.SerializeAsString());
    v1::Label credit = LabelOf(v1::Label::KIND_CREDIT);
    credit.set_size(100);
    Say(script, 2, credit, "");
    Say(script, 2, LabelOf(v1::Label::KIND_CANCEL), "");
    AddSeed({0}, script);
  }

  bool Serve(ByteSpan script, ByteSpan lookup) {
    const std::unique_ptr<CacheStore> store = Must(CacheStore::Open(settings_, metrics_));
    MembershipView membership_view(settings_, nullptr, *store, metrics_);
    DataPlane data(*store, membership_view, metrics_);
    TaskGroup fetches;
    RunOnLoop(ServeScript(data, {authenticator_.get(), {}, std::chrono::seconds(1), &metrics_, &fetches}, script));
    fetches.Wait();
    v1::LookupRequest request;
    v1::LookupResponse response;
    if (!ParseBody(lookup, request).ok() || !data.Lookup(PatientCaller(), request, response).ok()) return false;
    const auto matches = Must(FromWire(response, Must(FromWire(request.paths())).size()));
    return !matches.empty() && matches[0].end > 0;
  }

  static bool ReadAsClient(ByteSpan script, ByteSpan lookup) {
    Status ending;
    TaskGroup tasks;
    RunOnLoop(FetchScripted(script, tasks, ending));
    tasks.Wait();
    v1::LookupResponse response;
    if (!ParseBody(lookup, response).ok()) return false;
    const Result<View> view = FromWire(response.view());
    if (view.ok()) Require(view->Owners({}).size() <= view->members().size(), "a block's owners are members");
    return FromWire(response, static_cast<size_t>(response.ends_size())).ok() && view.ok() && ending.ok();
  }

  const NodeSettings settings_ = {.memory_bytes = kMinMemoryBytes, .allow_anonymous = true};
  prometheus::Registry registry_;
  NodeMetrics metrics_{registry_};
  const std::unique_ptr<Authenticator> authenticator_ = Must(Authenticator::Open(settings_, metrics_));
};

}  // namespace

void AddMessageTarget(FuzzTargets& targets) {
  targets["message"] = [] { return std::make_unique<MessageTarget>(); };
}

}  // namespace kvtrie::test
