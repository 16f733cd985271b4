#include "common/keys/model_label.h"

#include <algorithm>

#include "common/keys/sha256.h"

namespace kvtrie {
namespace {

// A value that is cut ends in a digest of the whole, so that two values stay apart.
std::string Shortened(const std::string& value) {
  constexpr size_t kLongest = 256;
  if (value.size() <= kLongest) return value;
  return value.substr(0, kLongest - 32) + "..." + Hex(Sha256().Add(AsBytes(value)).Finish()).substr(0, 24);
}

}  // namespace

v1::Model LabelOf(const std::string& name, const RootFields& fields) {
  v1::Model model;
  model.set_name(Shortened(name));
  for (const auto& [field, value] : fields) {
    v1::Model::Field& added = *model.add_fields();
    added.set_name(field);
    added.set_value(Shortened(value));
  }
  return model;
}

std::string ModelId(const v1::Model& model) {
  Sha256 hash;
  for (const v1::Model::Field& field : model.fields()) {
    hash.Add(AsBytes(field.name() + '=' + std::to_string(field.value().size()) + ':')).Add(AsBytes(field.value()));
  }
  return Hex(hash.Finish()).substr(0, 12);
}

std::string FieldOf(const v1::Model& model, std::string_view name) {
  const auto field = std::ranges::find_if(model.fields(), [name](const auto& one) { return one.name() == name; });
  return field == model.fields().end() ? "" : field->value();
}

void SetField(v1::Model& model, std::string_view name, const std::string& value) {
  for (v1::Model::Field& field : *model.mutable_fields()) {
    if (field.name() == name) field.set_value(Shortened(value));
  }
}

bool IsNamed(const v1::Model& model, const std::string& text) {
  return Shortened(text) == model.name() || Shortened(text) == FieldOf(model, "weights") || text == ModelId(model);
}

}  // namespace kvtrie
