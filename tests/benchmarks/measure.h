#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/base/deadline.h"

namespace kvtrie::test {

// With KVTRIE_BRIEF_BENCHMARKS set, a benchmark only shows that it still runs. Its figures then mean nothing.
template <typename T>
T SizeOf(const T& full, const T& brief) {
  return std::getenv("KVTRIE_BRIEF_BENCHMARKS") == nullptr ? full : brief;  // NOLINT(concurrency-mt-unsafe)
}

inline double Seconds(const std::function<void()>& work) {
  const Deadline start = Clock::now();
  work();
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

// A program's arguments, which are positive numbers that replace the first of `counts`.
template <size_t N>
std::array<uint32_t, N> Counts(std::span<char*> arguments, std::array<uint32_t, N> counts) {
  for (size_t index = 0; index < arguments.size(); ++index) {
    counts.at(index) = static_cast<uint32_t>(std::stoul(arguments[index]));
    if (counts[index] == 0) throw std::invalid_argument("each argument must be positive");
  }
  return counts;
}

// Medians, and the quartiles of first / second.
struct Comparison {
  double first = 0;
  double second = 0;
  double ratio = 0;
  double low_ratio = 0;
  double high_ratio = 0;
};

inline Comparison Interleave(size_t rounds, const std::function<double()>& first,
                             const std::function<double()>& second) {
  rounds = SizeOf(rounds, size_t{1});
  std::vector<double> firsts(rounds);
  std::vector<double> seconds(rounds);
  std::vector<double> ratios(rounds);
  for (size_t round = 0; round < rounds; ++round) {
    firsts[round] = first();
    seconds[round] = second();
    ratios[round] = firsts[round] / seconds[round];
  }
  for (auto* values : {&firsts, &seconds, &ratios}) std::ranges::sort(*values);
  return {firsts[rounds / 2], seconds[rounds / 2], ratios[rounds / 2], ratios[rounds / 4], ratios[rounds * 3 / 4]};
}

}  // namespace kvtrie::test
