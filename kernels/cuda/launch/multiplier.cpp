#include "kernels/cuda/launch/multiplier.h"

#include <cmath>
#include <map>
#include <optional>

namespace kvtrie::cuda {
namespace {

// One direction of the classes of sizes: `count` of them, each 2^shift times the one before.
struct SizeSteps {
  size_t least = 0;
  size_t shift = 0;
  size_t count = 0;

  [[nodiscard]] uint32_t At(size_t step) const { return static_cast<uint32_t>(least << step * shift); }

  [[nodiscard]] size_t Nearest(size_t size) const {
    const double step = std::log2(static_cast<double>(size) / static_cast<double>(least)) / static_cast<double>(shift);
    return static_cast<size_t>(std::clamp(std::round(step), 0.0, static_cast<double>(count - 1)));
  }
};

constexpr SizeSteps kRowSteps = {64, 1, 8};
constexpr SizeSteps kOutputSteps = {128, 2, 4};
constexpr SizeSteps kInputSteps = {256, 2, 3};
constexpr size_t kSizeClasses = kRowSteps.count * kOutputSteps.count * kInputSteps.count;

size_t SizeClassOf(const Product& product) {
  return (kRowSteps.Nearest(product.rows) * kOutputSteps.count + kOutputSteps.Nearest(product.right.outputs)) *
             kInputSteps.count +
         kInputSteps.Nearest(product.right.inputs);
}

Product TypicalOf(size_t size_class, Number number) {
  const uint32_t inputs = kInputSteps.At(size_class % kInputSteps.count);
  const uint32_t outputs = kOutputSteps.At(size_class / kInputSteps.count % kOutputSteps.count);
  const uint32_t rows = kRowSteps.At(size_class / kInputSteps.count / kOutputSteps.count);
  return {nullptr, rows, inputs, {nullptr, number, outputs, inputs, inputs}, nullptr, outputs};
}

struct NumberKind {
  const char* name;
  cudaDataType factors;
  cudaDataType sums;
  cublasComputeType_t compute;
};

NumberKind KindOf(Number number) {
  if (number == Number::kInt8) return {"int8", CUDA_R_8I, CUDA_R_32I, CUBLAS_COMPUTE_32I};
  if (number == Number::kHalf) return {"fp16", CUDA_R_16F, CUDA_R_32F, CUBLAS_COMPUTE_32F};
  return {"bf16", CUDA_R_16BF, CUDA_R_32F, CUBLAS_COMPUTE_32F};
}

constexpr bool Succeeded(cublasStatus_t status) { return status == CUBLAS_STATUS_SUCCESS; }

}  // namespace

// One product, as cuBLASLt is told of it. That counts by columns, so to it the product is right^T * left, which is the
// one form that it has for bytes.
class Multiplier::Call {
 public:
  Call(const Multiplier& owner, const Product& product, std::span<uint8_t> workspace)
      : api_(owner.api_.get()), handle_(owner.handle_), product_(product), workspace_(workspace) {
    const DeviceMatrix& right = product.right;
    const NumberKind kind = KindOf(right.number);
    const cublasOperation_t transposed = CUBLAS_OP_T;
    is_described_ =
        Succeeded(api_->create_operation(&operation_, kind.compute, kind.sums)) &&
        Succeeded(api_->set_operation(operation_, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof(transposed))) &&
        Succeeded(api_->create_layout(&right_, kind.factors, right.inputs, right.outputs, right.stride)) &&
        Succeeded(api_->create_layout(&left_, kind.factors, right.inputs, product.rows,
                                      static_cast<int64_t>(product.left_stride))) &&
        Succeeded(api_->create_layout(&out_, kind.sums, right.outputs, product.rows,
                                      static_cast<int64_t>(product.out_stride)));
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  ~Call() {
    if (operation_ != nullptr) api_->destroy_operation(operation_);
    for (auto* const layout : {right_, left_, out_}) {
      if (layout != nullptr) api_->destroy_layout(layout);
    }
  }

  // One that split the inputs among blocks would suit only about as many of them.
  [[nodiscard]] std::optional<cublasLtMatmulAlgo_t> AskHeuristic() const {
    cublasLtMatmulPreference_t preference = nullptr;
    if (!is_described_ || !Succeeded(api_->create_preference(&preference))) return std::nullopt;
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      return Succeeded(api_->set_preference(preference, name, &value, sizeof(value)));
    };
    constexpr uint32_t kAlignment = 16;
    cublasLtMatmulHeuristicResult_t choice{};
    int choices = 0;
    const bool found =
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, kAlignment) &&
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, kAlignment) &&
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, kAlignment) &&
        prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, kAlignment) &&
        prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_NONE}) &&
        prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_.size()}) &&
        Succeeded(api_->heuristic(handle_, operation_, right_, left_, out_, out_, preference, 1, &choice, &choices));
    api_->destroy_preference(preference);
    return found && choices > 0 && Succeeded(choice.state) ? std::optional(choice.algo) : std::nullopt;
  }

  [[nodiscard]] cublasStatus_t Run(const cublasLtMatmulAlgo_t& algorithm, cudaStream_t stream) const {
    cublasLtMatmulHeuristicResult_t needs{};
    if (!is_described_ || !Succeeded(api_->check(handle_, operation_, right_, left_, out_, out_, &algorithm, &needs)) ||
        needs.workspaceSize > workspace_.size())
      return CUBLAS_STATUS_NOT_SUPPORTED;
    const int32_t one = 1;
    const int32_t zero = 0;  // As a float too.
    const DeviceMatrix& right = product_.right;
    const void* const alpha = right.number == Number::kInt8 ? static_cast<const void*>(&one) : &right.scale;
    return api_->multiply(handle_, operation_, alpha, right.data, right_, product_.left, left_, &zero, product_.out,
                          out_, product_.out, out_, &algorithm, workspace_.data(), workspace_.size(), stream);
  }

 private:
  const CublasLt* api_;
  cublasLtHandle_t handle_;
  Product product_;
  std::span<uint8_t> workspace_;
  cublasLtMatmulDesc_t operation_ = nullptr;
  cublasLtMatrixLayout_t right_ = nullptr;
  cublasLtMatrixLayout_t left_ = nullptr;
  cublasLtMatrixLayout_t out_ = nullptr;
  bool is_described_ = false;
};

