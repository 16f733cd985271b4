// One codec on the GPU, beside its scalar twin.
#pragma once

#include "kernels/backends/scalar/scalar_backend.h"
#include "kernels/codecs/registry.h"
#include "kernels/parallel/accelerator.h"
#include "tests/support/checks.h"
#include "tests/support/gpu_kv.h"

namespace kvtrie::test {

inline Deadline Patiently() { return After(std::chrono::minutes(4)); }

inline std::unique_ptr<Accelerator> OpenWhole(const Geometry& geometry, uint64_t memory = 96 * kMiB) {
  return Must(KvtrieGpuLibrary()->open({TestGpu(), memory, geometry, {geometry.whole()}, {geometry.whole()}}));
}

inline std::shared_ptr<const Codec> ScalarCodec(CodecId id, Quality quality = Quality::kExact,
                                                std::shared_ptr<const Profile> profile = nullptr,
                                                std::optional<TurboWidths> widths = std::nullopt) {
  return Must(MakeCodec(id, quality, std::move(profile), ScalarBackend(), widths));
}

inline Bytes EncodeOnCpu(const Codec& codec, const KvSlice& slice) {
  Bytes payload;
  Must(codec.Encode(slice, payload));
  return payload;
}

inline Result<Bytes> EncodeOnGpu(Accelerator& gpu, const Codec& codec, const KvSlice& slice) {
  std::array jobs = {EncodeJob{slice}};
  gpu.Encode(codec.spec(), jobs, Patiently());
  KVTRIE_RETURN_IF_ERROR(jobs[0].status);
  return jobs[0].out;
}

inline Status DecodeOnGpu(Accelerator& gpu, const Codec& codec, ByteSpan payload, const KvSlice& slice, uint32_t stop) {
  std::array jobs = {DecodeJob{codec.spec(), slice, stop, payload}};
  gpu.Decode(jobs, Patiently());
  return jobs[0].status;
}

}  // namespace kvtrie::test
