// An estimate of an H100's time for Llama-3.1-8B, for machines without a GPU. docs/gpu.md gives its grounds and its
// error.
#pragma once

#include <cmath>

#include "common/base/limits.h"
#include "tests/support/kernel_budgets.h"

namespace kvtrie::test {

// For the codecs exact and predictive, on a client's lanes at the default gpu_memory. It leaves out PCIe and the host.
inline double EstimatedH100Seconds(CodecId codec, Direction direction, uint32_t tokens, uint32_t layers) {
  constexpr double kInstructionSeconds = 1 / 0.5e12;
  constexpr double kSerialSeconds = 3e-9;
  constexpr double kWideMultiplyAddSeconds = 1 / 300e12;
  const bool lossy = codec == CodecId::kPredictive;
  const bool encodes = direction == Direction::kEncode;
  const double frames = std::ceil(static_cast<double>(tokens) / kBlockTokens) * layers / kBudgetedLayers;

  // The frames that a lane takes at once. An encoder runs their spans one after another.
  const double lossy_batch = encodes ? 20 : 24;
  const double batch = lossy ? lossy_batch : 2;
  const double passes = lossy && encodes ? std::ceil(static_cast<double>(layers) / kBudgetedLayers) : 1;

  // It starts as what the launches and waits of a pass take.
  double serial = lossy ? 0.3e-3 : 0.05e-3;
  double busy = 0;
  for (const KernelBudget& budget : kKernelBudgets) {
    if (budget.work != Concat(lossy ? "predictive" : "exact", encodes ? " encode" : " decode")) continue;
    busy += 1e3 * budget.instructions * kInstructionSeconds;
    serial += 1e3 * budget.serial * kSerialSeconds;
  }
  const ProductBudget products = lossy ? ProductBudgetOf(direction) : ProductBudget();
  busy += 1e9 * (products.wide + products.narrow / 2) * kWideMultiplyAddSeconds;
  return frames * busy + std::ceil(frames / batch / kMostLanes) * passes * serial;
}

}  // namespace kvtrie::test
