#include "tests/toy_codec/toy_codec.h"

#include "kernels/codecs/registry.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

using AddedCodec = Rig;

TEST_F(AddedCodec, OneLineMakesItWorkThroughANode) {
  EXPECT_TRUE(Fails(ParseCodec("toy"), Code::kInvalidArgument, "unknown codec"));
  Must(RegisterCodec(ToyCodecInfo()));
  EXPECT_TRUE(Fails(RegisterCodec(ToyCodecInfo()), Code::kInvalidArgument, "already"));

  ClientOptions options = Options();
  options.codec = Must(ParseCodec("toy"));
  EXPECT_TRUE(Fails(Client::Connect(options), Code::kInvalidArgument, "toy is lossy"));
  options.quality = Quality::kLow;
  const auto client = Must(Client::Connect(options));
  const std::vector<Token> tokens = ToyModel::Text(1, 700);
  const uint64_t raw_bytes = model.geometry().BytesOf(model.geometry().whole(), 700);
  EXPECT_NEAR(static_cast<double>(Put(*client, tokens).bytes), static_cast<double>(raw_bytes) / 2, 2000);

  const Loaded hit = Get(*client, Branch(tokens, 400, 700));
  ASSERT_EQ(hit.tokens, 400);
  Bytes expected = model.Prefill(tokens).Bits({0, 400});
  for (size_t index = 0; index < expected.size(); index += 2) expected[index] = 0;
  EXPECT_TRUE(hit.kv.Bits({0, 400}) == expected);
  EXPECT_EQ(Stored(*Connect(Quality::kLow), tokens), 0);
}

}  // namespace
}  // namespace kvtrie::test
