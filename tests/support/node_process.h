#pragma once

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "tests/support/folder.h"

namespace kvtrie::test {

// `kvtrie serve`, for tests that kill or freeze a node. It dies with this object, or with the thread that made it.
class NodeProcess {
 public:
  // Returns once it listens. A `launcher` must replace itself by the command that follows it.
  explicit NodeProcess(std::vector<std::string> words, const std::vector<std::string>& launcher = {}) {
    words.insert(words.begin(), {KVTRIE_PROGRAM, "serve"});
    words.insert(words.begin(), launcher.begin(), launcher.end());
    std::vector<char*> arguments(words.size() + 1);
    for (size_t index = 0; index < words.size(); ++index) arguments[index] = words[index].data();
    const int output = open((folder_.path() / "log").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    process_ = fork();
    if (process_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      dup2(output, STDERR_FILENO);
      execvp(arguments[0], arguments.data());
      _exit(EXIT_FAILURE);
    }
    close(output);
    if (process_ < 0) throw std::runtime_error("cannot fork");
    const std::string marker = "listening on ";
    for (; address_.empty(); std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      if (waitpid(process_, nullptr, WNOHANG) != 0) throw std::runtime_error("the node does not start:\n" + Log());
      const std::string log = Log();
      const size_t begin = log.find(marker);
      const size_t end = log.find('\n', begin);
      if (end != std::string::npos) address_ = log.substr(begin + marker.size(), end - begin - marker.size());
    }
  }
  NodeProcess(const NodeProcess&) = delete;
  NodeProcess& operator=(const NodeProcess&) = delete;
  ~NodeProcess() { End(SIGKILL); }

  // Returns its status, as waitpid gives it.
  int End(int signal) {
    int status = 0;
    if (process_ == 0) return status;
    kill(process_, signal);
    waitpid(std::exchange(process_, 0), &status, 0);
    return status;
  }

  void Freeze() const {
    kill(process_, SIGSTOP);
    waitpid(process_, nullptr, WUNTRACED);
  }
  void Thaw() const { kill(process_, SIGCONT); }

  [[nodiscard]] bool Ended() const {
    siginfo_t ending{};
    return waitid(P_PID, static_cast<id_t>(process_), &ending, WEXITED | WNOHANG | WNOWAIT) != 0 || ending.si_pid != 0;
  }

  [[nodiscard]] pid_t id() const { return process_; }
  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] std::string Log() const {
    return (std::ostringstream() << std::ifstream(folder_.path() / "log").rdbuf()).str();
  }

 private:
  TemporaryFolder folder_;
  pid_t process_ = 0;
  std::string address_;
};

}  // namespace kvtrie::test
