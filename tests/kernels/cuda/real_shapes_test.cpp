// Whole frames at the geometries of real models. So many would take the emulation too long, so only gpu_test has them.
#include "tests/support/real_shapes.h"
#include "kernels/backends/choice.h"
#include "tests/kernels/cuda/gpu_rig.h"

namespace kvtrie::test {
namespace {

constexpr uint32_t kTokens = 2 * kBlockTokens + 70;

// One wrong integer in a row is a quarter of a step, which is three times this.
constexpr double kWorstRowError = 0x1p-17;

class RealShapes : public testing::TestWithParam<RealShape> {
 protected:
  // One batch, with a prompt's first token and a partial block.
  [[nodiscard]] std::vector<KvSlice> Slices(const Codec& codec, const KvView& view) const {
    std::vector<KvSlice> slices;
    for (const Part& part : codec.Parts(geometry)) {
      for (uint32_t first = 0; first < kTokens; first += kBlockTokens)
        slices.push_back({&geometry, &view, part, {first, std::min(first + kBlockTokens, kTokens)}, tokens});
    }
    return slices;
  }

  [[nodiscard]] std::vector<Bytes> Encode(const Codec& codec, bool on_gpu) const {
    std::vector<EncodeJob> jobs;
    for (const KvSlice& slice : Slices(codec, on_gpu ? gpu_source.view() : source.view())) jobs.push_back({slice});
    if (on_gpu) gpu->Encode(codec.spec(), jobs, Patiently());
    std::vector<Bytes> payloads;
    for (EncodeJob& job : jobs) {
      Must(on_gpu ? job.status : codec.Encode(job.slice, job.out));
      payloads.push_back(std::move(job.out));
    }
    return payloads;
  }

  [[nodiscard]] OwnedKv DecodeAllOnCpu(const Codec& codec, const std::vector<Bytes>& payloads) const {
    OwnedKv kv(geometry, kTokens, Layout::kPagedFused);
    auto payload = payloads.begin();
    for (const KvSlice& slice : Slices(codec, kv.view())) Must(codec.Decode(*payload++, slice, slice.range.end));
    return kv;
  }

  // The largest relative squared error of a row that the GPU decodes, against the CPU's.
  [[nodiscard]] double WorstRow(const Codec& codec, const std::vector<Bytes>& payloads) const {
    const OwnedKv on_cpu = DecodeAllOnCpu(codec, payloads);
    GpuKv on_gpu(OwnedKv(geometry, kTokens, Layout::kPagedFused));
    std::vector<DecodeJob> jobs;
    for (const KvSlice& slice : Slices(codec, on_gpu.view()))
      jobs.push_back({codec.spec(), slice, slice.range.end, payloads[jobs.size()]});
    gpu->Decode(jobs, Patiently());
    for (const DecodeJob& job : jobs) Must(job.status);
    const OwnedKv& read = on_gpu.Read();
    if (read.SameMemory(on_cpu)) return 0;
    double worst = std::numeric_limits<double>::min();
    for (uint32_t token = 0; token < kTokens; ++token) {
      const double error = RelativeSquaredError(read, on_cpu, {token, token + 1});
      worst = std::isnan(error) ? std::numeric_limits<double>::infinity() : std::max(worst, error);
    }
    return worst;
  }

  static std::shared_ptr<const Codec> FastCodec(CodecId id, Quality quality,
                                                std::shared_ptr<const Profile> profile = nullptr) {
    return Must(MakeCodec(id, quality, std::move(profile), *AvailableBackends().front(), std::nullopt));
  }

  // A span of four groups, and a shorter one.
  Geometry geometry = GetParam().MakeGeometry(20000 / (GetParam().heads * (GetParam().key_dim + GetParam().value_dim)));
  std::vector<Token> tokens = RepetitiveTokens(kTokens);
  OwnedKv source = GaussianKv(geometry, kTokens, Layout::kPagedFused);
  GpuKv gpu_source{GaussianKv(geometry, kTokens, Layout::kPagedFused)};
  std::unique_ptr<Accelerator> gpu = OpenWhole(geometry, 2 * kGiB);
};

TEST_P(RealShapes, LosslessFramesAreTheCpusByteForByte) {
  for (const CodecId id : {CodecId::kRaw, CodecId::kExact}) {
    const std::shared_ptr<const Codec> codec = FastCodec(id, Quality::kExact);
    const std::vector<Bytes> payloads = Encode(*codec, true);
    EXPECT_TRUE(payloads == Encode(*codec, false));
    EXPECT_EQ(WorstRow(*codec, payloads), 0);
  }
}

TEST_P(RealShapes, LossyFramesOfEitherWriterDecodeAsOnTheCpu) {
  for (const auto& codec :
       {FastCodec(CodecId::kPredictive, Quality::kHigh, Must(Profile::Make(RandomProfile(geometry)))),
        FastCodec(CodecId::kTurbo, Quality::kHigh)}) {
    SCOPED_TRACE(codec->id() == CodecId::kTurbo ? "turbo" : "predictive");
    const std::vector<Bytes> ours = Encode(*codec, true);
    const std::vector<Bytes> theirs = Encode(*codec, false);
    EXPECT_LT(WorstRow(*codec, ours), kWorstRowError);
    EXPECT_LT(WorstRow(*codec, theirs), kWorstRowError);
    for (size_t index = 0; index < ours.size(); ++index) {
      const auto size = static_cast<double>(theirs[index].size());
      EXPECT_NEAR(static_cast<double>(ours[index].size()), size, 0.03 * size);
    }
  }
}

TEST_P(RealShapes, TurboFramesOfBothWritersHoldTheSameKv) {
  const std::shared_ptr<const Codec> codec = FastCodec(CodecId::kTurbo, Quality::kHigh);
  EXPECT_LT(RelativeSquaredError(DecodeAllOnCpu(*codec, Encode(*codec, true)),
                                 DecodeAllOnCpu(*codec, Encode(*codec, false)), {0, kTokens}),
            1e-3);
}

INSTANTIATE_TEST_SUITE_P(Models, RealShapes, testing::Values(kLlama8B, kDeepSeekV3));

}  // namespace
}  // namespace kvtrie::test
