#include "kernels/cuda/launch/known_product.h"

#include <numeric>

#include "common/base/bytes.h"
#include "common/base/dtype.h"

namespace kvtrie::cuda {
namespace {

constexpr uint32_t kKnownRows = 133;
constexpr uint32_t kKnownOutputs = 160;
constexpr uint32_t kKnownInputs = 224;  // Then no sum has more bits than a float.
constexpr uint32_t kFactorStride = kKnownInputs + 32;
constexpr uint32_t kAnswerStride = kKnownOutputs + 4;
constexpr float kKnownScale = 0.5F;

}  // namespace

KnownProduct::KnownProduct()
    : factors_(size_t{kKnownRows + kKnownOutputs} * kFactorStride), answer_(size_t{kKnownRows} * kAnswerStride) {
  uint32_t state = 1;
  for (int8_t& factor : factors_) factor = static_cast<int8_t>((state = state * 1664525 + 1013904223) >> 24);
  for (size_t row = 0; row < kKnownRows; ++row) {
    const int8_t* const left = &factors_[row * kFactorStride];
    for (size_t output = 0; output < kKnownOutputs; ++output) {
      answer_[row * kAnswerStride + output] =
          std::inner_product(left, left + kKnownInputs, &factors_[(kKnownRows + output) * kFactorStride], 0);
    }
  }
}

Product KnownProduct::Upload(Number number, Queue& queue) const {
  const bool integers = number == Number::kInt8;
  std::vector<uint16_t> reals(integers ? 0 : factors_.size());
  for (size_t index = 0; index < reals.size(); ++index)
    reals[index] = (number == Number::kHalf ? FloatToFloat16 : FloatToBFloat16)(factors_[index]);
  const ByteSpan bytes = integers ? BytesOf(std::span(factors_)) : BytesOf(std::span(reals));
  auto* const left = queue.Take<uint8_t>(bytes.size());
  auto* const out = queue.Zeros<int32_t>(answer_.size());
  queue.Copy(left, bytes.data(), bytes.size(), cudaMemcpyHostToDevice);
  if (!queue.Finish().ok()) return {};
  const uint8_t* const right = left + bytes.size() / (kKnownRows + kKnownOutputs) * kKnownRows;
  return {left, kKnownRows,   kFactorStride, {right, number, kKnownOutputs, kKnownInputs, kFactorStride, kKnownScale},
          out,  kAnswerStride};
}

bool KnownProduct::IsAnswered(const Product& product, Queue& queue) const {
  std::vector<int32_t> found(answer_.size());
  queue.Copy(found.data(), product.out, found.size() * sizeof(int32_t), cudaMemcpyDeviceToHost);
  queue.Clear(product.out, found.size() * sizeof(int32_t));
  return queue.Finish().ok() && std::ranges::equal(found, answer_, [&](int32_t bits, int32_t sum) {
           return product.right.number == Number::kInt8
                      ? bits == sum
                      : std::bit_cast<float>(bits) == kKnownScale * static_cast<float>(sum);
         });
}

}  // namespace kvtrie::cuda
