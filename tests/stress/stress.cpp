// Many clients against real nodes under faults. docs/testing.md says what fails it.
#include <malloc.h>

#include <iostream>

#include "common/base/sleep.h"
#include "tests/stress/bulk_user.h"
#include "tests/stress/faults.h"
#include "tests/stress/footprint.h"
#include "tests/stress/user.h"
#include "tests/support/safetensors.h"
#include "tests/support/sanitizers.h"

namespace kvtrie::test {
namespace {

constexpr double kFewestHitsUnderFaults = 0.75;
constexpr double kFewestHitsAfterwards = 0.97;
constexpr auto kTick = std::chrono::milliseconds(250);
constexpr auto kBulkInterval = std::chrono::milliseconds(50);
constexpr int64_t kTicksAClient = 480;
constexpr size_t kTicksARead = 5;
constexpr auto kHang = std::chrono::seconds(kSanitized ? 300 : 90);
constexpr int kLongestInLengths = 4;
constexpr auto kShortestLongRun = std::chrono::minutes(10);
constexpr const char* kProfilePath = "/run/stress.kvprofile";

std::atomic<Sandbox*> running_sandbox = nullptr;

// The nodes end with the process.
[[noreturn]] void FailRun(const std::string& cause) {
  static std::mutex first;
  first.lock();
  if (Sandbox* sandbox = running_sandbox) std::cout << sandbox->LastLogs();
  std::cout << "FAILED: " << cause << '\n';
  std::_Exit(EXIT_FAILURE);
}

void Demand(bool holds, const std::string& otherwise) {
  if (!holds) FailRun(otherwise);
}

// Each codec on each transport. Those that name their codec also write as ranks.
std::vector<ClientOptions> OptionsOfUsers(const Geometry& geometry) {
  std::vector<ClientOptions> all;
  for (const TransportChoice transport : {TransportChoice::kAuto, TransportChoice::kTcp, TransportChoice::kGrpc}) {
    ClientOptions options = {.address = Concat(Sandbox::AddressOf(all.size() % 3), ',', Sandbox::AddressOf(3)),
                             .model = {.weights = ToyModel::kCheckpoint, .geometry = geometry},
                             .leave_last_tokens = false,
                             .lookup_timeout = std::chrono::milliseconds(kSanitized ? 2000 : 500),
                             .transport = transport,
                             .threads = 2,
                             .log = [](LogLevel /*level*/, const std::string& /*line*/) {}};
    all.emplace_back(options).codec = transport == TransportChoice::kTcp ? CodecId::kExact : CodecId::kRaw;
    options.profile = kProfilePath;
    all.emplace_back(options).model.settings = "with a profile";  // Under a root of its own, since it is slow to read.
    options.quality = Quality::kHigh;
    all.push_back(options);
    all.emplace_back(options).near_duplicates = true;
  }
  all.front().threads = 1;
  all.push_back(all.front());
  all.back().codec = CodecId::kExact;
  return all;
}

class Stress {
 public:
  // With no `disk_bytes` the nodes are tiny.
  Stress(uint32_t seed, double reads_a_second, uint64_t disk_bytes)
      : reads_a_second_(reads_a_second),
        sandbox_(disk_bytes == 0 ? Sandbox::Sizes() : Sandbox::Sizes{disk_bytes / 24, disk_bytes}),
        schedule_(sandbox_, seed) {
    running_sandbox = &sandbox_;
    std::ofstream(kProfilePath) << AsText(SafetensorsOf(oracle_.model().tensors(), ToyModel::kCheckpoint));
    for (size_t host = 0; host < FaultSchedule::kSpare; ++host) sandbox_.Launch(host);
    Demand(sandbox_.LaneTo(0, TransportChoice::kAuto) == "shared_memory" &&
               sandbox_.LaneTo(0, TransportChoice::kTcp) == "tcp",
           "a transport is missing");
    const std::vector<ClientOptions> all = OptionsOfUsers(oracle_.model().geometry());
    for (std::atomic<Deadline>& heard : heard_by_) heard = Deadline::max();
    if (disk_bytes > 0) StartBulkUser(seed, 3 * disk_bytes / 2 / BulkUser::kPromptBytes);
    for (uint32_t index = 0; index < all.size(); ++index) {
      Ledger* ledger = &ledgers_[RootOf(all[index].model, all[index].quality, {})];
      users_.emplace_back([=, this, options = all[index]](const std::stop_token& stop) {
        User user(options, oracle_, *ledger, tally_, seed * 100 + index, FailRun);
        Drive(user, index, options.codec && options.transport == TransportChoice::kAuto ? reads_a_second_ : 0, stop);
      });
    }
    watchdog_ = std::jthread([this](const std::stop_token& stop) {
      for (; !stop.stop_requested(); SleepUntil(stop, After(std::chrono::seconds(1))))
        Demand(std::ranges::none_of(heard_by_, [](Deadline due) { return Passed(due); }), "a client or a node hangs");
    });
  }

