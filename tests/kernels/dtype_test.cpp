#include "common/base/dtype.h"

#include <gtest/gtest.h>

namespace kvtrie {
namespace {

TEST(DType, EveryFiniteHalfSurvivesFloatAndBack) {
  for (uint32_t pattern = 0; pattern <= UINT16_MAX; ++pattern) {
    const auto bits = static_cast<uint16_t>(pattern);
    if (std::isfinite(Float16ToFloat(bits))) {
      ASSERT_EQ(FloatToFloat16(Float16ToFloat(bits)), bits);
    }
    if (std::isfinite(BFloat16ToFloat(bits))) {
      ASSERT_EQ(FloatToBFloat16(BFloat16ToFloat(bits)), bits);
    }
  }
}

TEST(DType, KnownHalvesHaveTheirValues) {
  EXPECT_EQ(Float16ToFloat(0x3C00), 1.0F);
  EXPECT_EQ(Float16ToFloat(0xFBFF), -65504.0F);
  EXPECT_EQ(Float16ToFloat(0x0001), 0x1p-24F);
  EXPECT_TRUE(std::isinf(Float16ToFloat(0x7C00)));
  EXPECT_TRUE(std::isnan(Float16ToFloat(0x7C01)));
}

TEST(DType, TiesRoundToEvenAndHalvesSaturate) {
  EXPECT_EQ(FloatToFloat16(1 + 0x1p-11F), 0x3C00);
  EXPECT_EQ(FloatToFloat16(1 + 0x3p-11F), 0x3C02);
  EXPECT_EQ(FloatToFloat16(2 - 0x1p-12F), 0x4000);
  EXPECT_EQ(FloatToFloat16(1e9F), 0x7BFF);
  EXPECT_EQ(FloatToBFloat16(1 + 0x1p-8F), 0x3F80);
  EXPECT_EQ(FloatToBFloat16(1 + 0x3p-8F), 0x3F82);
}

}  // namespace
}  // namespace kvtrie
