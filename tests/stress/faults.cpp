#include "tests/stress/faults.h"

#include <algorithm>
#include <iostream>

#include "tests/support/damage.h"
#include "tests/support/folder.h"

namespace kvtrie::test {
namespace {

std::function<void()> Cut(size_t host, Sandbox::Side side) {
  Sandbox::SetCut(host, side, true);
  return [=] { Sandbox::SetCut(host, side, false); };
}

// It takes what the node frees, too.
std::function<void()> FillDisk(size_t host) {
  const std::filesystem::path path = Sandbox::VolumeOf(host) / "ballast";
  const auto filler = std::make_shared<std::jthread>([path](const std::stop_token& stop) {
    const std::string zeros(kMiB / 16, 0);
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
      for (std::ofstream ballast(path, std::ios::app); ballast << zeros;) {
      }
    }
  });
  return [filler, path] {
    *filler = {};
    std::filesystem::remove(path);
  };
}

// For damage, which the cluster must mend by itself.
std::function<void()> NoRemedy() {
  return [] {};
}

}  // namespace

FaultSchedule::FaultSchedule(Sandbox& sandbox, uint32_t seed) : sandbox_(&sandbox), random_(seed) {
  // How much damage is drawn depends on the files, so it has a generator of its own.
  const auto to_frames = [this](auto damage) {
    return [this, damage](size_t host) {
      Random random(random_.Between(0U, UINT32_MAX));
      std::cout << "  " << damage(Sandbox::DataDirOf(host), random) << " frames\n";
      return NoRemedy();
    };
  };
  kinds_ = {
      {"kill", true, [this](size_t host) { return Restart(host, SIGKILL); }},
      {"stop", true, [this](size_t host) { return Restart(host, SIGTERM); }},
      {"kill and damage", true,
       [this](size_t host) {
         Remedy remedy = Restart(host, SIGKILL);
         DamageAFile(host);
         return remedy;
       }},
      {"freeze", false,
       [this](size_t host) {
         sandbox_->node(host)->Freeze();
         return [this, host] { sandbox_->node(host)->Thaw(); };
       }},
      {"damage a file of", false,
       [this](size_t host) {
         DamageAFile(host);
         return NoRemedy();
       }},
      {"flip bits in frames of", false, to_frames(FlipFrames)},
      {"swap frames of", false, to_frames(SwapFrames)},
      {"fill the disk of", false, FillDisk},
      {"cut the peers off from", false, [](size_t host) { return Cut(host, Sandbox::Side::kPeers); }},
      {"cut the clients off from", false, [](size_t host) { return Cut(host, Sandbox::Side::kClients); }},
      {"add or drain the spare beside", false, [this](size_t /*host*/) { return JoinOrLeave(); }},
  };
}

void FaultSchedule::RunOne() {
  std::vector<size_t> healthy = {kElder, 1, 2};
  std::vector<Remedy> remedies = {Deal(healthy)};
  if (random_.Between(0, 3) == 0) remedies.push_back(Deal(healthy));
  // Some outlast the members' timeout.
  std::this_thread::sleep_for(std::chrono::milliseconds(random_.Between(200, 3000)));
  for (const Remedy& remedy : remedies) remedy();
  std::this_thread::sleep_for(std::chrono::milliseconds(random_.Between(0, 2000)));
}

FaultSchedule::Remedy FaultSchedule::Deal(std::vector<size_t>& healthy) {
  if (faults_ % kinds_.size() == 0) std::ranges::shuffle(kinds_, random_.engine());
  const Kind& kind = kinds_[faults_++ % kinds_.size()];
  const size_t first = kind.stops_the_node && healthy.front() == kElder ? 1 : 0;
  const size_t host = healthy[random_.Between(first, healthy.size() - 1)];
  std::erase(healthy, host);
  std::cout << (Clock::now() - began_) / std::chrono::seconds(1) << " s: " << kind.name << " node " << host << '\n';
  return kind.cause(host);
}

FaultSchedule::Remedy FaultSchedule::Restart(size_t host, int signal) {
  sandbox_->Stop(host, signal);
  return [this, host] { sandbox_->Launch(host); };
}

FaultSchedule::Remedy FaultSchedule::JoinOrLeave() {
  if (sandbox_->node(kSpare) != nullptr) {
    sandbox_->Stop(kSpare, SIGTERM);
  } else {
    sandbox_->Launch(kSpare, {"--stop-hand-over", "3s"});
  }
  return NoRemedy();
}

void FaultSchedule::DamageAFile(size_t host) {
  Random random(random_.Between(0U, UINT32_MAX));
  // Regions are the many, so each kind of file gets the same chance.
  std::map<std::string, std::vector<std::filesystem::path>> kinds;
  for (const std::filesystem::path& file : FilesUnder(Sandbox::DataDirOf(host))) {
    // A flipped bit may make the marker that of a newer format, which a node must refuse.
    if (file.filename() == "KVTRIE") continue;
    kinds[file.has_extension() ? file.extension().string() : file.filename().string().substr(0, 4)].push_back(file);
  }
  if (kinds.empty()) return;
  const auto& files = std::next(kinds.begin(), random.Between<ptrdiff_t>(0, std::ssize(kinds) - 1))->second;
  const std::filesystem::path& file = files[random.Between<size_t>(0, files.size() - 1)];
  const auto harm = random.Between<size_t>(0, kHarms.size() - 1);
  std::cout << "  harm " << harm << " to " << file.filename().string() << '\n';
  Inflict(kHarms.at(harm), file, random);
}

}  // namespace kvtrie::test
