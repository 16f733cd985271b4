#include "services/replay/model_config.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <array>
#include <cstdlib>
#include <utility>

#include "common/base/text_file.h"

namespace kvtrie {
namespace {

// In huggingface_hub's order.
std::filesystem::path HubCache() {
  constexpr std::array<std::pair<const char*, const char*>, 5> kPlaces = {{{"HF_HUB_CACHE", ""},
                                                                           {"HUGGINGFACE_HUB_CACHE", ""},
                                                                           {"HF_HOME", "hub"},
                                                                           {"XDG_CACHE_HOME", "huggingface/hub"},
                                                                           {"HOME", ".cache/huggingface/hub"}}};
  for (const auto& [variable, below] : kPlaces) {
    const char* const folder = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): no thread has started.
    if (folder != nullptr && *folder != '\0') return std::filesystem::path(folder) / below;
  }
  return ".cache/huggingface/hub";
}

}  // namespace

Result<std::filesystem::path> FindModelConfig(const std::string& model) {
  const std::filesystem::path path = model;
  std::error_code absent;
  if (std::filesystem::is_directory(path, absent)) return path / "config.json";
  if (std::filesystem::exists(path, absent)) return path;
  const std::filesystem::path repository = HubCache() / ("models--" + absl::StrReplaceAll(model, {{"/", "--"}}));
  const Result<std::string> commit = ReadTextFile(repository / "refs/main");
  if (!commit.ok()) {
    return Invalid("it is no file or folder, and the Hugging Face cache at ", HubCache().string(),
                   " has no such model. Its config.json is enough: hf download NAME config.json");
  }
  return repository / "snapshots" / std::string(absl::StripAsciiWhitespace(*commit)) / "config.json";
}

Result<nlohmann::json> ReadModelConfig(const std::filesystem::path& path) {
  const Result<std::string> text = ReadTextFile(path);
  if (!text.ok()) return text.status();
  // Python writes these numbers, which JSON lacks.
  nlohmann::json json =
      nlohmann::json::parse(absl::StrReplaceAll(*text, {{"Infinity", "0.0"}, {"NaN", "0.0"}}), nullptr,
                            /*allow_exceptions=*/false);
  if (!json.is_object()) return Invalid(path.string(), " is not one JSON object");
  return json;
}

const nlohmann::json& ModelConfig::Find(Names names) const {
  static const nlohmann::json nothing;
  for (const char* name : names) {
    if (const auto found = json_->find(name); found != json_->end() && !found->is_null()) return *found;
  }
  return nothing;
}

std::string ModelConfig::Text(Names names) const {
  const nlohmann::json& value = Find(names);
  return value.is_string() ? value.get<std::string>() : "";
}

double ModelConfig::Count(Names names, double otherwise) const {
  const nlohmann::json& value = Find(names);
  if (value.is_null()) return otherwise;
  if (value.is_number_unsigned() && value.get<uint64_t>() <= UINT32_MAX) return value.get<double>();
  Refuse(Invalid("its ", *names.begin(), " is not a whole number of up to 32 bits"));
  return 0;
}

double ModelConfig::Count(Names names) const {
  const double count = Count(names, 0);
  if (count == 0) Refuse(Invalid("its configuration has no ", *names.begin()));
  return count;
}

void ModelConfig::Refuse(Status why) const {
  if (error_->ok()) *error_ = std::move(why);
}

}  // namespace kvtrie
