#include "tests/support/etcd.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "common/base/deadline.h"
#include "tests/support/ports.h"

namespace kvtrie::test {
namespace {

std::string EtcdLog(const std::filesystem::path& folder, size_t member) {
  return (std::ostringstream() << std::ifstream(folder / Concat(member, ".log")).rdbuf()).str();
}

// The process dies with the thread that started it, so a test that crashes leaves nothing behind.
pid_t SpawnEtcd(std::vector<std::string> words, const std::filesystem::path& log) {
  std::vector<char*> arguments(words.size() + 1);
  for (size_t index = 0; index < words.size(); ++index) arguments[index] = words[index].data();
  const int output = open(log.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  const pid_t process = fork();
  if (process == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    execvp(arguments[0], arguments.data());
    _exit(EXIT_FAILURE);
  }
  close(output);
  if (process < 0) throw std::runtime_error("cannot fork");
  return process;
}

}  // namespace

Etcd::Etcd(size_t members, const std::string& host) {
  constexpr int kAttempts = 3;
  for (int attempt = 1;; ++attempt) {
    const std::filesystem::path folder = folder_.path() / std::to_string(attempt);
    std::filesystem::create_directory(folder);
    if (Start(members, host, folder)) return;
    KillAll();
    if (attempt == kAttempts) throw std::runtime_error("etcd (of etcd-server) does not start:\n" + EtcdLog(folder, 0));
  }
}

Etcd::~Etcd() { KillAll(); }

bool Etcd::Start(size_t members, const std::string& host, const std::filesystem::path& folder) {
  endpoints_.assign(members, {});
  processes_.assign(members, 0);
  std::vector<std::string> peers(members);
  std::string cluster;
  for (size_t member = 0; member < members; ++member) {
    endpoints_[member] = {host, ReservePort(host)};
    peers[member] = Concat("http://", host, ':', ReservePort(host));
    cluster += Concat(member == 0 ? "" : ",", member, '=', peers[member]);
  }
  for (size_t member = 0; member < members; ++member) {
    const std::string clients = "http://" + endpoints_[member].ToString();
    processes_[member] =
        SpawnEtcd({"etcd", Concat("--name=", member), "--data-dir=" + (folder / std::to_string(member)).string(),
                   "--listen-client-urls=" + clients, "--advertise-client-urls=" + clients,
                   "--listen-peer-urls=" + peers[member], "--initial-advertise-peer-urls=" + peers[member],
                   "--initial-cluster=" + cluster, "--heartbeat-interval=30", "--election-timeout=300"},
                  folder / Concat(member, ".log"));
  }
  const Deadline deadline = After(std::chrono::seconds(30));
  for (size_t ready = 0; ready < members; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
    for (pid_t& process : processes_) {
      if (waitpid(process, nullptr, WNOHANG) == 0) continue;
      process = 0;
      return false;
    }
    if (Passed(deadline)) return false;
    if (EtcdLog(folder, ready).find("ready to serve client requests") != std::string::npos) ++ready;
  }
  return true;
}

void Etcd::Freeze(size_t member) {
  if (const pid_t process = processes_.at(member); process != 0 && kill(process, SIGSTOP) == 0) {
    waitpid(process, nullptr, WUNTRACED);
  }
}

void Etcd::Thaw(size_t member) {
  if (const pid_t process = processes_.at(member); process != 0) kill(process, SIGCONT);
}

void Etcd::Kill(size_t member) {
  if (const pid_t process = std::exchange(processes_.at(member), 0); process != 0 && kill(process, SIGKILL) == 0) {
    waitpid(process, nullptr, 0);
  }
}

void Etcd::KillAll() {
  for (size_t member = 0; member < processes_.size(); ++member) Kill(member);
}

}  // namespace kvtrie::test
