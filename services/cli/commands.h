// The subcommands of `kvtrie`. Each returns the process's exit status.
#pragma once

#include <string>
#include <vector>

#include "services/settings.h"

namespace kvtrie {

// Runs a node until SIGTERM or SIGINT.
int Serve(const NodeSettings& settings);

// Becomes `python -m kvtrie ARGUMENTS`, so it returns only if that cannot start.
int RunInPython(std::vector<std::string> arguments);

}  // namespace kvtrie
