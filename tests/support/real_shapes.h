// Made-up models of real geometries, whose frames cost the GPU what real ones do.
#pragma once

#include <memory>
#include <ostream>

#include "common/base/limits.h"
#include "kernels/format/profile.h"

namespace kvtrie::test {

struct RealShape {
  const char* name = nullptr;
  uint32_t layers = 0;
  uint32_t heads = 0;
  uint32_t key_dim = 0;
  uint32_t value_dim = 0;

  [[nodiscard]] Geometry MakeGeometry(uint32_t most_layers = kMaxLayers) const;

  friend std::ostream& operator<<(std::ostream& out, const RealShape& shape) { return out << shape.name; }
};

inline constexpr RealShape kLlama8B = {"Llama-3.1-8B", 32, 8, 128, 128};
inline constexpr RealShape kLlama70B = {"Llama-3.1-70B", 80, 8, 128, 128};
inline constexpr RealShape kDeepSeekV3 = {"DeepSeek-V3", 61, 1, 64, 512};

// The second makes a quarter of Llama-3.1-8B's frames take a second attempt. With real text, a ninth do.
enum class Guarding : uint8_t { kAcceptsAll, kRefinesFirstSpan };

// Its matrices are dense and random, so its frames do not decode to their source. For KV of unit Gaussians, a token
// sends about 22% of its columns, as SmolLM2-135M does at `high`, with about 1.5 bits in each.
ProfileSource RandomProfile(const Geometry& geometry, Guarding guarding = Guarding::kAcceptsAll);

// Of that profile's vocabulary. Half of them repeat an earlier one.
std::vector<Token> RepetitiveTokens(uint32_t count);

}  // namespace kvtrie::test
