#pragma once

#include "kernels/cuda/device/span.cuh"

namespace kvtrie::cuda {

// One IEEE 754 product, which must not be fused with anything.
__device__ inline int32_t Rescale(int32_t value, float scale, int32_t bound) {
  const auto most = static_cast<float>(bound);
  return __float2int_rn(fminf(fmaxf(__fmul_rn(static_cast<float>(value), scale), -most), most));
}

// One thread's column of one group, token after token: the twin of scalar::History. All threads of a block make one.
class ColumnWalk {
 public:
  // Shared memory takes no type with a constructor.
  struct Shared {
    std::array<uint4, kBlockTokens> plans;
    std::array<float, kBlockTokens> reciprocals;
    std::array<std::array<uint16_t, kBlockTokens>, kBlockWarps> steps;
  };

  __device__ ColumnWalk(const SpanBatch& args, uint32_t group, uint32_t rows, Shared& shared)
      : group_(args.span.groups + group),
        plans_(reinterpret_cast<RowPlan*>(shared.plans.data())),
        reciprocals_(shared.reciprocals.data()),
        steps_(shared.steps[WarpInBlock()].data()),
        column_(ThreadInGrid()),
        sums_(args.sums + RowIndex(0) * args.sum_stride + column_),
        sum_stride_(args.sum_stride),
        chained_(args.chained + RowIndex(0) * args.span.chained_stride + group_->first_chained + column_),
        chained_stride_(args.span.chained_stride) {
    static_assert(sizeof(RowPlan) == sizeof(uint4));
    for (uint32_t row = threadIdx.x; row < rows; row += kBlockThreads) {
      plans_[row] = args.plans[PlanIndex(args.span, group, row)];
      reciprocals_[row] = __frcp_rn(plans_[row].quarter);
    }
    __syncthreads();
    ListSteps(rows);
  }

  [[nodiscard]] __device__ const RowPlan& plan(uint32_t row) const { return plans_[row]; }
  [[nodiscard]] __device__ float per_quarter(uint32_t row) const { return reciprocals_[row]; }

  // For each row that sends the column, `choose(row, input, guess)` gives the symbol, and `take(row, input, quarters)`
  // hears what it rebuilds to. The input is `load(row)`. A warp's columns are all sent or none.
  template <typename Load, typename Choose, typename Take>
  __device__ void Run(const Load& load, const Choose& choose, const Take& take) {
    if (step_count_ == 0) return;
    LoadConstants();
    uint32_t first = 0;
    for (; first + 8 <= step_count_; first += 8) RunSteps<8>(first, load, choose, take);
    for (; first + 2 <= step_count_; first += 2) RunSteps<2>(first, load, choose, take);
    if (first < step_count_) RunSteps<1>(first, load, choose, take);
  }

 private:
  // A step is a row that sends the warp's columns, with these flags for its two contexts that may not.
  static constexpr uint32_t kHasPrevious = kBlockTokens;
  static constexpr uint32_t kHasRepeat = 2 * kBlockTokens;

  __device__ void ListSteps(uint32_t rows) {
    const auto sends = [&](uint32_t row) { return row < rows && column_ < plans_[row].columns; };
    for (uint32_t row = Lane(); row - Lane() < rows; row += kWarpThreads) {
      const uint32_t votes = Vote(sends(row));
      if (sends(row)) {
        const bool has_repeat = plans_[row].match_length > 0 && sends(plans_[row].match);
        steps_[step_count_ + VotesBefore(votes)] =
            static_cast<uint16_t>(row | (sends(row - 1) ? kHasPrevious : 0) | (has_repeat ? kHasRepeat : 0));
      }
      step_count_ += CountBits(votes);
    }
    __syncwarp();
  }

  __device__ void LoadConstants() {
    has_chain_ = group_->chain_rows > 0;
    is_chained_ = column_ < group_->chained;
    chain_scale_ = group_->chain_scale[column_];
    if (is_chained_) chain_gain_ = group_->chain_gain[column_];
#pragma unroll
    for (uint32_t tap = 0; tap < predictive::kMatchLengths * predictive::kContexts; ++tap) {
      const auto bits = static_cast<uint8_t>(group_->taps[tap * group_->tap_stride + column_]);
      taps_[tap % predictive::kContexts] |= uint32_t{bits} << 8 * (tap / predictive::kContexts);
    }
  }

