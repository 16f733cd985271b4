#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <string>

#include "common/base/result.h"

namespace kvtrie::test {

// These end the test with the error's message.
inline void Must(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <typename T>
T Must(Result<T> result) {
  Must(result.status());
  return *std::move(result);
}

inline testing::AssertionResult Fails(const Status& status, Code code, const std::string& cause) {
  if (status.code() == code && status.message().find(cause) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the status is " << CodeName(status.code()) << ": " << status.message();
}

template <typename T>
testing::AssertionResult Fails(const Result<T>& result, Code code, const std::string& cause) {
  return Fails(result.status(), code, cause);
}

}  // namespace kvtrie::test
