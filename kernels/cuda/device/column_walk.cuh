#pragma once

#include "kernels/cuda/device/span.cuh"

namespace kvtrie::cuda {

// One IEEE 754 product, which must not be fused with anything.
__device__ inline int32_t Rescale(int32_t value, float scale, int32_t bound) {
  const auto most = static_cast<float>(bound);
  return __float2int_rn(fminf(fmaxf(__fmul_rn(static_cast<float>(value), scale), -most), most));
}

// What all columns need of one row, worked out beforehand. Shared memory takes no type with a constructor.
struct alignas(16) RowTerms {
  uint32_t symbols;  // These four count elements, from the first row's.
  uint32_t input;
  uint32_t sums;
  uint32_t repeat_sums;

  int32_t quarter;
  float per_quarter;
  int32_t tap_picker;         // A one in the byte of its match length.
  uint16_t previous_columns;  // What its two contexts send.
  uint16_t repeat_columns;

  uint32_t chained;
  uint32_t columns;
};

// One thread's column of one group, token after token: the twin of scalar::History. All threads of a block make one.
class ColumnWalk {
 public:
  struct Shared {
    std::array<RowTerms, kBlockTokens> rows;
    std::array<std::array<uint8_t, kBlockTokens>, kBlockWarps> steps;  // The rows that send a warp's columns.
  };

  // `input_of(row)` gives that term.
  template <typename InputOf>
  __device__ ColumnWalk(const SpanBatch& args, uint32_t group, uint32_t rows, Shared& shared, const InputOf& input_of)
      : group_(args.span.groups + group),
        rows_(shared.rows.data()),
        steps_(shared.steps[WarpInBlock()].data()),
        column_(ThreadInGrid()),
        sums_(args.sums + RowIndex(0) * args.sum_stride + column_),
        chained_(args.chained + RowIndex(0) * args.span.chained_stride + group_->first_chained + column_) {
    const RowPlan* const plans = args.plans + PlanIndex(args.span, group, 0);
    for (uint32_t row = threadIdx.x; row < rows; row += kBlockThreads) {
      const RowPlan plan = plans[row];
      shared.rows[row] = {.symbols = plan.symbols,
                          .input = input_of(row),
                          .sums = row * args.sum_stride,
                          .repeat_sums = plan.match * args.sum_stride,
                          .quarter = plan.quarter,
                          .per_quarter = __frcp_rn(plan.quarter),
                          .tap_picker = 1 << 8 * plan.match_length,
                          .previous_columns = row > 0 ? plans[row - 1].columns : uint16_t{0},
                          .repeat_columns = plan.match_length > 0 ? plans[plan.match].columns : uint16_t{0},
                          .chained = row * args.span.chained_stride,
                          .columns = plan.columns};
    }
    __syncthreads();
    for (uint32_t row = Lane(); row - Lane() < rows; row += kWarpThreads) {
      const bool sends = row < rows && column_ < rows_[row].columns;
      const uint32_t votes = Vote(sends);
      if (sends) steps_[step_count_ + VotesBefore(votes)] = static_cast<uint8_t>(row);
      step_count_ += CountBits(votes);
    }
    __syncwarp();
  }

  // For each row that sends the column, `choose(terms, input, guess)` gives the symbol, and `take(terms, input,
  // quarters)` hears what it rebuilds to. The input is `load(terms)`. A warp's columns are all sent or none.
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
  __device__ void LoadConstants() {
    is_chained_ = column_ < group_->chained;
    // Without a chain, the sums are whatever the memory held.
    chain_scale_ = group_->chain_rows > 0 ? group_->chain_scale[column_] : 0;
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
    std::array<const RowTerms*, Count> rows{};
    std::array<decltype(load(*rows_)), Count> inputs{};
    std::array<int32_t, Count> sums{};
    std::array<int32_t, Count> repeats{};
#pragma unroll
    for (uint32_t ahead = 0; ahead < Count; ++ahead) {
      const RowTerms& row = *(rows[ahead] = rows_ + (steps_ + first)[ahead]);
      inputs[ahead] = load(row);
      sums[ahead] = sums_[row.sums];
      repeats[ahead] = sums_[row.repeat_sums];
    }
    const uint32_t first_sums = rows[0]->sums;
#pragma unroll
    for (uint32_t ahead = 0; ahead < Count; ++ahead) {
      const RowTerms row = *rows[ahead];
      if (ahead > 0 && row.repeat_sums >= first_sums) repeats[ahead] = sums_[row.repeat_sums];
      const int32_t chained = Rescale(sums[ahead], chain_scale_, predictive::kMaxTicks);
      const int32_t guess = Guess(row, chained, column_ < row.repeat_columns ? repeats[ahead] : 0);
      take(row, inputs[ahead], Record(row, chained, guess, choose(row, inputs[ahead], guess)));
    }
  }

  [[nodiscard]] __device__ int32_t Guess(const RowTerms& row, int32_t chained, int32_t repeat) const {
    const auto tap = [&](size_t context) { return __dp4a(static_cast<int32_t>(taps_[context]), row.tap_picker, 0); };
    const int32_t previous = column_ < row.previous_columns ? previous_ : 0;
    const int32_t sum = previous * tap(0) + (running_ >> predictive::kAverageBits) * tap(1) + repeat * tap(2);
    return Rescale(chained + (sum >> predictive::kTapBits), row.per_quarter, predictive::kMaxQuarters);
  }

  __device__ int32_t Record(const RowTerms& row, int32_t chained, int32_t guess, int32_t symbol) {
    using predictive::kMaxQuarters;
    using predictive::kMaxTicks;
    const int32_t quarters = Min(Max(guess + symbol * predictive::kQuartersPerStep, -kMaxQuarters), +kMaxQuarters);
    const int32_t ticks = quarters * row.quarter;
    sums_[row.sums] = previous_ = Min(Max(ticks - chained, -kMaxTicks), +kMaxTicks);
    running_ += previous_ - (running_ >> predictive::kAverageBits);
    const auto link = static_cast<int8_t>(Rescale(ticks, chain_gain_, predictive::kMaxChained));
    if (is_chained_) chained_[row.chained] = link;
    return quarters;
  }

  const GroupTables* group_;
  const RowTerms* rows_;
  uint8_t* steps_;
  uint32_t step_count_ = 0;
  uint32_t column_;
  int32_t* sums_;
  int8_t* chained_;  // It starts as zeros.

  bool is_chained_ = false;
  float chain_scale_ = 0;
  float chain_gain_ = 0;
  std::array<uint32_t, predictive::kContexts> taps_{};  // A byte for each match length.
  int32_t previous_ = 0;
  int32_t running_ = 0;
};

}  // namespace kvtrie::cuda
