#pragma once

#include <memory>
#include <span>

#include "kernels/format/profile.h"

namespace kvtrie::test {

// A profile's tensors, and the memory that they lie in.
class TensorBuilder {
 public:
  template <typename T>
  void SetTensor(const std::string& name, std::vector<uint64_t> shape, const std::vector<T>& values) {
    const ByteSpan bytes = BytesOf(std::span(values));
    tensors_[name] = {kTensorDType<T>, std::move(shape), memory_->emplace_back(bytes.begin(), bytes.end())};
  }

  template <typename T>
  void Fill(const std::string& name, size_t size, T value) {
    SetTensor(name, {size}, std::vector(size, value));
  }

  [[nodiscard]] TensorMap& tensors() { return tensors_; }
  [[nodiscard]] const TensorMap& tensors() const { return tensors_; }

  [[nodiscard]] ProfileSource Source(std::string checkpoint) const {
    return {.hash = {1}, .checkpoint = std::move(checkpoint), .tensors = tensors_, .memory = memory_};
  }

 private:
  std::shared_ptr<std::vector<Bytes>> memory_ = std::make_shared<std::vector<Bytes>>();
  TensorMap tensors_;
};

}  // namespace kvtrie::test
