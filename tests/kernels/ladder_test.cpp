// The codec `exact` with a profile.
#include "kernels/codecs/ladder/ladder.h"

#include <cmath>

#include "kernels/backends/scalar/scalar_backend.h"
#include "kernels/codecs/exact/exact.h"
#include "tests/kernels/each_backend.h"
#include "tests/support/checks.h"
#include "tests/support/random.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

struct Prefilled {
  Prefilled(DType dtype, TokenRange segment)
      : model(dtype),
        profile(Must(model.MakeProfile())),
        tokens(ToyModel::Text(3, segment.end)),
        kv(model.Prefill(tokens)),
        range(segment) {}

  [[nodiscard]] KvSlice Slice(const OwnedKv& of, size_t span = 0) const {
    return {&model.geometry(), &of.view(), profile->Parts().at(span), range, tokens};
  }

  [[nodiscard]] Result<Bytes> Encode(const Backend& backend, size_t span = 0) const {
    Bytes payload;
    const Status status = LadderCodec(backend, profile).Encode(Slice(kv, span), payload);
    EXPECT_EQ(payload.empty(), !status.ok());
    KVTRIE_RETURN_IF_ERROR(status);
    return payload;
  }

  // Through the scalar decoder too, and with a reader that knows no token past `stop`.
  void ExpectRestored(const Backend& backend, uint32_t stop) const {
    for (const Backend* reader : {&backend, &ScalarBackend()}) {
      const OwnedKv target(model.geometry(), range.end, Layout::kPagedKeysTransposed);
      for (size_t span = 0; span < 2; ++span) {
        KvSlice slice = Slice(target, span);
        slice.prompt = slice.prompt.first(stop);
        Must(LadderCodec(*reader, profile).Decode(Must(Encode(backend, span)), slice, stop));
      }
      EXPECT_EQ(target.Bits({range.begin, stop}), kv.Bits({range.begin, stop}));
      EXPECT_TRUE(target.Untouched({stop, range.end}));
    }
  }

  ToyModel model;
  std::shared_ptr<const Profile> profile;
  std::vector<Token> tokens;
  OwnedKv kv;
  TokenRange range;
};

using Ladder = EachBackend;

TEST_P(Ladder, IsBitForBitInEveryDtypeAndTheSameOnEveryBackEnd) {
  for (const DType dtype : kAllDTypes) {
    const Prefilled prompt(dtype, {259, 400});
    prompt.ExpectRestored(backend(), 400);
    prompt.ExpectRestored(backend(), 272);
    EXPECT_EQ(Must(prompt.Encode(backend())), Must(prompt.Encode(ScalarBackend())));
  }
}

TEST_P(Ladder, BeatsTheCodecWithoutAProfile) {
  const Prefilled prompt(DType::kBFloat16, {256, 512});
  Bytes plain;
  Must(ExactCodec(backend()).Encode(prompt.Slice(prompt.kv), plain));
  EXPECT_LT(Must(prompt.Encode(backend())).size(), plain.size() * 93 / 100);
}

TEST_P(Ladder, KeepsEveryFiniteSixteenBitPatternAndBothZeros) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const uint32_t not_finite = dtype == DType::kBFloat16 ? 0x7F80 : 0x7C00;
    // The patterns take a share of each row, so that the frame is still worth coding. A pass takes every fourth.
    for (uint32_t pass = 0; pass < 4; ++pass) {
      Prefilled prompt(dtype, {0, 256});
      for (uint32_t token = 0; token < 256; ++token) {
        Bytes row = prompt.kv.Bits({token, token + 1});
        for (size_t place = 0; place < 64; ++place) {
          const auto pattern = static_cast<uint16_t>(4 * (256 * place + token) + pass);
          if ((pattern & 0x7FFFU) < not_finite) std::memcpy(&row[4 * place], &pattern, sizeof(pattern));
        }
        prompt.kv.SetBits(token, row);
      }
      if (pass == 0 || backend().name() == AvailableBackends().front()->name()) prompt.ExpectRestored(backend(), 256);
    }
  }
}

TEST_P(Ladder, RefusesWhatItCannotHoldOrShrink) {
  for (const float odd : {NAN, -INFINITY, 1e30F}) {
    Prefilled prompt(DType::kFloat32, {0, 40});
    std::vector<float> row = prompt.kv.Row(20);
    row[77] = odd;
    prompt.kv.SetRow(20, row);
    EXPECT_FALSE(prompt.Encode(backend()).ok()) << odd;
  }
  EXPECT_TRUE(Fails(Prefilled(DType::kFloat8E4M3, {5, 6}).Encode(backend()), Code::kInvalidArgument, "smaller"));
}

TEST_P(Ladder, APayloadThatFailsWritesNothing) {
  const Prefilled prompt(DType::kBFloat16, {0, 12});
  const Bytes sound = Must(prompt.Encode(backend()));
  Random random(4);
  int refused = 0;
  for (int trial = 0; trial < 200; ++trial) {
    const auto place = random.Between<size_t>(0, sound.size() - 1);
    Bytes payload(sound.begin(), trial % 2 == 0 ? sound.begin() + static_cast<int>(place) : sound.end());
    if (trial % 2 == 1) payload[place] ^= random.Between<uint8_t>(1, 255);
    const OwnedKv target(prompt.model.geometry(), 12);
    const Status status = LadderCodec(backend(), prompt.profile).Decode(payload, prompt.Slice(target), 12);
    ASSERT_TRUE(trial % 2 == 1 || !status.ok());
    if (status.ok()) continue;
    ++refused;
    ASSERT_TRUE(status.code() == Code::kDamaged && target.Untouched({0, 12}));
  }
  EXPECT_GT(refused, 130);
}

INSTANTIATE_TEST_SUITE_P(, Ladder, testing::ValuesIn(AvailableBackends()), BackendName);

}  // namespace
}  // namespace kvtrie::test
