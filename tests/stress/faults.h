#pragma once

#include <functional>

#include "tests/stress/sandbox.h"
#include "tests/support/random.h"

namespace kvtrie::test {

// Deals faults from a shuffled deck, so that every kind comes up early. The seed decides their kinds, their hosts and
// their lengths.
class FaultSchedule {
 public:
  // It is never stopped, so that a leak has the whole run to show.
  static constexpr size_t kElder = 0;

  // It joins and leaves.
  static constexpr size_t kSpare = Sandbox::kHosts - 1;

  FaultSchedule(Sandbox& sandbox, uint32_t seed);

  // Causes a fault, sometimes with a second on another host, and returns once they are over.
  void RunOne();

  [[nodiscard]] size_t faults() const { return faults_; }
  [[nodiscard]] size_t decks() const { return faults_ / kinds_.size(); }  // That it has dealt whole.

 private:
  using Remedy = std::function<void()>;

  struct Kind {
    const char* name;
    bool stops_the_node;
    std::function<Remedy(size_t host)> cause;
  };

  Remedy Deal(std::vector<size_t>& healthy);
  Remedy Restart(size_t host, int signal);
  Remedy JoinOrLeave();
  void DamageAFile(size_t host);

  Sandbox* sandbox_;
  Random random_;
  std::vector<Kind> kinds_;
  size_t faults_ = 0;
  const Clock::time_point began_ = Clock::now();
};

}  // namespace kvtrie::test
