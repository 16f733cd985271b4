#include "kernels/cuda/launch/preload.h"

#include "kernels/cuda/device/exact.h"
#include "kernels/cuda/device/predictive_decode.h"
#include "kernels/cuda/device/predictive_encode.h"
#include "kernels/cuda/device/raw.h"
#include "kernels/cuda/device/repack.h"
#include "kernels/cuda/device/turbo.h"
#include "kernels/cuda/launch/errors.h"

namespace kvtrie::cuda {
namespace {

template <typename... Args>
Status Preload(void (*... kernels)(Args)) {
  for (const void* kernel : {reinterpret_cast<const void*>(kernels)...}) {
    cudaFuncAttributes attributes{};
    KVTRIE_RETURN_IF_ERROR(Checked(cudaFuncGetAttributes(&attributes, kernel), "load the kernels"));
  }
  return {};
}

}  // namespace

// The emulation refuses to launch a kernel that is missing here.
Status PreloadKernels() {
  return Preload(GatherRaw, ScatterRaw, MeasureChunks, WriteChunks, CheckChunks, DecodeChunks, EncodeVectors,
                 CheckVectors, DecodeVectors, Repack, RepackConstants, FillTurns, OpenFrames, PlaceRows, DecodeStreams,
                 FillLeads, Dequantise, ScatterValues, FillFeatures, GatherResiduals, SumResiduals, SortResiduals,
                 GatherVerbatim, ChooseStandIns, WeighTokens, ChooseLevels, Quantise, AssessRows, FindSharedError,
                 SumFindings, EncodeStreams, WritePayloads);
}

}  // namespace kvtrie::cuda
