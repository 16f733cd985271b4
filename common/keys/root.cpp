#include "common/keys/root.h"

#include "common/keys/sha256.h"

namespace kvtrie {
namespace {

constexpr std::string_view kKeyVersion = "kvtrie root 1";

Bytes ShapeField(const Geometry& geometry) {
  Bytes field;
  for (const LayerGeometry& layer : geometry.layers) {
    AppendField(field, std::array{layer.heads, layer.key_dim, layer.value_dim});
  }
  return field;
}

Bytes RopeField(const Geometry& geometry) {
  Bytes field;
  for (const LayerGeometry& layer : geometry.layers) {
    AppendField(field, layer.rope.pairing);
    AppendField(field, layer.rope.gain);
    AppendField(field, static_cast<uint32_t>(layer.rope.frequencies.size()));
    AppendBytes(field, BytesOf(std::span(layer.rope.frequencies)));
  }
  return field;
}

Bytes WindowField(const Geometry& geometry) {
  Bytes field = {static_cast<uint8_t>(geometry.recurrent)};
  for (const LayerGeometry& layer : geometry.layers) AppendField(field, layer.window);
  return field;
}

Bytes ScaleField(const Geometry& geometry) {
  Bytes field;
  for (const LayerGeometry& layer : geometry.layers) AppendField(field, std::array{layer.key_scale, layer.value_scale});
  return field;
}

std::string Fingerprint(ByteSpan field) { return Hex(Sha256().Add(field).Finish()).substr(0, 12); }

// The scales have no name of their own among the fields, or every model without them would get another id.
std::string DescribeDType(const Geometry& geometry) {
  return Concat(DTypeName(geometry.dtype), geometry.has_scales() ? "/scales-" + Fingerprint(ScaleField(geometry)) : "");
}

}  // namespace

Digest RootOf(const ModelIdentity& model, Quality quality, std::string_view salt, std::string_view uncalibrated,
              std::string_view adapter) {
  if (adapter.empty()) adapter = model.adapter;
  const Bytes shape = ShapeField(model.geometry);
  const Bytes rope = RopeField(model.geometry);
  const Bytes windows = WindowField(model.geometry);
  Sha256 hash;
  const auto add = [&hash](ByteSpan field) {
    const uint64_t size = field.size();
    hash.Add(BytesOf(std::span(&size, 1))).Add(field);
  };
  for (const std::string_view field :
       {kKeyVersion, std::string_view(model.weights), std::string_view(model.settings), AsText(shape), AsText(rope),
        AsText(windows), DTypeName(model.geometry.dtype), adapter, salt, QualityName(quality), uncalibrated}) {
    add(AsBytes(field));
  }
  if (model.geometry.has_scales()) add(ScaleField(model.geometry));
  return hash.Finish();
}

Digest WindowedRoot(const Digest& root) { return Sha256().Add(AsBytes("kvtrie windowed 1")).Add(root).Finish(); }

RootFields FieldsOfRoot(const ModelIdentity& model, Quality quality, std::string_view uncalibrated) {
  return {{"weights", model.weights},
          {"settings", Fingerprint(AsBytes(model.settings))},
          {"layers", std::to_string(model.geometry.layers.size())},
          {"shape", Fingerprint(ShapeField(model.geometry))},
          {"rope", Fingerprint(RopeField(model.geometry))},
          {"windows", Fingerprint(WindowField(model.geometry))},
          {"dtype", DescribeDType(model.geometry)},
          {"adapter", model.adapter.empty() ? "none" : model.adapter},
          {"quality", std::string(QualityName(quality))},
          {"uncalibrated", std::string(uncalibrated.empty() ? "none" : uncalibrated)},
          {"state", Fingerprint(AsBytes(model.state_format))}};
}

std::string DescribeRoot(const ModelIdentity& model, Quality quality, std::string_view uncalibrated) {
  std::string line;
  for (const auto& [name, value] : FieldsOfRoot(model, quality, uncalibrated)) {
    line += Concat(line.empty() ? "" : " ", name, '=', value);
  }
  return line;
}

}  // namespace kvtrie
