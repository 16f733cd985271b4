#pragma once

#include "kernels/cuda/device/bytes.cuh"
#include "kernels/cuda/device/predictive_decode.h"

namespace kvtrie::cuda {

// A warp decodes a stream in steps of 32 symbols. The stream's size must be known to match its counts.
//
// Each step waits for the one before, so its latency is all that counts. Steps therefore come in runs with no branch.
class StreamReader {
 public:
  static constexpr uint32_t kLongestRun = 4;
  static constexpr uint32_t kWordsOfRun = kLongestRun * kWarpThreads;  // At most.

  // The stream's next words, in shared memory.
  using Ring = std::array<uint16_t, size_t{2} * kWordsOfRun>;

  __device__ StreamReader(const SlotIndex& slot_index, const uint32_t* entries, const uint8_t* stream, Ring& ring)
      : slot_index_(&slot_index),
        entries_(entries),
        words_(stream + kStreamHeadBytes),
        ring_(&ring),
        word_count_(LoadField(stream, 4)),
        escape_count_(LoadField(stream + 4, 4)),
        state_(LoadField(stream + 8 + size_t{4} * Lane(), 4)) {
    Prefetch();
  }

  [[nodiscard]] __device__ bool can_start() const {
    return Vote(state_ < rans::kLowestState || state_ >> 31 != 0) == 0;
  }

  [[nodiscard]] __device__ bool finished() const {
    return Vote(state_ != rans::kLowestState) == 0 && words_taken_ == word_count_ && escapes_taken_ == escape_count_;
  }

  __device__ void Pause(OpenedFrame& opened) const {
    opened.states[Lane()] = state_;
    if (Lane() > 0) return;
    opened.words_taken = words_taken_;
    opened.escapes_taken = escapes_taken_;
  }

  __device__ void Resume(const OpenedFrame& opened) {
    state_ = opened.states[Lane()];
    escapes_taken_ = opened.escapes_taken;
    ring_end_ = words_taken_ = opened.words_taken;
    Prefetch();
  }

  // The lane's symbols of a run, given their tables.
  template <size_t Steps>
  __device__ std::array<int16_t, Steps> Next(const std::array<uint32_t, Steps>& tables) {
    static_assert(Steps <= kLongestRun);
    if (ring_end_ - words_taken_ < kWordsOfRun) Refill();
    std::array<int16_t, Steps> symbols{};
    bool escapes = false;
#pragma unroll
    for (size_t step = 0; step < Steps; ++step) {
      symbols[step] = Step(tables[step]);
      escapes = escapes || symbols[step] == kEscape;
    }
    if (Vote(escapes) == 0) return symbols;
#pragma unroll
    for (size_t step = 0; step < Steps; ++step) {
      const uint32_t escaped = Vote(symbols[step] == kEscape);
      const uint32_t index = escapes_taken_ + VotesBefore(escaped);
      escapes_taken_ += CountBits(escaped);
      if (symbols[step] == kEscape && index < escape_count_)
        symbols[step] = static_cast<int16_t>(Load(word_count_ + index).value());
    }
    return symbols;
  }

 private:
  static constexpr int16_t kEscape = rans::kEscapeLetter - rans::kZeroLetter;

  // Its bytes stay apart until they are needed, since joining them would wait for memory.
  struct Word {
    uint32_t low = 0;
    uint32_t high = 0;

    [[nodiscard]] __device__ uint16_t value() const { return static_cast<uint16_t>(low | high << 8); }
  };

  __device__ int16_t Step(uint32_t table) {
    const uint32_t slot = state_ % rans::kSlots;
    const uint32_t word = table * SlotIndex::kWordsOfTable + slot / 32;
    const uint32_t begun = CountBits(slot_index_->starts[word] << (31 - slot % 32));
    const uint32_t entry = entries_[slot_index_->first_entry[word] + begun - 1];
    state_ = state_ / rans::kSlots * ((entry >> 12) % rans::kSlots + 1) + slot - entry % rans::kSlots;

    const uint32_t hungry = Vote(state_ < rans::kLowestState);
    const uint32_t next = (*ring_)[(words_taken_ + VotesBefore(hungry)) % (2 * kWordsOfRun)];
    state_ = state_ < rans::kLowestState ? state_ << rans::kWordBits | next : state_;
    words_taken_ += CountBits(hungry);
    return static_cast<int16_t>((entry >> 24) - rans::kZeroLetter);
  }

  [[nodiscard]] __device__ Word Load(uint32_t index) const {
    return {words_[size_t{2} * index], words_[size_t{2} * index + 1]};
  }

  __device__ void Prefetch() {
#pragma unroll
    for (uint32_t turn = 0; turn < kLongestRun; ++turn) {
      const uint32_t index = ring_end_ + turn * kWarpThreads + Lane();
      coming_[turn] = index < word_count_ ? Load(index) : Word();
    }
  }

  __device__ void Refill() {
    __syncwarp();
#pragma unroll
    for (uint32_t turn = 0; turn < kLongestRun; ++turn)
      (*ring_)[(ring_end_ + turn * kWarpThreads + Lane()) % (2 * kWordsOfRun)] = coming_[turn].value();
    __syncwarp();
    ring_end_ += kWordsOfRun;
    Prefetch();
  }

  const SlotIndex* slot_index_;
  const uint32_t* entries_;
  const uint8_t* words_;  // The escapes follow them.
  Ring* ring_;
  uint32_t word_count_;
  uint32_t escape_count_;
  uint32_t state_;
  uint32_t words_taken_ = 0;
  uint32_t escapes_taken_ = 0;
  uint32_t ring_end_ = 0;
  std::array<Word, kLongestRun> coming_;  // Those that follow the ring's.
};

}  // namespace kvtrie::cuda
