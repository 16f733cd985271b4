#include "services/cli/settings_sources.h"

#include <absl/strings/str_join.h>
#include <unistd.h>

#include <set>

#include "services/toml_file.h"

namespace kvtrie {
namespace {

// Null if there is none. Letter case does not count, and '_' stands for '-'.
CLI::Option* OptionNamed(CLI::App& command, std::string name) {
  for (char& letter : name) {
    letter = letter == '_' ? '-' : static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return name == "help" ? nullptr : command.get_option_no_throw("--" + name);
}

bool Repeats(const CLI::Option& option) { return option.get_expected_max() > 1; }

Status SetUnlessGiven(CLI::Option& option, const std::vector<std::string>& texts) {
  if (option.count() > 0) return {};
  try {
    option.add_result(texts)->run_callback();
    return {};
  } catch (const CLI::Error& error) {
    return Invalid(Printable(error.what()));
  }
}

Status ReadEnvironment(CLI::App& command, const std::string& prefix) {
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = text.find('=');
    if (!text.starts_with(prefix) || equals == std::string_view::npos) continue;
    const std::string variable(text.substr(0, equals));
    CLI::Option* option = OptionNamed(command, variable.substr(prefix.size()));
    if (option == nullptr) return Invalid("the variable ", Printable(variable), " names no setting: see --help");
    const Status set = SetUnlessGiven(*option, {std::string(text.substr(equals + 1))});
    if (!set.ok()) return Invalid("the variable ", variable, ": ", set.message());
  }
  return {};
}

std::optional<std::string> TextOfScalar(const toml::node& value) {
  if (value.is_string()) return value.as_string()->get();
  if (value.is_integer()) return std::to_string(value.as_integer()->get());
  if (value.is_floating_point()) return Concat(value.as_floating_point()->get());
  if (value.is_boolean()) return value.as_boolean()->get() ? "true" : "false";
  return std::nullopt;
}

// As it would stand on the command line, each time that the flag is given.
std::optional<std::vector<std::string>> TextsOfSetting(const toml::node& value, bool repeats) {
  if (const std::optional<std::string> text = TextOfScalar(value)) return std::vector{*text};
  if (!value.is_array()) return std::nullopt;
  std::vector<std::string> items;
  for (const toml::node& item : *value.as_array()) {
    if (!item.is_string()) return std::nullopt;
    items.push_back(item.as_string()->get());
  }
  return repeats && !items.empty() ? items : std::vector{absl::StrJoin(items, ",")};
}

Status ReadConfigFile(CLI::App& command, const CLI::Option& config) {
  const std::filesystem::path path = config.results().front();
  const Result<toml::table> file = ReadTomlFile(path);
  KVTRIE_RETURN_IF_ERROR(file.status());
  std::set<const CLI::Option*> seen = {&config};
  for (const auto& [key, value] : *file) {
    const std::string name = Printable(key.str());
    CLI::Option* option = OptionNamed(command, name);
    if (option == nullptr) return InvalidAt(value, "there is no setting '", name, "': see --help");
    if (!seen.insert(option).second) return InvalidAt(value, "'", name, "' is set twice");
    std::optional<std::vector<std::string>> texts = TextsOfSetting(value, Repeats(*option));
    if (!texts) return InvalidAt(value, "'", name, "' takes a string, a number, true or false, or a list of strings");
    const std::string kind = option->get_type_name();
    for (std::string& text : *texts) {
      if (!text.empty() && (kind.starts_with("FILE") || kind.starts_with("DIR"))) text = path.parent_path() / text;
    }
    if (const Status set = SetUnlessGiven(*option, *texts); !set.ok()) return InvalidAt(value, set.message());
  }
  return {};
}

}  // namespace

Status CompleteOptions(CLI::App& command, const std::string& prefix) {
  KVTRIE_RETURN_IF_ERROR(ReadEnvironment(command, prefix));
  const CLI::Option& config = *command.get_option("--config");
  return config.count() > 0 ? ReadConfigFile(command, config) : Status();
}

}  // namespace kvtrie
