#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "common/base/result.h"

namespace kvtrie {

// Owns a file descriptor, or -1.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  [[nodiscard]] int get() const { return number_; }
  [[nodiscard]] int Release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

// From errno. `action` completes "cannot".
inline Status SystemError(std::string_view action, int number = errno) {
  return Error(Code::kUnavailable, "cannot ", action, ": ", std::generic_category().message(number));
}

}  // namespace kvtrie
