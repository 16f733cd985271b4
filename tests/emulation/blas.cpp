// It is built without the sanitizer, for speed. The matrices pass through memcpy, which that checks all the same.
#include <cublasLt.h>
#include <dlfcn.h>

#include <cstring>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "common/base/dtype.h"
#include "kernels/cuda/launch/cublas_lt.h"
#include "tests/emulation/emulation.h"

struct EmulatedBlas {
  int device = 0;
  std::set<std::pair<cudaDataType, uint32_t>> loaded_kernels;
};

struct EmulatedOperation {
  cublasComputeType_t compute;
  cudaDataType scale;
  cublasOperation_t first = CUBLAS_OP_N;
};

struct EmulatedLayout {
  cudaDataType type;
  uint64_t rows;
  uint64_t columns;
  int64_t stride;
};

struct EmulatedPreference {};

namespace {

using kvtrie::emulation::BlasCounts;
using kvtrie::emulation::BlasFault;
using Layout = EmulatedLayout;

std::mutex blas_mutex;
BlasCounts blas_counts;
std::array<BlasFault, 3> blas_faults{};

BlasFault FaultOf(cudaDataType type) {
  const std::scoped_lock lock(blas_mutex);
  return blas_faults.at(type);
}

size_t BytesOf(cudaDataType type) {
  if (type == CUDA_R_8I) return 1;
  return type == CUDA_R_16F || type == CUDA_R_16BF ? 2 : 4;
}

size_t StrideBytes(const Layout& layout) { return static_cast<size_t>(layout.stride) * BytesOf(layout.type); }

bool SuitsTensorCores(const Layout& layout) {
  return layout.rows > 0 && layout.columns > 0 && layout.rows <= static_cast<uint64_t>(layout.stride) &&
         layout.rows * BytesOf(layout.type) % 16 == 0 && StrideBytes(layout) % 16 == 0;
}

bool IsSupported(const EmulatedOperation& operation, const Layout* a, const Layout* b, const Layout* c,
                 const Layout* d) {
  return operation.first == CUBLAS_OP_T && a->type == b->type && d->type == operation.scale && c == d &&
         (a->type == CUDA_R_8I) == (d->type == CUDA_R_32I) && a->rows == b->rows && d->rows == a->columns &&
         d->columns == b->columns && SuitsTensorCores(*a) && SuitsTensorCores(*b) && SuitsTensorCores(*d) &&
         FaultOf(a->type) != BlasFault::kRefuses;
}

const std::vector<float>& Halves() {
  static const std::vector<float> kValues = [] {
    std::vector<float> values(1 << 16);
    for (size_t bits = 0; bits < values.size(); ++bits)
      values[bits] = kvtrie::Float16ToFloat(static_cast<uint16_t>(bits));
    return values;
  }();
  return kValues;
}

// A tile's sums fill twelve registers of AVX. This many products of bytes add up exactly as floats.
constexpr size_t kTileRows = 16;
constexpr size_t kTileColumns = 6;
constexpr size_t kDepth = 384;

using Tile = std::array<std::array<float, kTileRows>, kTileColumns>;

// Up to kDepth rows from `inner` on, of `Columns` columns, as floats by [row][column].
template <size_t Columns>
void Pack(const void* data, const Layout& layout, size_t inner, size_t first, float* packed) {
  const float* const halves = Halves().data();
  const size_t depth = std::min(kDepth, layout.rows - inner);
  const size_t bytes = BytesOf(layout.type);
  std::array<uint16_t, kDepth> words{};
  const auto fill = [&](size_t column, const auto& value) {
    for (size_t row = 0; row < depth; ++row) packed[row * Columns + column] = value(row);
  };
  for (size_t column = 0; column < std::min(Columns, layout.columns - first); ++column) {
    std::memcpy(words.data(),
                static_cast<const uint8_t*>(data) + (first + column) * StrideBytes(layout) + inner * bytes,
                depth * bytes);
    if (layout.type == CUDA_R_8I) {
      fill(column, [&](size_t row) { return static_cast<float>(reinterpret_cast<const int8_t*>(words.data())[row]); });
    } else if (layout.type == CUDA_R_16F) {
      fill(column, [&](size_t row) { return halves[words[row]]; });
    } else {
      fill(column, [&](size_t row) { return kvtrie::BFloat16ToFloat(words[row]); });
    }
  }
}

// Each product is exact as a float, so the sums are the same with FMA and without.
#ifdef __x86_64__
[[gnu::target_clones("fma", "default")]]
#endif
void MultiplyTile(const float* left, const float* right, size_t depth, Tile& tile) {
  using Vector [[gnu::vector_size(32)]] = float;
  struct Column {
    Vector low;
    Vector high;
  };
  std::array<Column, kTileColumns> sums{};
  for (size_t inner = 0; inner < depth; ++inner) {
    Vector low;
    Vector high;
    std::memcpy(&low, left + inner * kTileRows, sizeof(low));
    std::memcpy(&high, left + inner * kTileRows + kTileRows / 2, sizeof(high));
#pragma GCC unroll 6
    for (size_t column = 0; column < kTileColumns; ++column) {
      sums[column].low += low * right[inner * kTileColumns + column];
      sums[column].high += high * right[inner * kTileColumns + column];
    }
  }
  std::memcpy(tile.data(), sums.data(), sizeof(tile));
}

template <typename Sum>
void MultiplyTransposed(Sum alpha, const void* a, Layout a_layout, const void* b, Layout b_layout, void* d,
                        Layout d_layout) {
  const size_t row_tiles = (d_layout.rows + kTileRows - 1) / kTileRows;
  const size_t column_tiles = (d_layout.columns + kTileColumns - 1) / kTileColumns;
  std::vector<float> left(kDepth * kTileRows);
  std::vector<float> right(column_tiles * kDepth * kTileColumns);
  std::vector<std::array<Sum, kTileRows>> sums(row_tiles * column_tiles * kTileColumns);  // By [row tile][column].
  Tile tile{};
  for (size_t inner = 0; inner < a_layout.rows; inner += kDepth) {
    for (size_t column = 0; column < d_layout.columns; column += kTileColumns)
      Pack<kTileColumns>(b, b_layout, inner, column, &right[column * kDepth]);
    auto next = sums.begin();
    for (size_t row = 0; row < d_layout.rows; row += kTileRows) {
      Pack<kTileRows>(a, a_layout, inner, row, left.data());
      for (size_t column = 0; column < d_layout.columns; column += kTileColumns) {
        MultiplyTile(left.data(), &right[column * kDepth], std::min(kDepth, a_layout.rows - inner), tile);
        for (const auto& part : tile) {
          for (size_t index = 0; index < kTileRows; ++index) (*next)[index] += static_cast<Sum>(part[index]);
          ++next;
        }
      }
    }
  }
  std::vector<Sum> line(d_layout.rows);
  for (size_t column = 0; column < d_layout.columns; ++column) {
    for (size_t row = 0; row < line.size(); ++row)
      line[row] = alpha * sums[row / kTileRows * column_tiles * kTileColumns + column][row % kTileRows];
    if (column + 1 == d_layout.columns && FaultOf(a_layout.type) == BlasFault::kMiscalculates) line.back() += 1;
    std::memcpy(static_cast<uint8_t*>(d) + column * StrideBytes(d_layout), line.data(), line.size() * sizeof(Sum));
  }
}

cublasStatus_t SupportedIf(bool holds) { return holds ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED; }

template <typename T>
cublasStatus_t Created(T** object, T value) {
  *object = new T(std::move(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t Destroyed(T* object) {
  delete object;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

namespace kvtrie::emulation {

BlasCounts TakeBlasCounts() {
  const std::scoped_lock lock(blas_mutex);
  return std::exchange(blas_counts, {});
}

void SetBlasFault(size_t number, BlasFault fault) {
  const std::scoped_lock lock(blas_mutex);
  blas_faults.at(number) = fault;
}

}  // namespace kvtrie::emulation

// This library itself, though the process may have the real one too.
kvtrie::Result<kvtrie::cuda::SharedLibrary> kvtrie::cuda::OpenCublasLt() {
  Dl_info own{};
  dladdr(&blas_counts, &own);
  return SharedLibrary::Open({own.dli_fname});
}

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "execution failed";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  int device = 0;
  cudaGetDevice(&device);
  return Created(handle, {device});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute,
                                        cudaDataType scale) {
  if (scale != (compute == CUBLAS_COMPUTE_32I ? CUDA_R_32I : CUDA_R_32F)) return SupportedIf(false);
  return Created(operation, {compute, scale});
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t stride) {
  return Created(layout, {type, rows, columns, stride});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return Created(preference, {});
}
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return Destroyed(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return Destroyed(operation); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return Destroyed(layout); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return Destroyed(preference); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t /*name*/,
                                              const void* value, size_t bytes) {
  operation->first = *static_cast<const cublasOperation_t*>(value);
  return SupportedIf(bytes == sizeof(int32_t));
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t /*preference*/,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void* /*value*/,
                                                    size_t bytes) {
  return SupportedIf(bytes == (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? sizeof(uint64_t) : sizeof(uint32_t)));
}

// Larger products get algorithms that do not take smaller ones.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t /*preference*/, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t* choices, int* count) {
  const uint64_t size = std::min(a->rows, a->columns);
  const uint32_t usual = size >= 128 && b->columns >= 256 ? 128 : 0;
  *choices = {{a->type, size >= 4096 ? 4096 : usual}, 0, CUBLAS_STATUS_SUCCESS};
  *count = IsSupported(*operation, a, b, c, d) ? 1 : 0;
  const std::scoped_lock lock(blas_mutex);
  ++blas_counts.heuristics;
  return SupportedIf(*count > 0);
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                                       cublasLtMatrixLayout_t d, const cublasLtMatmulAlgo_t* algo,
                                       cublasLtMatmulHeuristicResult_t* result) {
  result->workspaceSize = 0;
  return SupportedIf(IsSupported(*operation, a, b, c, d) && algo->type == a->type &&
                     std::min(a->rows, a->columns) >= algo->least_size);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* /*c*/, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algo, void* workspace,
                              size_t /*workspace_bytes*/, cudaStream_t stream) {
  int device = 0;
  cudaGetDevice(&device);
  for (const void* memory : std::initializer_list<const void*>{a, b, d, workspace}) {
    if (!kvtrie::emulation::IsOnCurrentDevice(memory) ||
        reinterpret_cast<uintptr_t>(memory) % (memory == workspace ? 256 : 16) != 0)
      return SupportedIf(false);
  }
  std::array<int32_t, 2> scales{};
  std::memcpy(scales.data(), alpha, sizeof(int32_t));
  std::memcpy(&scales[1], beta, sizeof(int32_t));
  cublasLtMatmulHeuristicResult_t checked{};
  if (handle->device != device || scales[1] != 0 ||
      cublasLtMatmulAlgoCheck(handle, operation, a_layout, b_layout, c_layout, d_layout, algo, &checked) !=
          CUBLAS_STATUS_SUCCESS)
    return SupportedIf(false);
  const auto multiply = [=, integers = operation->compute == CUBLAS_COMPUTE_32I,
                         layouts = std::array{*a_layout, *b_layout, *d_layout}] {
    integers ? MultiplyTransposed(scales[0], a, layouts[0], b, layouts[1], d, layouts[2])
             : MultiplyTransposed(std::bit_cast<float>(scales[0]), a, layouts[0], b, layouts[1], d, layouts[2]);
  };
  if (kvtrie::emulation::Enqueue(stream, multiply) != cudaSuccess) return CUBLAS_STATUS_EXECUTION_FAILED;
  const std::scoped_lock lock(blas_mutex);
  if (handle->loaded_kernels.emplace(algo->type, algo->least_size).second) ++blas_counts.kernel_loads;
  ++blas_counts.calls.at(algo->type);
  blas_counts.multiply_adds.at(algo->type) += a_layout->rows * a_layout->columns * b_layout->columns;
  return CUBLAS_STATUS_SUCCESS;
}
