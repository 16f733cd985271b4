#include <poll.h>

#include <csignal>

#include "common/async/byte_budget.h"
#include "tests/support/blocking.h"
#include "tests/support/checks.h"

namespace kvtrie::test {
namespace {

TEST(Async, AWaitEndsAtANoticeOrItsDeadlineAndLeavesTheLoopFree) {
  Signal signal;
  std::vector<bool> notified;
  const auto notify = [&]() -> Task<> {
    co_await Sleep(std::chrono::milliseconds(1));
    signal.Notify();
  };
  const auto wait = [&]() -> Task<> {
    const bool early = co_await signal.Wait(After(std::chrono::milliseconds(1)));
    Spawn(*EventLoop::Current(), notify());
    const bool late = co_await signal.Wait(Soon());
    notified = {early, late};
  };
  RunOnLoop(wait());
  EXPECT_THAT(notified, testing::ElementsAre(false, true));
}

std::atomic<int> peer_socket = -1;
std::atomic<bool> peer_has_spoken = false;

// As if the process were paused past the timer, while a peer speaks.
void Pause(int /*signal*/) {
  peer_has_spoken = write(peer_socket, "!", 1) == 1;
  poll(nullptr, 0, 400);
}

TEST(Async, AfterAPauseALoopHearsItsPeersBeforeItsTimers) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const Descriptor ours(ends[0]);
  const Descriptor theirs(ends[1]);
  peer_socket = theirs.get();
  std::ignore = std::signal(SIGUSR1, Pause);
  bool heard = false;
  std::promise<pthread_t> thread;
  std::promise<bool> took_it_for_silent;
  EventLoop loop;
  loop.Post([&] {
    Must(loop.Watch(ours.get(), [&] { heard = true; }));
    loop.At(After(std::chrono::milliseconds(300)), [&] { took_it_for_silent.set_value(peer_has_spoken && !heard); });
    thread.set_value(pthread_self());
  });
  const pthread_t paused = thread.get_future().get();
  std::this_thread::sleep_for(std::chrono::milliseconds(50));  // Until it sleeps.
  pthread_kill(paused, SIGUSR1);
  EXPECT_FALSE(took_it_for_silent.get_future().get());
  EXPECT_TRUE(Eventually([] { return peer_has_spoken.load(); }));
}

TEST(Async, OffloadedWorkGivesItsResultOrItsExceptionBackOnTheLoop) {
  int checked = 0;
  const auto run = [&]() -> Task<> {
    const EventLoop* const own = EventLoop::Current();
    const EventLoop* const other = co_await Offload(EventLoop::Current);
    checked += own != nullptr && other == nullptr && EventLoop::Current() == own ? 1 : 0;
    const auto fail = [] { throw std::bad_alloc(); };
    try {
      co_await Offload(fail);
    } catch (const std::bad_alloc&) {
      ++checked;
    }
  };
  RunOnLoop(run());
  EXPECT_EQ(checked, 2);
}

TEST(Async, ABudgetIsNeverOverdrawnAndRefusesAtTheDeadline) {
  ByteBudget budget(100);
  std::atomic<uint64_t> taken = 0;
  std::atomic<int> within = 0;
  const auto use = [&](uint64_t bytes) -> Task<> {
    const Result<ByteBudget::Grant> grant = co_await budget.Take(bytes, Soon());
    const uint64_t before = taken.fetch_add(bytes);
    if (grant.ok() && before + bytes <= 100) ++within;
    co_await EventLoop::Yield();
    taken -= bytes;
  };
  TaskGroup tasks;
  for (uint64_t index = 0; index < 1000; ++index) tasks.Spawn(EventLoop::NextShared(), use(index % 100 + 1));
  tasks.Wait();
  EXPECT_EQ(within, 1000);
  const ByteBudget::Grant all = Must(SyncWait(budget.Take(1000, Soon())));
  EXPECT_EQ(SyncWait(budget.Take(1, After(std::chrono::milliseconds(1)))).status().code(), Code::kExhausted);
}

TEST(Async, AStopEndsAWaitForABudgetAndTakesNothing) {
  ByteBudget budget(100);
  const ByteBudget::Grant most = Must(SyncWait(budget.Take(90, Soon())));
  std::stop_source stop;
  Status ending;
  const auto wait = [&]() -> Task<> {
    const Result<ByteBudget::Grant> grant = co_await budget.Take(20, Deadline::max(), stop.get_token());
    ending = grant.status();
  };
  TaskGroup tasks;
  tasks.Spawn(EventLoop::NextShared(), wait());
  stop.request_stop();
  tasks.Wait();
  EXPECT_EQ(ending.code(), Code::kExhausted);
  Must(SyncWait(budget.Take(10, Soon())));
}

}  // namespace
}  // namespace kvtrie::test