  // A machine that cannot keep up the rate goes on until it has checked as many reads.
  void Run(std::chrono::seconds length) {
    const double reads = reads_a_second_ * static_cast<double>(length.count());
    Footprint elder(sandbox_.node(FaultSchedule::kElder)->id());
    Footprint clients(getpid());
    // Until then nothing lies on disk alone.
    while (Scrape().at("kvtrie_disk_reads_total") == 0) {
      Demand(!Passed(began_ + kHang), "nothing is read from disk");
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
    }
    const auto read_enough = [&] { return static_cast<double>(tally_.checked) >= reads; };
    for (size_t rounds = 0;
         !Passed(began_ + length) || !read_enough() || schedule_.decks() == 0 || !Unseen().empty();) {
      // On a busy machine a short fault may meet no call, so it is dealt again.
      Demand(Unseen().empty() || schedule_.decks() < 4, "the run never raised " + Unseen());
      Demand(read_enough() || !Passed(began_ + kLongestInLengths * length + kHang), "too few reads give KV");
      schedule_.RunOne();
      Scrape();
      elder.Sample();
      malloc_trim(0);  // Threads come and go, and each arena would keep its highest use.
      clients.Sample();
      if (++rounds % 64 == 0) ShowProgress(elder, clients);
    }
    const double under_faults = static_cast<double>(tally_.recent_hits) / static_cast<double>(tally_.recent_gets);
    const double afterwards = AwaitRecovery();
    ShowProgress(elder, clients);
    heard_by_[0] = After(kHang);
    users_.clear();
    for (size_t host = 0; host < Sandbox::kHosts; ++host) {
      if (sandbox_.node(host) != nullptr) sandbox_.Stop(host, SIGTERM);
    }
    std::cout << "recent puts hit whole: " << under_faults << " under faults, " << afterwards << " afterwards\n";
    if (bulk_puts_ > 0) {
      std::cout << bulk_puts_ << " bulk puts and as many gets, of which " << bulk_hits_ << " gave KV\n";
      Demand(bulk_hits_ > bulk_puts_ / 10, "too few old prompts give KV");
    }
    Demand(under_faults >= kFewestHitsUnderFaults, "too few hits");
    if (length < kShortestLongRun || kSanitized) return;
    Demand(elder.Flat() && clients.Flat(), "memory or descriptors grow");
    Demand(tally_.most_overdue.load() < std::chrono::seconds(2), "a call has missed its deadline");
  }

 private:
  // It first writes as many prompts as fill the disks, before any fault and before the run's time begins.
  void StartBulkUser(uint32_t seed, uint64_t prompts) {
    const auto user =
        std::make_shared<BulkUser>(Concat(Sandbox::AddressOf(0), ',', Sandbox::AddressOf(1)), seed, FailRun);
    for (uint64_t prompt = 0; prompt < prompts; ++prompt) user->PutNext();
    began_ = Clock::now();
    users_.emplace_back([=, this](const std::stop_token& stop) {
      for (Deadline next; !stop.stop_requested(); SleepUntil(stop, next)) {
        next = After(kBulkInterval);
        heard_by_.back() = After(kHang);
        user->PutNext();
        ++bulk_puts_;
        if (user->Read(prompts / 2)) ++bulk_hits_;
      }
    });
  }

  [[nodiscard]] double Seconds() const { return std::chrono::duration<double>(Clock::now() - began_).count(); }

  // Something that the run must have met, and has not yet.
  [[nodiscard]] std::string Unseen() const {
    for (const char* name : {"kvtrie_evictions_total", "kvtrie_moved_bytes_total", "kvtrie_integrity_failures_total",
                             "kvtrie_disk_write_failures_total"}) {
      if (highest_.at(name) == 0) return name;
    }
    return tally_.residual_frames == 0 ? "the count of residual frames" : "";
  }

