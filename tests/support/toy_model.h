// A made-up model with a profile that fits it, so that the codecs can be tested with no PyTorch.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "kernels/format/profile.h"
#include "tests/support/owned_kv.h"
#include "tests/support/packing.h"
#include "tests/support/tensor_builder.h"

namespace kvtrie::test {

// Laplace distributions, of which the table `unit` has a deviation of one.
std::vector<int16_t> LaplaceTables(int count, int unit);

// A token's KV is its own row of a table plus a slowly drifting state that depends on every token before it, with
// the keys rotated. The profile's transform is a signed permutation, so a value is off by about a step at most.
class ToyModel : public TensorBuilder {
 public:
  static constexpr Token kVocabulary = 200;
  static constexpr const char* kCheckpoint = "toy";

  explicit ToyModel(DType dtype = DType::kBFloat16) : ToyModel(AwkwardGeometry(dtype)) {}

  // It needs four layers, none much narrower than the awkward ones.
  explicit ToyModel(Geometry geometry);

  [[nodiscard]] const Geometry& geometry() const { return geometry_; }

  static float Step(Quality quality) { return 0.1F * static_cast<float>(quality); }

  // No value is further from its original than this: a pair of keys, each off by 0.62 steps and a little, rotated.
  static float Tolerance(Quality quality) { return Step(quality) + 0.04F; }

  // Rounding what was decoded to fp8 may double its error, since the original is one of the values that it can take.
  static float Tolerance(Quality quality, DType dtype) {
    return Tolerance(quality) * (ElementBytes(dtype) == 1 ? 2.0F : 1.0F);
  }

  static std::vector<Token> Text(uint32_t seed, size_t tokens);

  // Makes the state depend on the last few dozen tokens, and only faintly on the rest, as in a real model.
  void Forget() { forgets_ = true; }

  // Without it the profile is of format 1, and a first token is sent as it is.
  static constexpr float kFirstTokenStep = 0.0625F;
  void ModelFirstToken();

  [[nodiscard]] OwnedKv Prefill(std::span<const Token> tokens, Layout layout = Layout::kHeadsFirst) const;

  // Tests may change its tensors first.
  [[nodiscard]] Result<std::shared_ptr<const Profile>> MakeProfile() const;

 private:
  static constexpr size_t kFeatures = 21;
  static constexpr float kPredictorScale = 5e-5F;
  static constexpr float kMean = 0.5F;
  static constexpr float kNovelty = 0.15F;
  static constexpr float kFaint = 0.02F;

  [[nodiscard]] int Weight(size_t feature, size_t column) const { return weights_[column * kFeatures + feature]; }

  void AddProfile();
  void AddLayers();
  void AddGroup(size_t group, uint32_t layer_begin, uint32_t layer_end, size_t chain_rows);
  void AddSpan(size_t span, uint32_t layer_begin, uint32_t first_group_end);
  void AddLadder();
  void SetWeights(const std::string& name, const PackedWeights& weights, std::optional<float> scale = std::nullopt);

  Geometry geometry_;
  bool forgets_ = false;
  std::vector<int8_t> features_;
  std::vector<int8_t> weights_;
  std::vector<std::vector<float>> row_of_token_;
};

}  // namespace kvtrie::test
