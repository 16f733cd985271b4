// The warp instructions of each kernel for one block of Llama-3.1-8B. docs/gpu.md says what the columns mean.
//
// ptx_benchmark [MOST_LAYERS]
#include <cstdio>

#include "tests/benchmarks/measure.h"
#include "tests/kernels/cuda/counted_work.h"

namespace kvtrie::test {
namespace {

void Print(const std::string& name, const Work& work) {
  using emulation::KernelCounts;
  const auto row = [&](const std::string& kernel, const KernelCounts& counts) {
    std::puts(Concat("| ", name, " | ", kernel, " | ", counts.launches, " | ", counts.instructions, " | ",
                     counts.serial, " |")
                  .c_str());
  };
  for (const auto& [kernel, counts] : work.kernels) row(kernel, counts);
  row("all",
      {work.Sum(&KernelCounts::launches), work.Sum(&KernelCounts::instructions), work.Sum(&KernelCounts::serial)});
  std::fflush(stdout);
}

void RunAll(uint32_t layers) {
  std::puts("| Work | Kernel | Launches | Instructions | Serial |\n| --- | --- | --- | --- | --- |");
  for (const char* codec : {"exact", "predictive"}) {
    CountedWork work(Must(ParseCodec(codec)), layers);
    Print(Concat(codec, " encode"), work.Encode());
    Print(Concat(codec, " decode"), work.Decode());
    work.EncodeOnHost();
    Print(Concat(codec, " decode, from a CPU"), work.Decode());
  }
}

}  // namespace
}  // namespace kvtrie::test

int main(int count, char** arguments) try {
  kvtrie::test::RunAll(kvtrie::test::Counts({arguments + 1, arguments + count}, std::array{kvtrie::kMaxLayers})[0]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "ptx_benchmark [MOST_LAYERS]: %s\n", error.what());
  return EXIT_FAILURE;
}