  void ShowProgress(const Footprint& elder, const Footprint& clients) const {
    std::cout << std::lround(Seconds()) << " s: " << schedule_.faults() << " faults, " << tally_.puts << " puts, "
              << tally_.residual_frames << " residual frames, " << tally_.gets << " gets, of which " << tally_.checked
              << " gave KV (" << tally_.checked_lossy << " lossy), " << tally_.checked_tokens << " tokens\n"
              << "  the latest call returned " << tally_.most_overdue.load() / std::chrono::milliseconds(1)
              << " ms past its deadline\n  by quarters, node 0: " << elder.Describe()
              << "\n  by quarters, all clients: " << clients.Describe() << '\n';
  }

  // All users act on the same tick, so that they collide. Those whose reads cost least keep up the rate.
  void Drive(User& user, size_t index, double reads_a_second, const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      heard_by_.at(index + 1) = After(kHang);
      const auto tick = (Clock::now() - began_) / kTick;
      const Deadline next = began_ + (tick + 1) * kTick;
      // The first stays, so that a leak in it has the whole run to show.
      if (index > 0 && tick % kTicksAClient == static_cast<int64_t>(index) * 30) user.Connect();
      user.Act();
      if ((static_cast<size_t>(tick) + index) % kTicksARead == 0) user.Read();
      while (static_cast<double>(tally_.checked) < reads_a_second * Seconds() && !Passed(next)) user.Read();
      SleepUntil(stop, next);
    }
  }

  // Between faults. Returns each series' sum over the nodes.
  std::map<std::string, double> Scrape() {
    heard_by_[0] = After(kHang);
    std::map<std::string, double> sums;
    for (size_t host = 0; host < Sandbox::kHosts; ++host) {
      if (sandbox_.node(host) == nullptr) continue;
      const std::map<std::string, double> series = sandbox_.SeriesOf(host);
      Demand(!sandbox_.node(host)->Ended() && !series.empty(), Concat("node ", host, " has died, or does not answer"));
      for (const auto& [name, value] : series) sums[name] += value;
    }
    for (const auto& [name, sum] : sums) highest_[name] = std::max(highest_[name], sum);
    return sums;
  }

  // Until a stretch in which nearly all gets hit and every disk takes its writes. Returns that share.
  double AwaitRecovery() {
    for (const Deadline deadline = After(kHang / 2);;) {
      const double refused = Scrape().at("kvtrie_disk_write_failures_total");
      const uint64_t gets = tally_.recent_gets;
      const uint64_t hits = tally_.recent_hits;
      std::this_thread::sleep_for(std::chrono::seconds(3));
      const double share =
          static_cast<double>(tally_.recent_hits - hits) / static_cast<double>(tally_.recent_gets - gets);
      if (share >= kFewestHitsAfterwards && Scrape().at("kvtrie_disk_write_failures_total") == refused) return share;
      Demand(!Passed(deadline),
             Concat("the cluster does not recover: ", share, " of recent puts hit, or a disk fails"));
    }
  }

  const double reads_a_second_;
  const Oracle oracle_;
  Sandbox sandbox_;
  FaultSchedule schedule_;
  std::map<Digest, Ledger> ledgers_;  // By root.
  StressTally tally_;
  std::map<std::string, double> highest_;
  std::atomic<uint64_t> bulk_puts_ = 0;
  std::atomic<uint64_t> bulk_hits_ = 0;
  Clock::time_point began_ = Clock::now();
  std::array<std::atomic<Deadline>, 16> heard_by_;  // The main thread's first, and then each user's.
  std::vector<std::jthread> users_;
  std::jthread watchdog_;
};

}  // namespace
}  // namespace kvtrie::test

// Run it through tests/stress/isolated, which gives it its namespaces.
int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape): the handler below reports it.
  std::cout << std::unitbuf;
  std::set_terminate([] {
    try {
      if (const std::exception_ptr thrown = std::current_exception()) std::rethrow_exception(thrown);
    } catch (const std::exception& error) {
      kvtrie::test::FailRun(error.what());
    }
    std::abort();
  });
  if (count < 5 || count > 6 || std::string_view(arguments[1]) != "--isolated") {
    std::cerr << "usage: tests/stress/isolated PROGRAM SECONDS SEED READS_A_SECOND [DISK_GIB]\n";
    return 2;
  }
  kvtrie::test::Stress(static_cast<uint32_t>(std::stoul(arguments[3])), std::stod(arguments[4]),
                       count == 6 ? std::stoul(arguments[5]) * kvtrie::kGiB : 0)
      .Run(std::chrono::seconds(std::stoul(arguments[2])));
  std::cout << "PASSED\n";
}
