// What writers tell nodes about their root, so that operators can list, drop and compare models.
#pragma once

#include <string>

#include "common/keys/root.h"
#include "kvtrie/v1/cache.pb.h"

namespace kvtrie {

inline constexpr size_t kMaxModelLabelBytes = 4096;

v1::Model LabelOf(const std::string& name, const RootFields& fields);

// Twelve hexadecimal digits, from the fields alone.
std::string ModelId(const v1::Model& model);

// Empty if it has none of that name.
std::string FieldOf(const v1::Model& model, std::string_view name);

void SetField(v1::Model& model, std::string_view name, const std::string& value);

// Whether `text` is its id, its name or its weights.
bool IsNamed(const v1::Model& model, const std::string& text);

}  // namespace kvtrie
