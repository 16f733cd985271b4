// Geometry, identity and keys, and views of Python's tensors.
#include "client/python/bindings/bindings.h"
#include "common/keys/key_chain.h"
#include "common/keys/root.h"

namespace kvtrie::python {
namespace {

using nb::literals::operator""_a;

nb::dlpack::dtype DlpackType(DType dtype) {
  using nb::dlpack::dtype_code;
  dtype_code code = dtype_code::Float;
  if (dtype == DType::kBFloat16) code = dtype_code::Bfloat;
  if (dtype == DType::kFloat8E4M3) code = dtype_code::Float8_E4M3FN;
  if (dtype == DType::kFloat8E5M2) code = dtype_code::Float8_E5M2;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * ElementBytes(dtype)), 1};
}

// `tokens` is empty for pages, which have an axis more and may be of any size.
Plane PlaneOf(const Tensor& tensor, const std::string& name, DType dtype, size_t heads, std::optional<size_t> tokens,
              size_t dim) {
  const size_t first = tokens ? 0 : 1;
  if (tensor.dtype() != DlpackType(dtype)) Check(Invalid(name, " are not ", DTypeName(dtype), ", as the model's are"));
  if (tensor.ndim() != first + 3)
    Check(Invalid(name, " are not shaped [", first > 0 ? "page, " : "", "head, token, dim]"));
  if (tokens && tensor.shape(1) != *tokens) {
    Check(Invalid("the cache holds ", tensor.shape(1), " tokens in ", name, ", but there are ", *tokens, " token ids"));
  }
  if (tensor.shape(first) != heads || tensor.shape(first + 2) != dim) {
    Check(Invalid(name, " have a shape of ", tensor.shape(first), " heads by ", tensor.shape(first + 2),
                  ", but the model's is ", heads, " by ", dim));
  }
  return {.data = tensor.data(),
          .token_stride = tensor.stride(first + 1),
          .head_stride = tensor.stride(first),
          .dim_stride = tensor.stride(first + 2),
          .page_stride = tokens ? 0 : tensor.stride(0)};
}

std::optional<GpuPlace> GpuOf(const LayerTensors& layers, std::optional<uintptr_t> stream) {
  const auto ordinal_of = [](const Tensor& tensor) {
    if (tensor.device_type() == nb::device::cuda::value) return tensor.device_id();
    if (tensor.device_type() != nb::device::cpu::value && tensor.device_type() != nb::device::cuda_host::value)
      Check(Invalid("the KV lies neither in the host's memory nor on a CUDA GPU"));
    return -1;
  };
  const int ordinal = layers.empty() ? -1 : ordinal_of(layers.front().first);
  for (const auto& [keys, values] : layers) {
    if (ordinal_of(keys) != ordinal || ordinal_of(values) != ordinal) Check(Invalid("the KV lies on several devices"));
  }
  if (ordinal < 0) return std::nullopt;
  if (!stream) Check(Invalid("the KV lies on a GPU, and is needed in the host's memory"));
  return GpuPlace{ordinal, reinterpret_cast<void*>(stream.value_or(0))};  // NOLINT(performance-no-int-to-ptr)
}

std::vector<LayerView> PlanesOf(const LayerTensors& layers, const Geometry& geometry, std::optional<size_t> tokens) {
  if (layers.size() != geometry.layers.size()) {
    Check(Invalid("the cache has ", layers.size(), " layers, but the model has ", geometry.layers.size()));
  }
  std::vector<LayerView> planes;
  for (size_t index = 0; index < layers.size(); ++index) {
    const LayerGeometry& layer = geometry.layers[index];
    planes.push_back({
        PlaneOf(layers[index].first, Concat("the keys of layer ", index), geometry.dtype, layer.heads, tokens,
                layer.key_dim),
        PlaneOf(layers[index].second, Concat("the values of layer ", index), geometry.dtype, layer.heads, tokens,
                layer.value_dim),
    });
  }
  return planes;
}

}  // namespace

KvView ViewOf(const LayerTensors& layers, const Geometry& geometry, size_t tokens, std::optional<uintptr_t> stream) {
  return {.dtype = geometry.dtype,
          .tokens = static_cast<uint32_t>(tokens),
          .layers = PlanesOf(layers, geometry, tokens),
          .gpu = GpuOf(layers, stream)};
}

KvView PagedViewOf(const LayerTensors& layers, const Geometry& geometry) {
  return {.dtype = geometry.dtype, .layers = PlanesOf(layers, geometry, std::nullopt), .gpu = GpuOf(layers, 0)};
}

void BindModel(nb::module_& module) {
  module.attr("MAX_PROMPT_TOKENS") = kMaxPromptTokens;
  module.attr("LINK_TOKENS") = kLinkTokens;
  module.attr("BLOCK_TOKENS") = kBlockTokens;

  nb::class_<LayerGeometry>(module, "LayerGeometry")
      .def(
          "__init__",
          [](LayerGeometry* self, uint32_t heads, uint32_t key_dim, uint32_t value_dim, std::vector<float> frequencies,
             bool neighbours, float gain, uint32_t window, float key_scale, float value_scale) {
            const RopePairing pairing = neighbours ? RopePairing::kNeighbours : RopePairing::kSplitHalves;
            new (self) LayerGeometry{heads,  key_dim,   value_dim,  {std::move(frequencies), pairing, gain},
                                     window, key_scale, value_scale};
          },
          "heads"_a, "key_dim"_a, "value_dim"_a, "frequencies"_a, "neighbours"_a, "gain"_a, "window"_a = 0,
          "key_scale"_a = 1.0, "value_scale"_a = 1.0);

  nb::class_<Geometry>(module, "Geometry")
      .def(
          "__init__",
          [](Geometry* self, const std::string& dtype, std::vector<LayerGeometry> layers, bool recurrent) {
            Geometry geometry = {Checked(ParseDType(dtype)), std::move(layers), recurrent};
            Check(Validate(geometry));
            new (self) Geometry(std::move(geometry));
          },
          "dtype"_a, "layers"_a, "recurrent"_a = false);

  nb::class_<ModelIdentity>(module, "ModelIdentity")
      .def(nb::init<std::string, std::string, std::string, Geometry, std::string>(), "weights"_a, "settings"_a,
           "adapter"_a, "geometry"_a, "state_format"_a = "");

  module.def(
      "links",
      [](const ModelIdentity& model, const std::string& quality, const std::string& salt, std::vector<Token> tokens) {
        const KeyChain keys =
            Checked(KeyChain::Make(RootOf(model, Checked(ParseQuality(quality)), salt), std::move(tokens)));
        std::vector<std::string> links;
        for (const Link& link : keys.Links({0, keys.size()})) links.push_back(Hex(link));
        return links;
      },
      "model"_a, "quality"_a, "salt"_a, "tokens"_a, "A prompt's links, in hexadecimal.");
}

}  // namespace kvtrie::python
