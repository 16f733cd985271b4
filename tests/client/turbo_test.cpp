// Turbo is uncalibrated, so its KV never mixes with any other.
#include "client/core/frame_encoder.h"
#include "kernels/backends/choice.h"
#include "kernels/codecs/registry.h"
#include "tests/support/rig.h"

namespace kvtrie::test {
namespace {

class Turbo : public Rig {
 protected:
  std::unique_ptr<Client> ConnectTurbo(int key_bits, int value_bits, Quality quality = Quality::kHigh) {
    ClientOptions options = Options(quality);
    options.profile.clear();
    options.codec = CodecId::kTurbo;
    options.key_bits = key_bits;
    options.value_bits = value_bits;
    return Connect(options, {});
  }

  std::vector<Token> tokens = ToyModel::Text(1, 40);
};

TEST_F(Turbo, OnlyAReaderThatNamesTheSameWidthsHits) {
  Put(*ConnectTurbo(4, 3), tokens);
  EXPECT_EQ(Stored(*ConnectTurbo(4, 3), tokens), 40);
  EXPECT_EQ(Stored(*ConnectTurbo(3, 4), tokens), 0);
  EXPECT_EQ(Stored(*ConnectTurbo(4, 4), tokens), 0);
  EXPECT_EQ(Stored(*Connect(Quality::kHigh), tokens), 0);
}

TEST_F(Turbo, ItsKvIsStoredAgainOnlyByTurboWithNoMoreBits) {
  Put(*ConnectTurbo(4, 3), tokens);
  const Loaded hit = Get(*ConnectTurbo(4, 3), tokens);
  for (const auto& client : {Connect(Quality::kHigh), Connect(Quality::kLow), ConnectTurbo(3, 4)}) {
    EXPECT_TRUE(Fails(client->Put({{{tokens}, hit.kv.view(), hit.provenance}}, Soon()).get()[0], Code::kInvalidArgument,
                      "only turbo with no more bits"));
  }
  EXPECT_EQ(Put(*ConnectTurbo(3, 3, Quality::kMedium), tokens, hit.kv, hit.provenance).tokens, 40);
}

TEST_F(Turbo, AReaderThatDidNotNameItRefusesItsFrameEvenUnderTheRightKeys) {
  Put(*Connect(Quality::kHigh), tokens);
  const OwnedKv kv = model.Prefill(tokens);
  const KeyChain keys = Must(KeyChain::Make(RootOf(Options().model, Quality::kHigh, ""), tokens));
  const FrameEncoder encoder = {
      Must(MakeCodec(CodecId::kTurbo, Quality::kHigh, nullptr, *AvailableBackends().front()))};
  const auto replace = [&](std::vector<CaughtFrame>& frames) {
    frames.resize(1);
    const SharedBytes frame =
        Must(encoder.Encode(keys, {&model.geometry(), &kv.view(), model.geometry().whole(), {0, 40}, tokens})).bytes;
    frames[0].bytes.assign(frame.span.begin(), frame.span.end());
  };
  const Loaded hit = Get(*ConnectReader(Quality::kHigh, {.fetched = replace}), tokens);
  EXPECT_TRUE(Fails(hit.reason, Code::kDamaged, "another lossy codec"));
  EXPECT_TRUE(hit.kv.Untouched({0, 40}));
}

TEST_F(Turbo, WhatItCannotHoldFallsBackToTheCodecExact) {
  OwnedKv kv = model.Prefill(tokens);
  std::vector<float> row = kv.Row(20);
  row[3] = INFINITY;
  kv.SetRow(20, row);
  const auto client = ConnectTurbo(4, 4);
  const Outcome sent = Put(*client, tokens, kv);
  EXPECT_TRUE(Get(*client, tokens).kv.Bits({0, 40}) == kv.Bits({0, 40}));
  EXPECT_EQ(sent.bytes, Put(*Connect(), tokens, kv).bytes);
  EXPECT_LT(sent.bytes, kv.Bits({0, 40}).size());
  EXPECT_EQ(CounterValue(*client, "kvtrie_client_fallback_frames_total"), 1);
}

}  // namespace
}  // namespace kvtrie::test
