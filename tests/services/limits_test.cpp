// The limits that only a C++ or gRPC caller can reach, under caps on memory and CPU time. test_limits.py has the rest.
#include <sys/resource.h>

#include "common/cluster/greeting.h"
#include "common/rpc/wire.h"
#include "services/rpc/data_plane.h"
#include "tests/support/made_up_blocks.h"
#include "tests/support/rig.h"
#include "tests/support/sanitizers.h"

namespace kvtrie::test {
namespace {

class Limits : public Rig {
 protected:
  static constexpr uint64_t kMoreMemory = 256 * kMiB;
  static constexpr rlim_t kMoreSeconds = 20;

  Limits() {
    StopNode();
    getrlimit(RLIMIT_DATA, &memory_);
    getrlimit(RLIMIT_CPU, &time_);
    if (kSanitized) return;
    std::ifstream status("/proc/self/status");
    uint64_t kib = 0;
    for (std::string word; status >> word && (word != "VmData:" || !(status >> kib));) {
    }
    const rlimit memory = {kib * 1024 + kMoreMemory, memory_.rlim_max};
    const rlimit time = {static_cast<rlim_t>(std::clock() / CLOCKS_PER_SEC) + kMoreSeconds, time_.rlim_max};
    EXPECT_EQ(setrlimit(RLIMIT_DATA, &memory) | setrlimit(RLIMIT_CPU, &time), 0);
  }

  void TearDown() override {
    setrlimit(RLIMIT_DATA, &memory_);
    setrlimit(RLIMIT_CPU, &time_);
  }

  Status Lookup(size_t paths, size_t pins = 0, uint64_t first_pin = 1) {
    v1::LookupRequest request;
    *request.mutable_greeting() = GreetingFor("");
    for (uint64_t prompt = 0; prompt < paths; ++prompt) AddToWire(MadeUpPath(prompt, 0), *request.mutable_paths());
    for (uint64_t pin = 0; pin < pins; ++pin) request.add_pins(first_pin + pin);
    v1::LookupResponse response;
    return data.Lookup(PatientCaller(), request, response);
  }

  // A segment of frames of that size, one for each layer and head. Only those of one byte are filled.
  static Status Write(SegmentUpload& upload, uint32_t number, const Part& whole, uint64_t size = 1) {
    const BlockPath path = MadeUpPath(number, 0);
    v1::PutRequest message;
    ToWire({path, 0, path.anchor, whole}, *message.add_opens());
    for (uint32_t part = 0; part < whole.area(); ++part, message.Clear()) {
      const uint32_t layer = part / whole.head_end;
      const uint32_t head = part % whole.head_end;
      ToWire(Part{layer, layer + 1, head, head + 1}, *message.mutable_frame()->mutable_part());
      message.mutable_frame()->set_segment(number);
      message.mutable_frame()->set_size(size);
      message.set_data("x");
      KVTRIE_RETURN_IF_ERROR(SyncWait(upload.Accept(message)));
    }
    return {};
  }

  Status Write(const Part& whole, uint64_t size = 1) { return Write(*data.BeginPut(PatientCaller()), 0, whole, size); }

  Status AnnounceProfile(uint64_t size) {
    v1::PutProfileRequest message;
    message.set_profile(std::string(sizeof(Digest), 'p'));
    message.set_size(size);
    return ProfileUpload(*store, PatientCaller()).Accept(message);
  }

  prometheus::Registry registry;
  NodeMetrics metrics{registry};
  const std::unique_ptr<CacheStore> store = Must(CacheStore::Open({.memory_bytes = 16 * kMiB}, metrics));
  MembershipView membership_view{{}, nullptr, *store, metrics};
  DataPlane data{*store, membership_view, metrics};

