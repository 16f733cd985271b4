// A node at the far end of a long or narrow link.
#include "tests/support/proxy.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

class Links : public Rig {
 protected:
  std::unique_ptr<Client> Behind(const Proxy& proxy) {
    options.address = proxy.address();
    options.transport = TransportChoice::kGrpc;  // The others would go round the proxy.
    return Must(Client::Connect(options));
  }

  ClientOptions options = Options();
};

TEST_F(Links, AFetchOf256BlocksTakesAFewRoundTrips) {
  constexpr uint32_t kTokens = 256 * kBlockTokens;
  options.model.geometry.layers = {{1, 8, 8, {}}};
  const std::vector<Token> tokens = ToyModel::Text(1, kTokens);
  const OwnedKv kv = GaussianKv(options.model.geometry, kTokens);
  Must(Put(*Must(Client::Connect(options)), tokens, kv).reason);

  const Proxy proxy(node->address(), {.delay = std::chrono::milliseconds(100)});
  const auto reader = Behind(proxy);
  const OwnedKv loaded(options.model.geometry, kTokens);
  const uint32_t to_connect = proxy.round_trips();
  EXPECT_EQ(Must(reader->Get({{{tokens}, loaded.view()}}, Soon()).get()[0]).tokens, kTokens);
  EXPECT_THAT(proxy.round_trips() - to_connect, testing::AllOf(testing::Ge(2), testing::Le(6)));
}

TEST_F(Links, OnANarrowOneAReadReturnsThePrefixThatItHasByItsDeadline) {
  const std::vector<Token> tokens = ToyModel::Text(1, 8192);
  const OwnedKv kv = GaussianKv(model.geometry(), 8192);
  const auto bytes = static_cast<double>(Put(*Connect(), tokens, kv).bytes);

  const Proxy proxy(node->address(), {.bytes_per_second = bytes / 5});
  const OwnedKv loaded(model.geometry(), 8192);
  Outcome hit;
  // A busy machine may need a second try.
  Eventually([&] {
    hit = Must(Behind(proxy)->Get({{{tokens}, loaded.view()}}, After(std::chrono::seconds(2))).get()[0]);
    return hit.tokens > 0;
  });
  EXPECT_EQ(hit.reason.code(), Code::kDeadlineExceeded);
  EXPECT_THAT(hit.tokens, testing::AllOf(testing::Gt(0), testing::Lt(8192)));
  EXPECT_TRUE(loaded.Bits({0, hit.tokens}) == kv.Bits({0, hit.tokens}));
}

}  // namespace
}  // namespace kvtrie::test
