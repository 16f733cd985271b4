// What each kernel may run for 256 tokens and 8 layers of Llama-3.1-8B, which is one frame of the codec predictive. A
// test holds nvcc's PTX to it, and the estimate of an H100's time rests on it.
#pragma once

#include <array>
#include <string_view>

#include "kernels/parallel/accelerator.h"

namespace kvtrie::test {

inline constexpr uint32_t kBudgetedLayers = 8;

// In thousands of warp instructions, as in emulation::KernelCounts. Each is about 5% above what CUDA 13.0 gives.
struct KernelBudget {
  std::string_view work;
  std::string_view kernel;
  double instructions = 0;
  double serial = 0;
};

inline constexpr auto kKernelBudgets = std::to_array<KernelBudget>({
    {"raw encode", "GatherRaw", 2710, 5.3},
    {"raw decode", "ScatterRaw", 2870, 5.6},
    {"exact encode", "MeasureChunks", 4600, 9},
    {"exact encode", "WriteChunks", 6150, 12.2},
    {"exact decode", "CheckChunks", 277, 2.2},
    {"exact decode", "DecodeChunks", 4600, 9.7},
    {"turbo encode", "EncodeVectors", 90500, 177},
    {"turbo decode", "CheckVectors", 139, 0.28},
    {"turbo decode", "DecodeVectors", 70000, 137},
    {"predictive encode", "FillTurns", 50, 0.2},
    {"predictive encode", "FillFeatures", 77, 0.3},
    {"predictive encode", "GatherResiduals", 1225, 22.3},
    {"predictive encode", "SumResiduals", 605, 2.4},
    {"predictive encode", "WeighTokens", 201, 0.79},
    {"predictive encode", "ChooseLevels", 15, 2.6},
    {"predictive encode", "SortResiduals", 122, 0.48},
    {"predictive encode", "Quantise", 4830, 136},
    {"predictive encode", "AssessRows", 1160, 2.3},
    {"predictive encode", "FindSharedError", 45, 2.8},
    {"predictive encode", "SumFindings", 3.5, 3.5},
    {"predictive encode", "GatherVerbatim", 119, 0.24},
    {"predictive encode", "EncodeStreams", 2400, 155},
    {"predictive encode", "WritePayloads", 44, 0.69},
    {"predictive decode", "OpenFrames", 4.5, 4.5},
    {"predictive decode", "PlaceRows", 18.4, 3.1},
    {"predictive decode", "DecodeStreams", 2400, 157},
    {"predictive decode", "FillLeads", 276, 1.32},
    {"predictive decode", "Dequantise", 3660, 111},
    {"predictive decode", "ScatterValues", 640, 6.6},
    {"loading a decoder", "Repack", 58500, 3.8},
    {"loading a decoder", "RepackConstants", 14, 0.11},
    {"eight tokens without ids", "ChooseStandIns", 5470, 1370},
});

// Billions of multiply-adds, in int8 and in 16 bits. A larger batch pads its rows less.
struct ProductBudget {
  double narrow = 0;
  double wide = 0;
};

constexpr ProductBudget ProductBudgetOf(Direction direction) {
  return direction == Direction::kEncode ? ProductBudget{4.4, 8.5} : ProductBudget{2.1, 10.1};
}

}  // namespace kvtrie::test
