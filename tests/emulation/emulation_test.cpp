#include "tests/emulation/emulation.h"

#include <gtest/gtest.h>

#include "kernels/cuda/launch/arena.h"
#include "tests/emulation/planted_bugs.h"
#include "tests/emulation/ptx/grid.h"

namespace kvtrie::test {
namespace {

// The words lie between others in a scratch, as a launcher's do.
std::vector<uint32_t> WordsAfter(void (*kernel)(Words)) {
  cudaFuncAttributes attributes;
  cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel));
  std::vector<uint32_t> values(kWordCount);
  for (uint32_t index = 0; index < kWordCount; ++index) values[index] = index + 1;
  void* memory = nullptr;
  cudaMalloc(&memory, 4096);
  cuda::Arena scratch({static_cast<uint8_t*>(memory), 4096});
  auto* words = scratch.Take<uint32_t>(kWordCount);
  scratch.Take<uint32_t>(kWordCount);
  void* argument = static_cast<void*>(&words);
  cudaMemcpyAsync(words, values.data(), sizeof(uint32_t) * kWordCount, cudaMemcpyHostToDevice, nullptr);
  cudaLaunchKernel(kernel, 1, kWordCount, &argument, 0, nullptr);
  cudaMemcpyAsync(values.data(), words, sizeof(uint32_t) * kWordCount, cudaMemcpyDeviceToHost, nullptr);
  cudaFree(memory);
  return values;
}

TEST(Ptx, RunsASoundKernelAndCountsItsWarps) {
  const std::vector<uint32_t> reversed = WordsAfter(Reverses);
  EXPECT_EQ(reversed.front(), kWordCount);
  EXPECT_EQ(reversed.back(), 1);
  const emulation::KernelCounts counts = emulation::TakeKernelCounts().at("Reverses");
  EXPECT_EQ(counts.launches, 1);
  EXPECT_GT(counts.serial, 5);
  EXPECT_EQ(counts.instructions, 2 * counts.serial);
}

TEST(Ptx, EndsAKernelThatLeavesItsMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(WordsAfter(WritesOnePast), "use-after-poison");
  EXPECT_DEATH(WordsAfter(ReversesPastItsArray), "leaves its array");
  EXPECT_DEATH(WordsAfter(LoadsUnaligned), "misaligned");
}

TEST(Ptx, EndsAKernelWhoseThreadsDoNotMeet) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(WordsAfter(VotesWithoutALane), "the lanes of a warp did not meet");
  EXPECT_DEATH(WordsAfter(SkipsABarrier), "did not reach a barrier");
}

TEST(Ptx, EndsAKernelThatLacksABarrier) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(WordsAfter(ReversesTooSoon), "two threads race");
  EXPECT_DEATH(WordsAfter(ReversesAWarpTooSoon), "two threads race");
}

}  // namespace
}  // namespace kvtrie::test
