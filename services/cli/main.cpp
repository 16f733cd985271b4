#include <CLI/CLI.hpp>
#include <map>
#include <span>

#include "services/cli/commands.h"

namespace kvtrie {
namespace {

int Run(std::span<char*> arguments) {
  CLI::App app("A KV cache service for disaggregated LLM serving.", "kvtrie");
  app.set_version_flag("--version", "kvtrie " KVTRIE_VERSION);
  app.require_subcommand(1);

  std::map<const CLI::App*, Command> commands;
  const auto add = [&](const char* name, Command (*define)(CLI::App&), const char* help) {
    CLI::App* command = app.add_subcommand(name, help);
    commands[command] = define(*command);
  };
  add("serve", DefineServe, "Run a cache node");
  add("status", DefineStatus, "Show a cluster's nodes, tiers, hit rates and models");
  add("drop", DefineDrop, "Remove a model or a tenant from every node");
  add("drain", DefineDrain, "Move a node's blocks to the others, so that it can be stopped");
  add("profiles", DefineProfiles, "List the published profiles, publish one, or roll one back");
  add("bench", DefineBench, "Load a cluster with checked data, and report throughput and latency");
  add("replay", DefineReplay, "Run a trace through the eviction policy, to size memory and disk");

  // Python parses the arguments of its own commands, --help included.
  const std::map<std::string, std::string> in_python = {
      {"calibrate", "Make the profile that lossy qualities need"},
      {"evaluate", "Measure each codec's size and quality on a model"},
      {"events", "Tell routers which blocks the cluster holds"},
      {"proxy", "Serve OpenAI's API by prefill, then decode"},
      {"lookup", "Tell routers how much of a prompt is cached, by HTTP and gRPC"},
      {"pin", "Keep a vLLM prompt from eviction and expiry"},
      {"unpin", "Take a prompt's pin away"},
      {"explain", "Say why a prompt misses"}};
  for (const auto& [name, help] : in_python) app.add_subcommand(name, help);
  if (arguments.size() > 1 && in_python.contains(arguments[1])) {
    return RunInPython({arguments.begin() + 1, arguments.end()});
  }

  CLI11_PARSE(app, static_cast<int>(arguments.size()), arguments.data());
  return commands.at(app.get_subcommands().front())();
}

}  // namespace
}  // namespace kvtrie

int main(int argc, char** argv) {
  try {
    return kvtrie::Run({argv, static_cast<size_t>(argc)});
  } catch (const std::exception& error) {
    std::cerr << "kvtrie: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
