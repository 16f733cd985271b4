#include "tests/support/owned_kv.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "tests/support/random.h"

namespace kvtrie::test {
namespace {

constexpr uint32_t kPageTokens = 12;

Rope RopeOf(size_t pairs, RopePairing pairing) {
  Rope rope = {.frequencies = std::vector<float>(pairs), .pairing = pairing};
  for (size_t pair = 0; pair < pairs; ++pair) rope.frequencies[pair] = std::pow(0.7F, static_cast<float>(pair));
  return rope;
}

}  // namespace

Geometry AwkwardGeometry(DType dtype) {
  return {dtype,
          {{2, 64, 32, RopeOf(32, RopePairing::kSplitHalves)},
           {1, 45, 19, RopeOf(19, RopePairing::kNeighbours)},
           {3, 7, 5, {}},
           {1, 40, 0, RopeOf(17, RopePairing::kSplitHalves)}}};
}

Geometry EightHeads() {
  return {DType::kBFloat16,
          {{8, 16, 8, RopeOf(8, RopePairing::kSplitHalves)},
           {8, 6, 5, RopeOf(2, RopePairing::kNeighbours)},
           {2, 21, 19, {}},
           {1, 40, 0, RopeOf(17, RopePairing::kSplitHalves)}}};
}

Geometry Latents() {
  return {DType::kBFloat16, std::vector<LayerGeometry>(4, {1, 104, 24, RopeOf(8, RopePairing::kNeighbours)})};
}

Geometry ScaledFloat8(Geometry geometry, DType dtype) {
  constexpr std::array kScales = {0.037F, 2.9F, 1.0F, 0.11F, 5.3F, 0.06F, 0.4F};
  geometry.dtype = dtype;
  for (size_t index = 0; index < geometry.layers.size(); ++index) {
    geometry.layers[index].key_scale = kScales.at(2 * index % kScales.size());
    geometry.layers[index].value_scale = kScales.at((2 * index + 1) % kScales.size());
  }
  return geometry;
}

OwnedKv::OwnedKv(Geometry geometry, uint32_t tokens, Layout layout)
    : geometry_(std::move(geometry)), view_{.dtype = geometry_.dtype, .tokens = tokens} {
  const bool paged = layout != Layout::kHeadsFirst;
  const int64_t page_tokens = paged ? kPageTokens : tokens;
  if (paged) {
    view_.page_tokens = kPageTokens;
    view_.pages.resize((tokens + kPageTokens - 1) / kPageTokens);
    std::iota(view_.pages.begin(), view_.pages.end(), 0U);
    std::shuffle(view_.pages.begin(), view_.pages.end(), Random(tokens).engine());
  }
  if (layout >= Layout::kPagedFused) {
    AddFusedLayers(layout);
    return;
  }
  const auto add_plane = [&](int64_t heads, int64_t dim, bool transposed) {
    Plane plane = {.token_stride = dim, .head_stride = page_tokens * dim, .page_stride = heads * page_tokens * dim};
    if (transposed) {
      plane.token_stride = 1;
      plane.dim_stride = page_tokens;
    } else if (layout == Layout::kPaged) {
      plane.token_stride = heads * dim;
      plane.head_stride = dim;
    }
    const size_t elements = static_cast<size_t>(plane.page_stride) * (paged ? view_.pages.size() : 1);
    plane.data = memory_.emplace_back(elements * ElementBytes(view_.dtype), kUntouched).data();
    return plane;
  };
  for (const LayerGeometry& layer : geometry_.layers) {
    view_.layers.push_back({add_plane(layer.heads, layer.key_dim, layout == Layout::kPagedKeysTransposed),
                            add_plane(layer.heads, layer.value_dim, false)});
  }
}

void OwnedKv::AddFusedLayers(Layout layout) {
  const int64_t pages = std::ssize(view_.pages);
  const auto element = static_cast<int64_t>(ElementBytes(view_.dtype));
  const auto page_of_all = static_cast<int64_t>(geometry_.Width(0, geometry_.whole().layer_end) * kPageTokens);
  uint8_t* next = memory_.emplace_back(pages * page_of_all * element, kUntouched).data();
  for (const LayerGeometry& layer : geometry_.layers) {
    const int64_t fused = layer.key_dim + layer.value_dim;
    const int64_t page = int64_t{layer.width()} * kPageTokens;
    Plane keys = {.data = next, .token_stride = fused, .head_stride = kPageTokens * fused, .page_stride = page};
    if (layout == Layout::kPagedFusedTokensFirst) keys = {next, layer.width(), fused, 1, page};
    if (layout == Layout::kPagedFusedHeadsFirst)
      keys = {next, fused, pages * kPageTokens * fused, 1, kPageTokens * fused};
    if (layout == Layout::kPagedFusedAllLayers) keys.page_stride = page_of_all;
    Plane values = keys;
    values.data = next + layer.key_dim * element;
    if (layout == Layout::kPagedHalves) {
      keys = {next, int64_t{layer.heads} * layer.key_dim, layer.key_dim, 1, page};
      values = {next + keys.token_stride * kPageTokens * element, int64_t{layer.heads} * layer.value_dim,
                layer.value_dim, 1, page};
    }
    view_.layers.push_back({keys, values});
    next += page * element * (layout == Layout::kPagedFusedAllLayers ? 1 : pages);
  }
}

KvView OwnedKv::First(uint32_t tokens) const {
  KvView view = view_;
  view.tokens = tokens;
  return view;
}

std::vector<float> OwnedKv::Row(uint32_t token) const {
  std::vector<float> row;
  ForEachElement(
      token, [&](const uint8_t* element, float scale) { row.push_back(LoadElement(view_.dtype, element) * scale); });
  return row;
}

void OwnedKv::SetRow(uint32_t token, const std::vector<float>& row) {
  auto value = row.begin();
  ForEachElement(token, [&](uint8_t* element, float scale) {
    StoreElement(value == row.end() ? 0 : *value++ / scale, view_.dtype, element);
  });
}

Bytes OwnedKv::Bits(TokenRange range) const {
  Bytes bits;
  for (uint32_t token = range.begin; token < range.end; ++token) {
    ForEachElement(token, [&](const uint8_t* element, float /*scale*/) {
      AppendBytes(bits, {element, ElementBytes(view_.dtype)});
    });
  }
  return bits;
}

void OwnedKv::SetBits(uint32_t token, ByteSpan row) {
  FieldReader reader(row);
  ForEachElement(token, [&](uint8_t* element, float /*scale*/) {
    std::ranges::copy(reader.Take(ElementBytes(view_.dtype)), element);
  });
}

bool OwnedKv::Untouched(TokenRange range) const {
  return std::ranges::all_of(Bits(range), [](uint8_t byte) { return byte == kUntouched; });
}

void OwnedKv::ForEachElement(uint32_t token, const std::function<void(uint8_t*, float)>& visit) const {
  const int64_t page = view_.pages.empty() ? 0 : view_.pages[token / kPageTokens];
  const int64_t slot = view_.pages.empty() ? token : token % kPageTokens;
  const auto size = static_cast<int64_t>(ElementBytes(view_.dtype));
  for (size_t index = 0; index < view_.layers.size(); ++index) {
    const LayerGeometry& layer = geometry_.layers[index];
    for (const auto& [plane, dims, scale] : {std::tuple(view_.layers[index].keys, layer.key_dim, layer.key_scale),
                                             {view_.layers[index].values, layer.value_dim, layer.value_scale}}) {
      for (int64_t head = 0; head < layer.heads; ++head) {
        const int64_t start = page * plane.page_stride + slot * plane.token_stride + head * plane.head_stride;
        for (int64_t dim = 0; dim < dims; ++dim)
          visit(static_cast<uint8_t*>(plane.data) + size * (start + dim * plane.dim_stride), scale);
      }
    }
  }
}

OwnedKv GaussianKv(const Geometry& geometry, uint32_t tokens, Layout layout) {
  OwnedKv kv(geometry, tokens, layout);
  Random random(tokens);
  std::vector<float> row(geometry.Width(0, geometry.whole().layer_end));
  for (uint32_t token = 0; token < tokens; ++token) {
    for (float& value : row) value = random.Normal(1);
    kv.SetRow(token, row);
  }
  return kv;
}

double RelativeSquaredError(const OwnedKv& restored, const OwnedKv& source, TokenRange range) {
  double error = 0;
  double energy = 0;
  for (uint32_t token = range.begin; token < range.end; ++token) {
    const std::vector<float> ours = restored.Row(token);
    const std::vector<float> theirs = source.Row(token);
    for (size_t column = 0; column < ours.size(); ++column) {
      error += std::pow(double{ours[column]} - theirs[column], 2);
      energy += std::pow(double{theirs[column]}, 2);
    }
  }
  return error / energy;
}

float LargestError(const OwnedKv& one, const OwnedKv& other, TokenRange range) {
  float largest = 0;
  for (uint32_t token = range.begin; token < range.end; ++token) {
    const std::vector<float> left = one.Row(token);
    const std::vector<float> right = other.Row(token);
    for (size_t column = 0; column < left.size(); ++column) {
      const float error = std::abs(left[column] - right[column]);
      largest = std::isnan(error) ? INFINITY : std::max(largest, error);
    }
  }
  return largest;
}

}  // namespace kvtrie::test
