// The subcommands of `kvtrie`.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace kvtrie {

// Runs once the arguments have been parsed, and returns the process's exit status.
using Command = std::function<int()>;

// Each declares its options on `command`.
Command DefineServe(CLI::App& command);
Command DefineStatus(CLI::App& command);
Command DefineDrop(CLI::App& command);
Command DefineDrain(CLI::App& command);
Command DefineProfiles(CLI::App& command);
Command DefineBench(CLI::App& command);
Command DefineReplay(CLI::App& command);

// Becomes `python -m kvtrie ARGUMENTS`, so it returns only if that cannot start.
int RunInPython(std::vector<std::string> arguments);

}  // namespace kvtrie
