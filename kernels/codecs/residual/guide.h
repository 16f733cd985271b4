// What the bases of a residual say of its rows. It is all integers, so every machine gets the same.
#pragma once

#include <span>
#include <vector>

#include "kernels/codecs/predictive/span.h"
#include "kernels/codecs/residual/reference.h"

namespace kvtrie::residual {

// A row is *guided* if a base has the same token in the same text, and otherwise *fresh*. Rows count from the slice's
// first coded token.
class Guide {
 public:
  // There is a base for each reference. It reads none of the prompt from `stop` on, and uses the thread's workspace.
  static Result<Guide> Make(const predictive::Coding& coding, const KvSlice& slice, uint32_t stop,
                            std::span<const Reference> references, std::span<const BaseFrame> bases);

  [[nodiscard]] bool Guides(size_t row) const { return guided_[row]; }
  [[nodiscard]] size_t rows() const { return guided_.size(); }

  // The row of token 0 in a base that begins with the same token, or nothing. It lies in that base's payload.
  [[nodiscard]] ByteSpan first_token() const { return first_token_; }

  // The next three are for guided rows, and the last two only for those before `stop`.
  [[nodiscard]] uint8_t BaseLevel(size_t group, size_t row) const { return cells_[group * rows() + row].level; }

  // The base's coefficients, in the quarters and columns of `token`.
  void Guess(size_t group, size_t row, const TokenPlan& token, int16_t* quarters) const;

  // Adds the symbols to that, unless the row is silent.
  void Rebuild(size_t group, size_t row, const TokenPlan& token, const predictive::GroupSymbols& coded,
               int16_t* quarters) const;

  // The tokens, but with no columns in guided rows, so that a back end codes only the fresh ones.
  [[nodiscard]] std::vector<TokenPlan> OnlyFresh(std::span<const TokenPlan> tokens) const;

 private:
  struct Cell {
    uint8_t level = 0;
    uint32_t columns = 0;
    size_t offset = 0;  // In quarters_.
  };

  Guide(size_t groups, size_t rows) : guided_(rows), cells_(groups * rows) {}

  Status AddBase(const predictive::Coding& coding, const KvSlice& slice, uint32_t stop, const Reference& reference,
                 const BaseFrame& base);

  std::vector<bool> guided_;
  std::vector<Cell> cells_;  // [group, row]
  std::vector<int16_t> quarters_;
  Bytes first_token_;
};

}  // namespace kvtrie::residual
