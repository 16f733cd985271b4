#pragma once

#include <gtest/gtest.h>

#include <string>

#include "kernels/backends/choice.h"

namespace kvtrie::test {

// A suite that runs once for each back end that this CPU has.
class EachBackend : public testing::TestWithParam<const Backend*> {
 protected:
  static const Backend& backend() { return *GetParam(); }
};

inline std::string BackendName(const testing::TestParamInfo<const Backend*>& info) {
  return std::string(info.param->name());
}

}  // namespace kvtrie::test
