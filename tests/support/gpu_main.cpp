// Fails a program of GPU tests at once on a machine that has no GPU.
#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>

#include "tests/support/gpu_memory.h"

int main(int count, char** arguments) {
  testing::InitGoogleTest(&count, arguments);
  if (kvtrie::test::GpuCount() > 0) return RUN_ALL_TESTS();
  std::puts("There is no GPU, so nothing has run.");
  return EXIT_FAILURE;
}
