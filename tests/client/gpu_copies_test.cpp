// Counts how often the host copies a frame between the emulated GPU and a node's memory.
#include <cuda_runtime.h>

#include "tests/support/blocking.h"
#include "tests/support/certificates.h"
#include "tests/support/copy_watch.h"
#include "tests/support/gpu_rig.h"

namespace kvtrie::test {
namespace {

// Tables for the kernels are as large as a small frame, so a copy is known for a frame's by some of its bytes.
struct Copy {
  std::array<uint8_t, 32> middle{};
  size_t bytes = 0;
};

// What a socket reads ahead with a packet's head, and the tokens' headers, which the host parses.
constexpr size_t kLargestHead = 4096;

std::mutex copies_mutex;
std::vector<Copy> copies;

cudaMemoryType TypeOf(const void* pointer) {
  cudaPointerAttributes attributes{};
  cudaPointerGetAttributes(&attributes, pointer);
  return attributes.type;
}

// A DMA is left out, unless it is of pageable memory, which the driver copies first.
void NoteCopy(ByteSpan from, const void* to) {
  if (from.size() <= kLargestHead) return;
  const std::array types = {TypeOf(from.data()), TypeOf(to)};
  if (std::ranges::count(types, cudaMemoryTypeDevice) > std::ranges::count(types, cudaMemoryTypeUnregistered)) return;
  Copy copy = {.bytes = from.size()};
  std::ranges::copy(from.subspan(from.size() / 2, copy.middle.size()), copy.middle.begin());
  const std::scoped_lock lock(copies_mutex);
  copies.push_back(copy);
}

std::vector<Copy> CopiesOf(const std::function<Client::Batch()>& call) {
  WatchCopies(NoteCopy);
  const Outcome outcome = Must(call().get()[0]);
  WatchCopies(nullptr);
  Must(outcome.reason);
  const std::scoped_lock lock(copies_mutex);
  return std::exchange(copies, {});
}

// Of each byte of the frames.
int64_t TimesCopied(const std::vector<CaughtFrame>& frames, const std::vector<Copy>& noted) {
  double bytes = 0;
  double copied = 0;
  for (const CaughtFrame& frame : frames) {
    bytes += static_cast<double>(frame.bytes.size());
    for (const Copy& copy : noted)
      copied += std::ranges::search(frame.bytes, copy.middle).empty() ? 0 : static_cast<double>(copy.bytes);
  }
  return std::lround(std::ceil(copied / bytes));
}

class GpuCopies : public GpuRig, public testing::WithParamInterface<Quality> {
 protected:
  using Counts = std::pair<int64_t, int64_t>;  // Of a put, and of a get.

  // The first frames may go by gRPC while a connection opens, and are copied while a ring is being registered.
  void ExpectCopies(TransportChoice transport, Counts expected) {
    ToyModel with_first_token;
    with_first_token.ModelFirstToken();
    UseModel(std::move(with_first_token));
    settings.data_dirs.clear();
    StartNode();
    ClientOptions options = GpuOptions(GetParam());
    options.credentials = credentials;
    const auto client = Connect(options, {.transport = transport});
    Counts counts = {-1, -1};
    for (uint32_t seed = 1; seed <= 8 && counts != expected; ++seed) counts = PutAndGet(*client, options, seed);
    EXPECT_EQ(counts, expected);
    EXPECT_EQ(CounterValue(*client, "kvtrie_client_host_frames_total"), 0);
  }

  Counts PutAndGet(Client& client, const ClientOptions& options, uint32_t seed) {
    const std::vector<Token> tokens = ToyModel::Text(seed, size_t{2} * kBlockTokens);
    const GpuKv source(model.Prefill(tokens));
    GpuKv target(OwnedKv(model.geometry(), 2 * kBlockTokens));
    const auto put = CopiesOf([&] { return client.Put({{{tokens}, source.view()}}, Soon()); });
    const auto get = CopiesOf([&] { return client.Get({{{tokens}, target.view()}}, Soon()); });
    EXPECT_LE(LargestError(target.Read(), model.Prefill(tokens), {0, 2 * kBlockTokens}),
              GetParam() == Quality::kExact ? 0 : ToyModel::Tolerance(GetParam()));

    std::vector<CaughtFrame> frames;
    Get(*Connect(options, {.fetched = [&](const std::vector<CaughtFrame>& caught) { frames = caught; }}), tokens);
    EXPECT_FALSE(frames.empty());
    return {TimesCopied(frames, put), TimesCopied(frames, get)};
  }

  Credentials credentials;
};

TEST_P(GpuCopies, TcpTakesNone) { ExpectCopies(TransportChoice::kTcp, {0, 0}); }

TEST_P(GpuCopies, TlsTakesNoneBeforeItEncrypts) {
  const Certificates certificates;
  settings.tls = certificates.Certified("node");
  credentials = certificates.Certified("a");
  ExpectCopies(TransportChoice::kTcp, {0, 0});
  StopNode();
}

// A put's are the writer's into the ring and the node's out of it. A get's is the node's into the ring.
TEST_P(GpuCopies, ARingTakesOnlyThoseOfTheTransport) {
  for (const TransportChoice transport : {TransportChoice::kAuto, TransportChoice::kUcx}) {
    if (transport == TransportChoice::kUcx) settings.ucx_transports = UcxTransport();
    ExpectCopies(transport, {2, 1});
  }
}

TEST_P(GpuCopies, GrpcTakesOneIntoAMessageAndOneOutOfIt) { ExpectCopies(TransportChoice::kGrpc, {2, 2}); }

INSTANTIATE_TEST_SUITE_P(Each, GpuCopies, testing::Values(Quality::kExact, Quality::kHigh),
                         [](const auto& test) { return Concat(QualityName(test.param)); });

}  // namespace
}  // namespace kvtrie::test
