// Whole frames of Llama-3.1-8B through nvcc's PTX: what they decode to, and what they cost.
#include "tests/kernels/cuda/counted_work.h"
#include "tests/support/kernel_budgets.h"

namespace kvtrie::test {
namespace {

// A budget that is far too large would hide a loss, and spoil the estimate.
testing::Matcher<double> IsWithin(double budget) {
  return testing::AllOf(testing::Le(budget), testing::Gt(0.7 * budget));
}

// More spans take more instructions, and no longer a chain.
void ExpectBudgets(std::string_view name, const Work& work, double spans = 1) {
  size_t budgets = 0;
  for (const KernelBudget& budget : kKernelBudgets) {
    if (budget.work != name) continue;
    SCOPED_TRACE(budget.kernel);
    const emulation::KernelCounts counts = work.kernels.at(std::string(budget.kernel));
    EXPECT_THAT(static_cast<double>(counts.instructions) / 1e3 / spans, IsWithin(budget.instructions));
    EXPECT_THAT(static_cast<double>(counts.serial) / 1e3, IsWithin(budget.serial));
    ++budgets;
  }
  EXPECT_GT(budgets, 0) << name;
}

void ExpectProducts(Direction direction, const Work& work, double spans = 1) {
  const auto [int8, fp16, bf16] = work.products.multiply_adds;
  EXPECT_THAT(static_cast<double>(int8) / 1e9 / spans, IsWithin(ProductBudgetOf(direction).narrow));
  EXPECT_THAT(static_cast<double>(fp16 + bf16) / 1e9 / spans, IsWithin(ProductBudgetOf(direction).wide));
}

TEST(KernelBudgets, EveryKernelHasOne) {
  const auto kernels = emulation::TakeKernelCounts();
  EXPECT_EQ(kernels.size(), kKernelBudgets.size());
  for (const KernelBudget& budget : kKernelBudgets)
    EXPECT_TRUE(kernels.contains(std::string(budget.kernel))) << budget.kernel;
}

TEST(KernelBudgets, HoldForLosslessFramesWhichAreTheCpus) {
  for (const char* codec : {"raw", "exact"}) {
    CountedWork work(Must(ParseCodec(codec)), kBudgetedLayers);
    ExpectBudgets(Concat(codec, " encode"), work.Encode());
    ExpectBudgets(Concat(codec, " decode"), work.Decode());
    EXPECT_EQ(work.Difference(), 0);
    const std::vector<Bytes> ours = work.payloads();
    work.EncodeOnHost();
    EXPECT_TRUE(ours == work.payloads());
  }
}

TEST(KernelBudgets, HoldForTurbo) {
  CountedWork work(CodecId::kTurbo, kBudgetedLayers);
  ExpectBudgets("turbo encode", work.Encode());
  ExpectBudgets("turbo decode", work.Decode());
  EXPECT_LT(work.Difference(), 1e-6);
}

TEST(KernelBudgets, HoldForAPredictiveFrame) {
  CountedWork work(CodecId::kPredictive, kBudgetedLayers);
  ExpectBudgets("loading a decoder", work.Load(Direction::kDecode));
  const Work encoded = work.Encode();
  ExpectBudgets("predictive encode", encoded);
  ExpectProducts(Direction::kEncode, encoded);
  ExpectProducts(Direction::kDecode, work.Decode());
  EXPECT_LT(work.Difference(), 1e-6);
  const auto size = static_cast<double>(work.payloads()[0].size());
  work.EncodeOnHost();
  EXPECT_NEAR(static_cast<double>(work.payloads()[0].size()), size, 0.002 * size);
  ExpectBudgets("eight tokens without ids", work.Encode(std::array{TokenRange{kBlockTokens, kBlockTokens + 8}}));
}

TEST(KernelBudgets, HoldForTwoSpansThatACpuWrote) {
  CountedWork work(CodecId::kPredictive, 2 * kBudgetedLayers);
  work.EncodeOnHost();
  ExpectBudgets("predictive decode", work.Decode(), 2);
  EXPECT_LT(work.Difference(), 1e-6);
}

TEST(RealFrames, ASecondAttemptAnalysesTheColumnsThatItAdds) {
  CountedWork work(CodecId::kPredictive, kBudgetedLayers, Guarding::kRefinesFirstSpan);
  work.Encode();
  const Bytes ours = work.payloads()[0];
  work.EncodeOnHost();
  EXPECT_TRUE(work.codec().WasRefined(ours) && work.codec().WasRefined(work.payloads()[0]));
  EXPECT_NEAR(static_cast<double>(work.payloads()[0].size()) / static_cast<double>(ours.size()), 1, 0.002);
}

}  // namespace
}  // namespace kvtrie::test
