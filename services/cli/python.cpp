#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <system_error>

#include "services/cli/commands.h"

namespace kvtrie {

int RunInPython(std::vector<std::string> arguments) {
  // A virtual environment keeps its interpreter beside this program.
  std::error_code error;
  const std::filesystem::path sibling =
      std::filesystem::read_symlink("/proc/self/exe", error).replace_filename("python3");
  const std::string python = std::filesystem::exists(sibling, error) ? sibling.string() : "python3";

  arguments.insert(arguments.begin(), {python, "-m", "kvtrie"});
  std::vector<char*> pointers;
  pointers.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);
  execvp(python.c_str(), pointers.data());
  std::cerr << "kvtrie: this command needs Python, and " << python
            << " does not start: " << std::generic_category().message(errno) << '\n';
  return EXIT_FAILURE;
}

}  // namespace kvtrie
