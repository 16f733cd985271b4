// A made-up model with a profile that fits it, so that the codecs can be tested with no PyTorch.
#pragma once

#include <memory>
#include <span>

#include "kernels/format/profile.h"
#include "tests/support/owned_kv.h"

namespace kvtrie::test {

// A token's KV is its own row of a table plus a slowly drifting state that depends on every token before it, with
// the keys rotated. The profile's transform is a signed permutation, so a value is off by about a step at most.
class ToyModel {
 public:
  static constexpr Token kVocabulary = 200;
  static constexpr const char* kCheckpoint = "toy";

  explicit ToyModel(DType dtype = DType::kBFloat16);

  [[nodiscard]] const Geometry& geometry() const { return geometry_; }

  static float Step(Quality quality) { return 0.1F * static_cast<float>(quality); }

  // No value is further from its original than this: a pair of keys, each off by 0.62 steps and a little, rotated.
  static float Tolerance(Quality quality) { return Step(quality) + 0.04F; }

  static std::vector<Token> Text(uint32_t seed, size_t tokens);

  [[nodiscard]] OwnedKv Prefill(std::span<const Token> tokens, Layout layout = Layout::kHeadsFirst) const;

  // Tests may change these before they make a profile of them.
  template <typename T>
  void SetTensor(const std::string& name, std::vector<uint64_t> shape, const std::vector<T>& values) {
    const ByteSpan bytes = BytesOf(std::span(values));
    tensors_[name] = {kTensorDType<T>, std::move(shape), memory_->emplace_back(bytes.begin(), bytes.end())};
  }
  [[nodiscard]] TensorMap& tensors() { return tensors_; }
  [[nodiscard]] const TensorMap& tensors() const { return tensors_; }

  [[nodiscard]] Result<std::shared_ptr<const Profile>> MakeProfile() const;

 private:
  void AddLayers();
  void AddGroup(size_t group, size_t width);
  void AddTables(Quality quality);

  Geometry geometry_;
  std::vector<int8_t> features_;
  std::vector<std::vector<float>> row_of_token_;
  std::shared_ptr<std::vector<Bytes>> memory_;
  TensorMap tensors_;
};

}  // namespace kvtrie::test
