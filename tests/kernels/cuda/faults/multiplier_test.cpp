#include "kernels/cuda/launch/multiplier.h"

#include "kernels/cuda/runtime/context.h"
#include "kernels/cuda/runtime/lane.h"
#include "tests/emulation/emulation.h"
#include "tests/kernels/cuda/gpu_rig.h"
#include "tests/support/toy_model.h"

namespace kvtrie::test {
namespace {

using emulation::BlasFault;
using emulation::SetBlasFault;
using emulation::TakeBlasCounts;

class GpuProducts : public testing::TestWithParam<cuda::Number> {
 protected:
  void TearDown() override { SetBlasFault(kind, BlasFault::kNone); }

  // The sums of a product of ones by a row of ones, twos and so on for each output.
  Result<std::vector<int32_t>> Multiply(const cuda::Lane& lane, size_t rows, uint32_t outputs, uint32_t inputs) const {
    const auto append = [](Bytes& to, size_t value, size_t count) {
      const auto real = static_cast<float>(value);
      const uint16_t bits = GetParam() == cuda::Number::kHalf ? FloatToFloat16(real) : FloatToBFloat16(real);
      while (count-- > 0)
        GetParam() == cuda::Number::kInt8 ? to.push_back(static_cast<uint8_t>(value)) : AppendField(to, bits);
    };
    Bytes left;
    Bytes right;
    append(left, 1, rows * inputs);
    for (size_t output = 0; output < outputs; ++output) append(right, output % 100, inputs);
    cuda::Queue queue = lane.NewQueue();
    auto* const out = queue.Take<int32_t>(rows * outputs);
    queue.Multiply(
        {queue.Upload(left), rows, inputs, {queue.Upload(right), GetParam(), outputs, inputs, inputs}, out, outputs});
    const std::span<const int32_t> bits = queue.Download(out, rows * outputs);
    KVTRIE_RETURN_IF_ERROR(queue.Finish());
    std::vector<int32_t> sums(bits.begin(), bits.end());
    for (int32_t& sum : sums) sum = kind == 0 ? sum : static_cast<int32_t>(std::bit_cast<float>(sum));
    return sums;
  }

  std::unique_ptr<cuda::Lane> NewLane() { return Must(cuda::Lane::Make(budget, 16 * kMiB)); }

  static Status Prepare(const cuda::Lane& lane) {
    cuda::Queue queue = lane.NewQueue();
    return lane.scratch().multiplier->Prepare(queue);
  }

  size_t kind = static_cast<size_t>(GetParam());
  cuda::DeviceScope scope{TestGpu()};
  cuda::Budget budget{32 * kMiB};
};

TEST_P(GpuProducts, OfAnySizeAndInAnyLaneAskNoHeuristicAndLoadNoKernel) {
  const auto first = NewLane();
  const auto second = NewLane();
  EXPECT_TRUE(Fails(Multiply(*first, 1, 32, 32), Code::kExhausted, "has not been tried"));
  TakeBlasCounts();
  Must(Prepare(*first));
  EXPECT_EQ(TakeBlasCounts().kernel_loads, 2 * 3);
  Must(Prepare(*second));
  // The algorithm of the second one's class refuses it.
  for (const auto& [rows, outputs, inputs] : {std::array{1U, 32U, 32U}, {300, 96, 224}, {257, 160, 800}}) {
    const std::vector<int32_t> sums = Must(Multiply(*second, rows, outputs, inputs));
    for (size_t index = 0; index < sums.size(); ++index) ASSERT_EQ(sums[index], index % outputs % 100 * inputs);
    const emulation::BlasCounts counts = TakeBlasCounts();
    EXPECT_EQ(counts.heuristics + counts.kernel_loads, 0);
    EXPECT_EQ(counts.calls.at(kind), 1);
    EXPECT_EQ(counts.multiply_adds.at(kind), rows * outputs * inputs);
  }
  SetBlasFault(kind, BlasFault::kRefuses);
  EXPECT_TRUE(Fails(Multiply(*first, 1, 32, 32), Code::kExhausted, "not supported"));
}

TEST_P(GpuProducts, ARefusalOrAWrongAnswerLeavesPredictiveToTheHostAndIsNotTriedAgain) {
  const ToyModel model;
  const Geometry& geometry = model.geometry();
  const auto codec = ScalarCodec(CodecId::kPredictive, Quality::kHigh, Must(model.MakeProfile()));
  const std::vector<Token> tokens = ToyModel::Text(1, 20);
  const OwnedKv host = model.Prefill(tokens);
  const GpuKv kv(model.Prefill(tokens));
  const KvSlice slice = kv.Slice({0, 20}, geometry.Layers(0, 2), tokens);
  const Bytes payload = EncodeOnCpu(*codec, {&geometry, &host.view(), slice.part, slice.range, tokens});
  for (const auto& [fault, cause] : {std::pair(BlasFault::kRefuses, "refuses"), {BlasFault::kMiscalculates, "wrong"}}) {
    SetBlasFault(kind, fault);
    const auto gpu = OpenWhole(geometry);
    TakeBlasCounts();
    EXPECT_TRUE(Fails(gpu->Prepare(codec->spec(), Direction::kDecode, Patiently()), Code::kExhausted, cause));
    EXPECT_TRUE(Fails(EncodeOnGpu(*gpu, *codec, slice), Code::kExhausted, cause));
    EXPECT_TRUE(Fails(DecodeOnGpu(*gpu, *codec, payload, slice, 20), Code::kExhausted, cause));
    EXPECT_EQ(TakeBlasCounts().heuristics, 0);
    Must(EncodeOnGpu(*gpu, *ScalarCodec(CodecId::kRaw), slice));
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuProducts,
                         testing::Values(cuda::Number::kInt8, cuda::Number::kHalf, cuda::Number::kBFloat));

TEST(SharedLibrary, OneThatIsLoadedComesFirstAndWhatIsMissingIsNamed) {
  ASSERT_EQ(dlopen("libanl.so.1", RTLD_LAZY | RTLD_NOLOAD), nullptr);
  cuda::SharedLibrary loaded = Must(cuda::SharedLibrary::Open({"libanl.so.1", "libm.so.6"}));
  EXPECT_EQ(loaded.Find<double(double)>("sqrt")(9), 3);
  EXPECT_EQ(loaded.Find<void()>("absent"), nullptr);
  EXPECT_TRUE(Fails(loaded.status(), Code::kUnavailable, "libm.so.6 lacks absent"));
  EXPECT_TRUE(Fails(cuda::SharedLibrary::Open({"libabsent.so"}), Code::kUnavailable, "libabsent.so did not load"));
}

}  // namespace
}  // namespace kvtrie::test