  // Each row waits for the one before, so the waits for memory are taken together.
  template <uint32_t Count, typename Load, typename Choose, typename Take>
  __device__ void RunSteps(uint32_t first, const Load& load, const Choose& choose, const Take& take) {
    const uint32_t first_row = steps_[first] % kBlockTokens;
    std::array<decltype(load(0)), Count> inputs{};
    std::array<int32_t, Count> sums{};
    std::array<int32_t, Count> repeats{};
#pragma unroll
    for (uint32_t ahead = 0; ahead < Count; ++ahead) {
      const uint32_t step = steps_[first + ahead];
      const uint32_t row = step % kBlockTokens;
      const uint32_t match = plans_[row].match;
      inputs[ahead] = load(row);
      if (has_chain_) sums[ahead] = Sum(row);
      if ((step & kHasRepeat) != 0 && match < first_row) repeats[ahead] = Sum(match);
    }
#pragma unroll
    for (uint32_t ahead = 0; ahead < Count; ++ahead) {
      const uint32_t step = steps_[first + ahead];
      const uint32_t row = step % kBlockTokens;
      const uint32_t match = plans_[row].match;
      if ((step & kHasRepeat) != 0 && match >= first_row) repeats[ahead] = Sum(match);
      if ((step & kHasPrevious) == 0) previous_ = 0;
      const int32_t chained = Rescale(sums[ahead], chain_scale_, predictive::kMaxTicks);
      const int32_t guess = Guess(row, chained, repeats[ahead]);
      take(row, inputs[ahead], Record(row, chained, guess, choose(row, inputs[ahead], guess)));
    }
  }

  [[nodiscard]] __device__ int32_t& Sum(uint32_t row) const { return sums_[uint32_t{row * sum_stride_}]; }

  [[nodiscard]] __device__ int32_t Guess(uint32_t row, int32_t chained, int32_t repeat) const {
    const auto tap = [&](size_t context) {
      return static_cast<int8_t>(taps_[context] >> 8 * plans_[row].match_length);
    };
    const int32_t sum = previous_ * tap(0) + (running_ >> predictive::kAverageBits) * tap(1) + repeat * tap(2);
    return Rescale(chained + (sum >> predictive::kTapBits), reciprocals_[row], predictive::kMaxQuarters);
  }

  __device__ int32_t Record(uint32_t row, int32_t chained, int32_t guess, int32_t symbol) {
    using predictive::kMaxQuarters;
    using predictive::kMaxTicks;
    const int32_t quarters = Min(Max(guess + symbol * predictive::kQuartersPerStep, -kMaxQuarters), +kMaxQuarters);
    const int32_t ticks = quarters * plans_[row].quarter;
    Sum(row) = previous_ = Min(Max(ticks - chained, -kMaxTicks), +kMaxTicks);
    running_ += previous_ - (running_ >> predictive::kAverageBits);
    const auto link = static_cast<int8_t>(Rescale(ticks, chain_gain_, predictive::kMaxChained));
    const uint32_t place = row * chained_stride_;
    if (is_chained_) chained_[place] = link;
    return quarters;
  }

  const GroupTables* group_;
  RowPlan* plans_;
  float* reciprocals_;
  uint16_t* steps_;
  uint32_t step_count_ = 0;
  uint32_t column_;
  int32_t* sums_;
  uint32_t sum_stride_;
  int8_t* chained_;  // It starts as zeros.
  uint32_t chained_stride_;

  bool has_chain_ = false;
  bool is_chained_ = false;
  float chain_scale_ = 0;
  float chain_gain_ = 0;
  std::array<uint32_t, predictive::kContexts> taps_{};  // A byte for each match length.
  int32_t previous_ = 0;
  int32_t running_ = 0;
};

}  // namespace kvtrie::cuda
