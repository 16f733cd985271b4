#include "common/transport/ucx/library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <vector>

namespace kvtrie {
namespace {

void* OpenUnder(const char** variables, const char* name) {
  char** const original = environ;
  char** const replacement = const_cast<char**>(variables);
  environ = replacement;
  void* const library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (environ == replacement) environ = original;
  return library;
}

// UCX reads these as it loads, and only from the environment. They go into a copy of it that is never freed, since
// setenv could free the original under another thread's getenv. The user's own values prevail.
void* OpenWithDefaults() {
  static auto* const variables =
      new std::vector<const char*>{"UCX_HANDLE_ERRORS=none",     "UCX_DEBUG_SIGNO=0", "UCX_LOG_FILE=stderr",
                                   "UCX_WARN_UNUSED_ENV_VARS=n", "UCX_VFS_ENABLE=n",  "UCX_MEM_EVENTS=n"};
  for (char** variable = environ; variable != nullptr && *variable != nullptr; ++variable) {
    const std::string_view setting = *variable;
    const std::string_view name = setting.substr(0, setting.find('=') + 1);
    if (name.starts_with("UCX_"))
      std::erase_if(*variables, [name](std::string_view ours) { return ours.starts_with(name); });
    variables->push_back(*variable);
  }
  variables->push_back(nullptr);

  // A wheel has a UCX of its own, with its modules beside it. Any from elsewhere would bring in their own UCX.
  variables->insert(variables->begin(), "UCX_MODULE_DIR=/nonexistent");
  // Its files have other names, but its symbols would bind to those of a UCX in the global scope, and crash.
  const bool has_other = dlsym(RTLD_DEFAULT, "ucs_status_string") != nullptr;
  void* const bundled = has_other ? nullptr : OpenUnder(variables->data(), "libkvtrie_ucp.so");
  return bundled != nullptr ? bundled : OpenUnder(variables->data() + 1, "libucp.so.0");
}

Result<Ucp> OpenUcp() {
  void* const library = OpenWithDefaults();
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps it for each thread.
  if (library == nullptr) return Error(Code::kNotFound, "UCX is not installed: ", dlerror());
  Ucp ucp;
  const char* missing = nullptr;
  const auto bind = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) missing = name;
  };
#define KVTRIE_BIND(name) bind(ucp.name, "ucp_" #name);
  KVTRIE_UCP_FUNCTIONS(KVTRIE_BIND)
#undef KVTRIE_BIND
  bind(ucp.status_string, "ucs_status_string");
  if (missing != nullptr) return Error(Code::kNotFound, "the installed UCX is too old: it lacks ", missing);
  return ucp;
}

}  // namespace

Result<const Ucp*> LoadUcp() {
  static const auto* const loaded = new Result<Ucp>(OpenUcp());  // Other threads may outlive main.
  KVTRIE_RETURN_IF_ERROR(loaded->status());
  return &**loaded;
}

}  // namespace kvtrie
