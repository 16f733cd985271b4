// KV in the memory layouts that engines use, addressed here without the product's own code.
#pragma once

#include <functional>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/kv_view.h"
#include "common/base/token_range.h"
#include "kernels/codecs/codec.h"

namespace kvtrie::test {

enum class Layout : uint8_t {
  kHeadsFirst,           // [head][token][dim], as in transformers.
  kPaged,                // [page][token][head][dim], in shuffled pages.
  kPagedKeysTransposed,  // [page][head][dim][token] for keys, as in vLLM on a CPU.

  // vLLM's on a GPU. In the fused ones each vector of keys is followed by its values, which is also how a latent lies.
  kPagedFused,             // [page][head][token][keys, values]
  kPagedFusedTokensFirst,  // [page][token][head][keys, values]
  kPagedFusedHeadsFirst,   // [head][page][token][keys, values]
  kPagedFusedAllLayers,    // [page][layer][head][token][keys, values]
  kPagedHalves,            // [page][keys, values][token][head][dim]
};

inline constexpr std::array kAllLayouts = {Layout::kHeadsFirst, Layout::kPaged, Layout::kPagedKeysTransposed};
inline constexpr std::array kEngineLayouts = {Layout::kPagedFused,
                                              Layout::kPagedFusedTokensFirst,
                                              Layout::kPagedFusedHeadsFirst,
                                              Layout::kPagedFusedAllLayers,
                                              Layout::kPagedHalves,
                                              Layout::kHeadsFirst,
                                              Layout::kPaged,
                                              Layout::kPagedKeysTransposed};

// Layers of different shapes: whole, partial and neighbouring RoPE and none, and dims that fill no vector.
Geometry AwkwardGeometry(DType dtype);

// For ranks: two layers of eight heads, one of two and one of one. And four of one head, as latent attention has.
Geometry EightHeads();
Geometry Latents();

// In fp8, with scales that differ by layer and plane, lie on both sides of 1, and are no powers of two.
Geometry ScaledFloat8(Geometry geometry, DType dtype = DType::kFloat8E4M3);

class OwnedKv {
 public:
  static constexpr uint8_t kUntouched = 0xA5;

  OwnedKv(Geometry geometry, uint32_t tokens, Layout layout = Layout::kHeadsFirst);
  OwnedKv(OwnedKv&&) = default;

  [[nodiscard]] const Geometry& geometry() const { return geometry_; }
  [[nodiscard]] const KvView& view() const { return view_; }
  [[nodiscard]] KvView First(uint32_t tokens) const;

  [[nodiscard]] std::span<Bytes> memory() { return memory_; }

  // With no prompt.
  [[nodiscard]] KvSlice Slice(TokenRange range, const Part& part) const {
    return {&geometry_, &view_, part, range, {}};
  }
  [[nodiscard]] KvSlice Slice(TokenRange range) const { return Slice(range, geometry_.whole()); }

  // A token's row: for each layer all heads' keys, then all heads' values. Scales are applied.
  [[nodiscard]] std::vector<float> Row(uint32_t token) const;
  void SetRow(uint32_t token, const std::vector<float>& row);

  // The rows' elements, bit for bit.
  [[nodiscard]] Bytes Bits(TokenRange range) const;
  void SetBits(uint32_t token, ByteSpan row);

  // For two of one layout.
  [[nodiscard]] bool SameMemory(const OwnedKv& other) const { return memory_ == other.memory_; }

  [[nodiscard]] bool Untouched(TokenRange range) const;

 private:
  void AddFusedLayers(Layout layout);
  void ForEachElement(uint32_t token, const std::function<void(uint8_t* element, float scale)>& visit) const;

  Geometry geometry_;
  std::vector<Bytes> memory_;
  KvView view_;
};

// Independent values of unit variance, the same on every call.
OwnedKv GaussianKv(const Geometry& geometry, uint32_t tokens, Layout layout = Layout::kHeadsFirst);

// The squared error of these rows over the source's sum of squares.
double RelativeSquaredError(const OwnedKv& restored, const OwnedKv& source, TokenRange range);

// The largest difference between two values in these rows.
float LargestError(const OwnedKv& one, const OwnedKv& other, TokenRange range);

}  // namespace kvtrie::test
