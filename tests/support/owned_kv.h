// KV in the memory layouts that engines use, addressed here without the product's own code.
#pragma once

#include <functional>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/kv_view.h"
#include "common/base/token_range.h"

namespace kvtrie::test {

enum class Layout : uint8_t {
  kHeadsFirst,           // [head][token][dim], as in transformers.
  kPaged,                // [page][token][head][dim], in shuffled pages.
  kPagedKeysTransposed,  // [page][head][dim][token] for keys, as in vLLM on a CPU.
};

// Layers of different shapes: whole, partial and neighbouring RoPE and none, and dims that fill no vector.
Geometry AwkwardGeometry(DType dtype);

class OwnedKv {
 public:
  static constexpr uint8_t kUntouched = 0xA5;

  OwnedKv(Geometry geometry, uint32_t tokens, Layout layout = Layout::kHeadsFirst);
  OwnedKv(OwnedKv&&) = default;

  [[nodiscard]] const KvView& view() const { return view_; }
  [[nodiscard]] KvView First(uint32_t tokens) const;

  // A token's row: for each layer all heads' keys, then all heads' values.
  [[nodiscard]] std::vector<float> Row(uint32_t token) const;
  void SetRow(uint32_t token, const std::vector<float>& row);

  // The rows' elements, bit for bit.
  [[nodiscard]] Bytes Bits(TokenRange range) const;
  void SetBits(uint32_t token, ByteSpan row);

  [[nodiscard]] bool Untouched(TokenRange range) const;

 private:
  void ForEachElement(uint32_t token, const std::function<void(uint8_t*)>& visit) const;

  Geometry geometry_;
  std::vector<Bytes> memory_;
  KvView view_;
};

// The largest difference between two values in these rows.
float LargestError(const OwnedKv& one, const OwnedKv& other, TokenRange range);

}  // namespace kvtrie::test
