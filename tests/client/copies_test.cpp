// Counts the bytes that kvtrie's own code copies between one codec's output and another's input, in a writer, a node
// and a reader.
#include "kernels/codecs/raw/raw.h"
#include "kernels/codecs/registry.h"
#include "tests/support/blocking.h"
#include "tests/support/certificates.h"
#include "tests/support/copy_watch.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

std::atomic<uint64_t> copied_bytes = 0;
thread_local bool uncounted = false;

constexpr auto kUncountedId = static_cast<CodecId>(1001);  // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange)

// It runs on the codec threads, as one that compresses does.
class UncountedCodec final : public Codec {
 public:
  [[nodiscard]] CodecId id() const override { return kUncountedId; }
  [[nodiscard]] std::vector<Part> Parts(const Geometry& geometry) const override { return raw_.Parts(geometry); }

  Status Encode(const KvSlice& slice, Bytes& out) const override {
    return Uncounted([&] { return raw_.Encode(slice, out); });
  }
  Status Decode(ByteSpan payload, const KvSlice& slice, uint32_t stop) const override {
    return Uncounted([&] { return raw_.Decode(payload, slice, stop); });
  }

 private:
  static Status Uncounted(const std::function<Status()>& code) {
    uncounted = true;
    Status status = code();
    uncounted = false;
    return status;
  }

  RawCodec raw_;
};

class Copies : public Rig {
 protected:
  static void SetUpTestSuite() {
    WatchCopies([](ByteSpan from, const void* /*to*/) { copied_bytes += uncounted ? 0 : from.size(); });
    Must(RegisterCodec({.id = kUncountedId, .name = "uncounted", .make = [](const CodecSpec&, const Backend&) {
                          return std::shared_ptr<const Codec>(std::make_shared<const UncountedCodec>());
                        }}));
  }

  // Of each byte of a put and its get.
  double Over(TransportChoice transport, CodecId codec = kUncountedId) {
    settings.data_dirs.clear();
    StartNode();
    ClientOptions options = Options();
    options.model.geometry.layers.assign(8, {.heads = 8, .key_dim = 128, .value_dim = 128});
    options.codec = codec;
    options.credentials = credentials;
    const auto client = Connect(options, {.transport = transport});
    const std::vector<Token> tokens = ToyModel::Text(1, 512);
    const OwnedKv kv(options.model.geometry, 512);
    const uint64_t before = copied_bytes;
    const Outcome put = Put(*client, tokens, kv);
    EXPECT_EQ(Must(client->Get({{{tokens}, kv.view()}}, Soon()).get()[0]).tokens, 512);
    const double copies = static_cast<double>(copied_bytes - before) / static_cast<double>(put.bytes);
    std::cout << "copies: " << copies << '\n';
    return copies - 0.05;  // For the lookups' messages.
  }

  Credentials credentials;
};

TEST_F(Copies, TheCountSeesThoseOfACodec) { EXPECT_GT(Over(TransportChoice::kTcp, CodecId::kRaw), 1.9); }

TEST_F(Copies, TcpTakesNone) { EXPECT_LE(Over(TransportChoice::kTcp), 0); }

TEST_F(Copies, TlsTakesAtMostTwo) {
  const Certificates certificates;
  settings.tls = certificates.Certified("node");
  credentials = certificates.Certified("a");
  EXPECT_LE(Over(TransportChoice::kTcp), 2);
  StopNode();
}

// Those are the copies that the kernel makes for a socket.
TEST_F(Copies, ARingTakesOneInAndOneOutOnEachWay) {
  EXPECT_LE(Over(TransportChoice::kAuto), 4);
  settings.ucx_transports = UcxTransport();
  EXPECT_LE(Over(TransportChoice::kUcx), 4);
}

}  // namespace
}  // namespace kvtrie::test
