// A Hugging Face model's config.json.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <nlohmann/json.hpp>

#include "common/base/result.h"

namespace kvtrie {

// `model` is a file, a folder, or a name in the local Hugging Face cache. Nothing is downloaded.
Result<std::filesystem::path> FindModelConfig(const std::string& model);
Result<nlohmann::json> ReadModelConfig(const std::filesystem::path& path);

// Reads one object of a configuration, which must outlive it. A null is as good as no key.
class ModelConfig {
 public:
  // Other names for the same thing follow the usual one.
  using Names = std::initializer_list<const char*>;

  // What it, or a part of it, first finds wrong goes to `error`. The figures that it then gives are zero.
  ModelConfig(const nlohmann::json& json, Status& error) : json_(&json), error_(&error) {}

  [[nodiscard]] const nlohmann::json& json() const { return *json_; }
  [[nodiscard]] const nlohmann::json& Find(Names names) const;
  [[nodiscard]] bool Has(Names names) const { return !Find(names).is_null(); }
  [[nodiscard]] ModelConfig Part(Names names) const { return {Find(names), *error_}; }
  [[nodiscard]] std::string Text(Names names) const;
  [[nodiscard]] double Count(Names names, double otherwise) const;
  [[nodiscard]] double Count(Names names) const;  // It must be there, and above zero.
  void Refuse(Status why) const;

 private:
  const nlohmann::json* json_;
  Status* error_;
};

}  // namespace kvtrie