std::shared_ptr<Multiplier> Multiplier::Shared() {
  static Mutex mutex;
  static std::map<int, std::weak_ptr<Multiplier>> by_device;
  int device = 0;
  cudaGetDevice(&device);
  const MutexLock lock(mutex);
  std::shared_ptr<Multiplier> shared = by_device[device].lock();
  if (!shared) by_device[device] = shared = std::make_shared<Multiplier>();
  return shared;
}

Multiplier::~Multiplier() {
  if (handle_ != nullptr) api_->destroy(handle_);
}

Status Multiplier::Prepare(Queue& queue) {
  const MutexLock lock(mutex_);
  if (is_prepared_ || !Passed(retry_at_)) return refusal_;
  refusal_ = {};
  Status status = Start();
  const KnownProduct known;
  for (const Number number : {Number::kInt8, Number::kHalf, Number::kBFloat}) {
    const Queue::Level level = queue.level();
    if (status.ok()) status = Choose(number, known, queue);
    KVTRIE_RETURN_IF_ERROR(queue.Finish());  // That says nothing of cuBLASLt, so the next call tries again.
    queue.Rewind(level);
  }
  is_prepared_ = status.ok();
  retry_at_ = status.code() == Code::kDamaged ? Deadline::max() : After(std::chrono::minutes(1));
  if (!status.ok()) refusal_ = Error(Code::kExhausted, "the GPU cannot run the codec predictive: ", status.message());
  return refusal_;
}

Status Multiplier::Start() {
  if (handle_ != nullptr) return {};
  Result<SharedLibrary> library = OpenCublasLt();
  KVTRIE_RETURN_IF_ERROR(library.status());
  api_ = std::make_unique<CublasLt>(CublasLt{*std::move(library)});
  KVTRIE_RETURN_IF_ERROR(api_->library.status());
  cublasLtHandle_t handle = nullptr;
  if (const cublasStatus_t status = api_->create(&handle); !Succeeded(status))
    return Error(Code::kUnavailable, "cuBLASLt failed to start: ", api_->status_string(status));
  handle_ = handle;
  return {};
}

// A class whose own algorithm does not run the known product gets the one that was chosen for that.
Status Multiplier::Choose(Number number, const KnownProduct& known, Queue& queue) {
  const Product trial = known.Upload(number, queue);
  KVTRIE_RETURN_IF_ERROR(queue.status());
  const std::span<uint8_t> workspace = queue.scratch().blas_workspace;
  const Call call(*this, trial, workspace);
  Algorithms chosen;
  for (size_t step = 0; step <= kSizeClasses; ++step) {
    const std::optional<cublasLtMatmulAlgo_t> algorithm =
        Call(*this, step == 0 ? trial : TypicalOf(step - 1, number), workspace).AskHeuristic();
    const auto is_same = [&](const auto& other) { return std::memcmp(&other, &*algorithm, sizeof(other)) == 0; };
    const size_t index =
        algorithm ? static_cast<size_t>(std::ranges::find_if(chosen.tried, is_same) - chosen.tried.begin()) : 0;
    if (algorithm && index == chosen.tried.size() && Succeeded(call.Run(*algorithm, queue.stream()))) {
      if (!known.IsAnswered(trial, queue)) return Damaged("cuBLASLt got a product in ", KindOf(number).name, " wrong");
      chosen.tried.push_back(*algorithm);
    }
    if (step > 0) chosen.by_class.push_back(index < chosen.tried.size() ? index : 0);
  }
  if (chosen.tried.empty()) return Error(Code::kUnavailable, "cuBLASLt refuses products in ", KindOf(number).name);
  by_number_.at(static_cast<size_t>(number)) = std::move(chosen);
  return {};
}

Status Multiplier::Multiply(const Product& product, std::span<uint8_t> workspace, cudaStream_t stream) const {
  if (!is_prepared_) return Error(Code::kExhausted, "cuBLASLt has not been tried on this GPU");
  const auto& [tried, by_class] = by_number_.at(static_cast<size_t>(product.right.number));
  const Call call(*this, product, workspace);
  cublasStatus_t status = call.Run(tried[by_class[SizeClassOf(product)]], stream);
  for (size_t index = 0; index < tried.size() && status == CUBLAS_STATUS_NOT_SUPPORTED; ++index)
    status = call.Run(tried[index], stream);
  if (Succeeded(status)) return {};
  return Error(status == CUBLAS_STATUS_EXECUTION_FAILED ? Code::kUnavailable : Code::kExhausted,
               "cuBLASLt failed to multiply: ", api_->status_string(status));
}

}  // namespace kvtrie::cuda
