// The messages that UCX and shared memory carry, from a peer that may send anything, and those of lookups.
#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"
#include "services/rpc/direct_session.h"
#include "tests/fuzz/target.h"
#include "tests/support/made_up_blocks.h"

namespace kvtrie::test {
namespace {

// Each message of its script is a head and a body.
class ScriptedPipe final : public Pipe {
 public:
  ScriptedPipe(ByteSpan script, int& failures) : reader_(script), failures_(&failures) {}

  Status Send(ByteSpan head, ByteSpan /*body*/, const Wait& /*wait*/) override {
    v1::Label label;
    Require(label.ParseFromString(std::string(AsText(head))), "a node sends sound labels");
    *failures_ += label.code() != 0 ? 1 : 0;
    return {};
  }

  Status Receive(const Handler& handler, const Wait& /*wait*/) override {
    while (!AtEnd(reader_)) {
      if (const Bytes head = Hurried(TakeSized(reader_)); !handler(head, TakeSized(reader_))) return {};
    }
    return {Code::kUnavailable, "the script is over"};
  }

  bool Quiet() override { return true; }
  [[nodiscard]] std::string lane() const override { return "script"; }

 private:
  // A node rightly waits for a hand-off for as long as its caller asks.
  static Bytes Hurried(Bytes head) {
    v1::Label label;
    if (!label.ParseFromString(std::string(AsText(head))) || label.kind() != v1::Label::KIND_FETCH) return head;
    label.set_microseconds(std::min<uint64_t>(label.microseconds(), 20'000));
    const std::string hurried = label.SerializeAsString();
    return {hurried.begin(), hurried.end()};
  }

  FieldReader reader_;
  int* failures_;
};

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
    Say(script, LabelOf(v1::Label::KIND_FRAME), "a frame in two pieces", 9);
    Say(script, LabelOf(v1::Label::KIND_END), "");
    AddSeed({kToClient}, script);
  }

  bool Run(ByteSpan input) override {
    FieldReader reader(input);
    const bool to_client = reader.Read<uint8_t>() == kToClient;
    const Bytes lookup = TakeSized(reader);
    int failures = 0;
    auto pipe = std::make_unique<ScriptedPipe>(reader.rest(), failures);
    return to_client ? ReadAsClient(std::move(pipe), lookup) : Serve(std::move(pipe), lookup) && failures == 0;
  }

 private:
  static constexpr uint8_t kToClient = 1;

  static void Say(Bytes& script, v1::Label label, std::string_view body, size_t first_piece = SIZE_MAX) {
    label.set_size(body.size());
    label.set_microseconds(1'000'000);
    AppendSized(script, AsBytes(label.SerializeAsString()));
    AppendSized(script, AsBytes(body.substr(0, first_piece)));
    if (first_piece >= body.size()) return;
    AppendSized(script, {});
    AppendSized(script, AsBytes(body.substr(first_piece)));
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
    Say(script, LabelOf(v1::Label::KIND_HELLO), AsText(Secret()));

    v1::PutRequest opening;
    opening.mutable_terms()->set_write_id(write_id);
    opening.mutable_terms()->set_hand_off(write_id != 0);
    opening.mutable_terms()->mutable_model()->set_name("toy");
    ToWire({path.CutAt(16, path.slots[0]), 0, path.anchor, {0, 2, 0, 1}}, *opening.add_opens());
    ToWire({path, 16, path.slots[0], {0, 2, 0, 1}}, *opening.add_opens());
    Say(script, LabelOf(v1::Label::KIND_PUT), opening.SerializeAsString(), 100);
    for (uint32_t frame = 0; frame < 4; ++frame) {
      v1::Label label = LabelOf(v1::Label::KIND_DATA);
      v1::FrameStart& start = *label.mutable_put()->mutable_frame();
      start.set_segment(frame / 2);
      start.set_size(5);
      ToWire(Part{frame % 2, frame % 2 + 1, 0, 1}, *start.mutable_part());
      Say(script, label, "frame");
    }
    Say(script, LabelOf(v1::Label::KIND_CLOSE), "");
    v1::FetchRequest fetch;
    *fetch.mutable_paths() = lookup.paths();
    fetch.set_arriving(write_id != 0);
    ToWire(Part{0, 1, 0, 1}, *fetch.add_share());
    Say(script, LabelOf(v1::Label::KIND_FETCH), fetch.SerializeAsString());
    AddSeed({0}, script);
  }

  bool Serve(std::unique_ptr<Pipe> pipe, ByteSpan lookup) {
    const std::unique_ptr<CacheStore> store = Must(CacheStore::Open(settings_, metrics_));
    MembershipView membership_view(settings_, nullptr, *store, metrics_);
    DataPlane data(*store, membership_view, metrics_);
    static_cast<void>(DirectSession(data, std::move(pipe), {authenticator_.get(), {}, {}, {}, &metrics_}).Run());
    v1::LookupRequest request;
    v1::LookupResponse response;
    if (!ParseBody(lookup, request).ok() || !data.Lookup(PatientCaller(), request, response).ok()) return false;
    const auto matches = Must(FromWire(response, Must(FromWire(request.paths())).size()));
    return !matches.empty() && matches[0].end > 0;
  }

  static bool ReadAsClient(std::unique_ptr<Pipe> pipe, ByteSpan lookup) {
    Status ending = Damaged("the call has no end");
    const auto read = [&ending](const v1::Label& label, ByteSpan body) {
      Require(body.size() == label.size(), "a message is as long as its label says");
      if (label.kind() != v1::Label::KIND_FRAME) ending = EndingOf(label, body);
      return label.kind() == v1::Label::KIND_FRAME;
    };
    static_cast<void>(Connection(std::move(pipe), Connection::Side::kClient).Receive(read, {}));
    v1::LookupResponse response;
    if (!ParseBody(lookup, response).ok()) return false;
    const Result<View> view = FromWire(response.view());
    if (view.ok()) Require(view->Owners({}).size() <= view->members().size(), "a leg's owners are members");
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
