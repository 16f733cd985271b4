// How kernels see a batch of frames. Every pointer is to device memory. In a grid, y counts the frames.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "common/base/kv_view.h"

namespace kvtrie::cuda {

inline constexpr uint32_t kWarpThreads = 32;
inline constexpr uint32_t kBlockWarps = 4;
inline constexpr uint32_t kBlockThreads = kBlockWarps * kWarpThreads;

// Where one token lies. A strided view is one page.
struct alignas(8) RowPlace {
  uint32_t page = 0;  // A decoder leaves a row with kNoPage unwritten, and an encoder is given none.
  uint32_t offset = 0;
};

// The keys or the values of one head. Strides count bytes.
struct Slot {
  uint8_t* data = nullptr;  // Null for a head that is left to another rank.
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t dim_stride = 0;
  uint32_t dim = 0;
  uint32_t column = 0;  // Where it starts in a row of the frame.
  float scale = 1;      // An element stands for itself times this. Only predictive applies it.
  uint16_t table = 0;
  bool holds_keys = false;
  bool has_octets = false;  // Each eight dimensions lie side by side, aligned for the widest load.
};

struct Frame {
  const Slot* slots = nullptr;
  const RowPlace* places = nullptr;  // [wanted row][table]

  // Kernels load the aligned eight bytes around any of its bytes, and leave unchanged those that are not its own.
  uint8_t* payload = nullptr;
  uint32_t size = 0;  // For an encoder, the room.

  uint32_t tables = 0;
  uint32_t slot_count = 0;
  uint32_t width = 0;
  uint32_t first_token = 0;
  uint32_t rows = 0;
  uint32_t wanted_rows = 0;  // A reader may stop before the frame does.
};

enum class FrameStatus : uint8_t {
  kOk,
  kDamaged,  // Nothing of it was written.
  kNewer,    // Of a later release's format.
  kRefused,  // The codec cannot hold this KV.
};

struct Report {
  uint32_t size = 0;  // Of the payload that an encoder wrote.
  FrameStatus status = FrameStatus::kOk;
};

struct Batch {
  const Frame* frames = nullptr;
  Report* reports = nullptr;  // They start as zeros.
  DType dtype = DType::kBFloat16;
  uint32_t element_bytes = 0;
};

}  // namespace kvtrie::cuda
