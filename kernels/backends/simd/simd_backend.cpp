#include "kernels/backends/simd/simd_backend.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

#include "kernels/backends/elements.h"
#include "kernels/backends/scalar/byte_steps.h"
#include "kernels/backends/scalar/turbo_steps.h"
#include "kernels/format/exact.h"
#include "kernels/format/ladder_steps.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/backends/simd/simd_backend.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON
HWY_BEFORE_NAMESPACE();
namespace kvtrie::simd::HWY_NAMESPACE {

#include "kernels/backends/simd/vectors-inl.h"

#include "kernels/backends/simd/elements-inl.h"

#include "kernels/backends/scalar/ladder_ops-inl.h"
#include "kernels/backends/simd/byte_ops-inl.h"
#include "kernels/backends/simd/coefficients-inl.h"
#include "kernels/backends/simd/multiply-inl.h"
#include "kernels/backends/simd/rans-inl.h"
#include "kernels/backends/simd/rows-inl.h"
#include "kernels/backends/simd/turbo_ops-inl.h"

class Vectorised final : public Backend {
 public:
  explicit Vectorised(bool vnni) : vnni_(vnni) {}

  [[nodiscard]] std::string_view name() const override {
    if (vnni_) return "vnni";
    if (HWY_TARGET == HWY_NEON) return "neon";
    return HWY_TARGET == HWY_AVX2 ? "avx2" : "avx512";
  }

  [[nodiscard]] const ByteOps& bytes() const override { return bytes_; }
  [[nodiscard]] const TurboOps& turbo() const override { return turbo_; }
  [[nodiscard]] const LadderOps& ladder() const override { return ladder_; }

  void LoadSlot(const KvRows& kv, const HeadSlot& slot, size_t first, MatrixView<float> rows) const override {
    for (size_t row = 0; row < rows.rows; ++row) LoadHead(kv, slot, first + row, rows.Row(row));
  }

  void StoreSlot(MatrixView<const float> rows, const KvRows& kv, const HeadSlot& slot, size_t first) const override {
    for (size_t row = 0; row < rows.rows; ++row) StoreHead(rows.Row(row), kv, slot, first + row);
  }

  void Multiply(MatrixView<const int16_t> left, const Weights& right, std::span<const Extent> extents,
                MatrixView<int32_t> out) const override {
#if HWY_TARGET == HWY_AVX3
    if (vnni_) {
      HWY_NAMESPACE::Multiply<FusedDot>(left, right, extents, out);
      return;
    }
#endif
    HWY_NAMESPACE::Multiply<PlainDot>(left, right, extents, out);
  }

  [[nodiscard]] size_t FindBest(const int32_t* sums, std::span<const int32_t> penalty) const override {
    return HWY_NAMESPACE::FindBest(sums, penalty);
  }

  bool GatherResiduals(const KvRows& kv, const Prediction& prediction, const float* input_scale,
                       MatrixView<int16_t> out, float* row_scale) const override {
    return HWY_NAMESPACE::GatherResiduals(kv, prediction, input_scale, out, row_scale);
  }

  void ScatterRows(const ScaledSums& residuals, const Prediction& prediction, const KvRows& kv) const override {
    HWY_NAMESPACE::ScatterRows(residuals, prediction, kv);
  }

  void Quantise(const CoefficientPlan& plan, const ScaledSums& coefficients, MatrixView<int16_t> symbols,
                MatrixView<int16_t> quarters, float* errors) const override {
    HWY_NAMESPACE::Quantise(plan, coefficients, symbols, quarters, errors);
  }

  void Chain(std::span<const TokenPlan> tokens, MatrixView<const int16_t> quarters, const float* gains,
             MatrixView<int16_t> out) const override {
    HWY_NAMESPACE::Chain(tokens, quarters, gains, out);
  }

  void Dequantise(const CoefficientPlan& plan, MatrixView<const int16_t> symbols,
                  MatrixView<int16_t> quarters) const override {
    HWY_NAMESPACE::Dequantise(plan, symbols, quarters);
  }

  void Shrink(MatrixView<const int16_t> quarters, MatrixView<int16_t> out) const override {
    HWY_NAMESPACE::Shrink(quarters, out);
  }

  [[nodiscard]] float WeighEnergy(const int16_t* symbols, std::span<const float> weights) const override {
    return HWY_NAMESPACE::WeighEnergy(symbols, weights);
  }

  [[nodiscard]] rans::Stream EncodeSymbols(const rans::Tables& tables, std::span<const rans::Row> rows) const override {
    return HWY_NAMESPACE::EncodeSymbols(tables, rows);
  }

  void DecodeSymbols(const rans::Tables& tables, rans::Cursor& cursor, std::span<const rans::Row> rows) const override {
    HWY_NAMESPACE::DecodeSymbols(tables, cursor, rows);
  }

 private:
  bool vnni_;
  LadderSteps ladder_;
  VectorisedBytes bytes_;
  VectorisedTurbo turbo_;
};

template <bool kVnni = false>
const Backend* Instance() {
  static const Vectorised kBackend(kVnni);
  return &kBackend;
}

}  // namespace kvtrie::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace kvtrie {

std::vector<const Backend*> SimdBackends() {
  std::vector<const Backend*> backends;
  [[maybe_unused]] const int64_t supported = hwy::SupportedTargets();
#if HWY_TARGETS & HWY_AVX3
  if ((supported & HWY_AVX3) != 0) {
    if (__builtin_cpu_supports("avx512vnni")) backends.push_back(simd::N_AVX3::Instance<true>());
    backends.push_back(simd::N_AVX3::Instance());
  }
#endif
#if HWY_TARGETS & HWY_AVX2
  if ((supported & HWY_AVX2) != 0) backends.push_back(simd::N_AVX2::Instance());
#endif
#if HWY_TARGETS & HWY_NEON
  if ((supported & HWY_NEON) != 0) backends.push_back(simd::N_NEON::Instance());
#endif
  return backends;
}

}  // namespace kvtrie
#endif