 private:
  rlimit memory_{};
  rlimit time_{};
};

TEST_F(Limits, TheCapOnMemoryBites) {
  if (kSanitized) GTEST_SKIP();
  EXPECT_THROW(Bytes(kMaxFrameBytes, 1), std::bad_alloc);
}

TEST_F(Limits, PathsInARequest) {
  Must(Lookup(kMaxPaths));
  EXPECT_TRUE(Fails(Lookup(kMaxPaths + 1), Code::kInvalidArgument, "limit of 4096"));
}

TEST_F(Limits, PinsOnASegment) {
  Must(Write({0, 1, 0, 1}));
  EXPECT_TRUE(Fails(Lookup(1, 1025), Code::kInvalidArgument, "limit of 1024 pins"));
  Must(Lookup(1, 1024));
  EXPECT_TRUE(Fails(Lookup(1, 1, 2000), Code::kExhausted, "limit of 1024 pins"));
}

TEST_F(Limits, LayersHeadsAndPartsOfASegment) {
  EXPECT_TRUE(Fails(Write({0, kMaxLayers + 1, 0, 1}), Code::kInvalidArgument, "512 layers"));
  EXPECT_TRUE(Fails(Write({0, 1, 0, kMaxHeads + 1}), Code::kInvalidArgument, "1024 heads"));
  EXPECT_TRUE(Fails(Write({0, 9, 0, 911}), Code::kInvalidArgument, "limit of 8192 parts"));
  Must(Write({0, kMaxLayers, 0, 16}));
  Must(Write({0, 8, 0, kMaxHeads}));
}

TEST_F(Limits, SegmentsInAStream) {
  constexpr uint32_t kMost = 250'000;
  Caller mover = PatientCaller();
  mover.rights = kAllRights;
  const std::unique_ptr<SegmentUpload> upload = data.BeginPut(mover);
  // Those of a mover do not keep each other from eviction.
  v1::PutRequest terms;
  terms.mutable_terms()->mutable_move()->set_drops(0);
  Must(SyncWait(upload->Accept(terms)));
  for (uint32_t segment = 0; segment < kMost; ++segment) Must(Write(*upload, segment, {0, 1, 0, 1}));
  EXPECT_TRUE(Fails(Write(*upload, kMost, {0, 1, 0, 1}), Code::kInvalidArgument, "limit of 250000 segments"));
}

// At the limit, the node says that it is too small, and allocates nothing.
TEST_F(Limits, SizesOfAFrameAndAProfile) {
  EXPECT_TRUE(Fails(Write({0, 1, 0, 1}, kMaxFrameBytes), Code::kExhausted, "--memory"));
  EXPECT_TRUE(Fails(Write({0, 1, 0, 1}, kMaxFrameBytes + 1), Code::kInvalidArgument, "limit of 1073741824"));
  EXPECT_TRUE(Fails(AnnounceProfile(kMaxProfileBytes), Code::kExhausted, "--memory"));
  EXPECT_TRUE(Fails(AnnounceProfile(kMaxProfileBytes + 1), Code::kInvalidArgument, "limit of 17179869184"));
}

TEST_F(Limits, BytesOfTransfers) {
  using Kind = Admission::Kind;
  std::vector<Admission::Slot> slots;
  for (const Kind kind : {Kind::kRead, Kind::kWrite, Kind::kHandOff}) {
    for (uint64_t bytes = 0; bytes < 4 * kMiB; bytes += Admission::kTransferBytes)
      slots.push_back(Must(data.admission().Enter(PatientCaller(), kind)));
    EXPECT_EQ(data.admission().Enter(PatientCaller(), kind).status().code(), Code::kExhausted);
  }
}

TEST_F(Limits, ALease) {
  ClientOptions options = Options();
  options.greeting_timeout = {};
  options.lease = std::chrono::seconds(60);
  Must(Client::Connect(options));
  ++options.lease;
  EXPECT_TRUE(Fails(Client::Connect(options), Code::kInvalidArgument, "0 to 60 seconds"));
}

}  // namespace
}  // namespace kvtrie::test
