#pragma once

#include <dlfcn.h>

#include <initializer_list>
#include <string>

#include "common/base/result.h"

namespace kvtrie::cuda {

// A library that is opened at run time, and never closed.
class SharedLibrary {
 public:
  // The first of these that the process has loaded, or else the first that can be found.
  static Result<SharedLibrary> Open(std::initializer_list<const char*> names) {
    for (const int only_loaded : {RTLD_NOLOAD, 0}) {
      for (const char* name : names) {
        if (void* const handle = dlopen(name, RTLD_LAZY | RTLD_LOCAL | only_loaded)) return SharedLibrary(handle, name);
      }
    }
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps it by thread.
    return Error(Code::kUnavailable, *names.begin(), " did not load: ", dlerror());
  }

  // Null if it has none, which status() then tells.
  template <typename Function>
  Function* Find(const char* name) {
    void* const function = dlsym(handle_, name);
    if (function == nullptr) status_ = Error(Code::kUnavailable, name_, " lacks ", name);
    return reinterpret_cast<Function*>(function);
  }

  [[nodiscard]] const Status& status() const { return status_; }

 private:
  SharedLibrary(void* handle, const char* name) : handle_(handle), name_(name) {}

  void* handle_;
  std::string name_;
  Status status_;
};

}  // namespace kvtrie::cuda

// A member that points to the function of this name in the member `library`, with the type that its header declares.
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the member.
#define KVTRIE_IMPORT(member, function) decltype(&(function)) member = library.Find<decltype(function)>(#function)
