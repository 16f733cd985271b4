// What the kernels' PTX runs for whole blocks of Llama-3.1-8B, in vLLM's default layout.
#pragma once

#include <map>

#include "kernels/backends/choice.h"
#include "tests/emulation/emulation.h"
#include "tests/emulation/ptx/grid.h"
#include "tests/kernels/cuda/gpu_rig.h"
#include "tests/support/real_shapes.h"

namespace kvtrie::test {

struct Work {
  std::map<std::string, emulation::KernelCounts> kernels;  // Those that ran.
  emulation::BlasCounts products;

  static Work Take() {
    Work work = {emulation::TakeKernelCounts(), emulation::TakeBlasCounts()};
    std::erase_if(work.kernels, [](const auto& kernel) { return kernel.second.launches == 0; });
    return work;
  }

  [[nodiscard]] uint64_t Sum(uint64_t emulation::KernelCounts::* field) const {
    uint64_t sum = 0;
    for (const auto& [name, counts] : kernels) sum += counts.*field;
    return sum;
  }
};

// The block is a prompt's second, and the GPU has the default gpu_memory.
class CountedWork {
 public:
  CountedWork(CodecId id, uint32_t layers, Guarding guarding = Guarding::kAcceptsAll)
      : geometry_(kLlama8B.MakeGeometry(layers)),
        codec_(Must(
            MakeCodec(id, Quality::kHigh,
                      id == CodecId::kPredictive ? Must(Profile::Make(RandomProfile(geometry_, guarding))) : nullptr,
                      *AvailableBackends().front(), std::nullopt))) {}

  Work Load(Direction direction) {
    Work::Take();
    Must(gpu_->Prepare(codec_->spec(), direction, Patiently()));
    return Work::Take();
  }

  Work Encode(std::span<const TokenRange> unknown_ids = {}) {
    Load(Direction::kEncode);
    const GpuKv source(Source());
    std::vector<EncodeJob> jobs;
    for (const KvSlice& slice : Slices(source.view()))
      jobs.emplace_back(EncodeJob{slice}).slice.unknown_ids = unknown_ids;
    gpu_->Encode(codec_->spec(), jobs, Patiently());
    payloads_.clear();
    for (EncodeJob& job : jobs) {
      Must(job.status);
      payloads_.push_back(std::move(job.out));
    }
    return Work::Take();
  }

  void EncodeOnHost() {
    const OwnedKv source = Source();
    payloads_.clear();
    for (const KvSlice& slice : Slices(source.view())) payloads_.push_back(EncodeOnCpu(*codec_, slice));
  }

  // Of what was last encoded.
  Work Decode() {
    Load(Direction::kDecode);
    std::vector<DecodeJob> jobs;
    for (const KvSlice& slice : Slices(target_.view()))
      jobs.push_back({codec_->spec(), slice, kBlock.end, payloads_[jobs.size()]});
    gpu_->Decode(jobs, Patiently());
    for (const DecodeJob& job : jobs) Must(job.status);
    return Work::Take();
  }

  // The relative squared error of what the GPU last decoded, against the CPU's decoder.
  double Difference() {
    const OwnedKv on_cpu(geometry_, kBlock.end, Layout::kPagedFused);
    auto payload = payloads_.begin();
    for (const KvSlice& slice : Slices(on_cpu.view())) Must(codec_->Decode(*payload++, slice, kBlock.end));
    return RelativeSquaredError(target_.Read(), on_cpu, kBlock);
  }

  [[nodiscard]] const Codec& codec() const { return *codec_; }
  [[nodiscard]] const std::vector<Bytes>& payloads() const { return payloads_; }

 private:
  static constexpr TokenRange kBlock = {kBlockTokens, 2 * kBlockTokens};

  [[nodiscard]] OwnedKv Source() const { return GaussianKv(geometry_, kBlock.end, Layout::kPagedFused); }

  [[nodiscard]] std::vector<KvSlice> Slices(const KvView& view) const {
    std::vector<KvSlice> slices;
    for (const Part& part : codec_->Parts(geometry_)) slices.push_back({&geometry_, &view, part, kBlock, tokens_});
    return slices;
  }

  Geometry geometry_;
  std::shared_ptr<const Codec> codec_;
  std::vector<Token> tokens_ = RepetitiveTokens(kBlock.end);
  GpuKv target_{OwnedKv(geometry_, kBlock.end, Layout::kPagedFused)};
  std::unique_ptr<Accelerator> gpu_ = OpenWhole(geometry_, 2 * kGiB);
  std::vector<Bytes> payloads_;
};

}  // namespace kvtrie::test
