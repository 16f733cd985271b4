#include <malloc.h>
#include <pthread.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "services/cli/commands.h"
#include "services/rpc/node.h"

namespace kvtrie {

int Serve(const NodeSettings& settings) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("kvtrie"));
#ifdef __GLIBC__
  // Frames are freed by other threads than made them. With an arena for each thread, every arena would grow to the
  // limit.
  mallopt(M_ARENA_MAX, 1);  // NOLINT(concurrency-mt-unsafe): no other thread has started.
#endif

  // Blocked before any thread starts, so that only this one sees them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  {
    const Result<std::unique_ptr<Node>> node = Node::Start(settings);
    if (!node.ok()) {
      std::cerr << "kvtrie serve: " << node.status().message() << '\n';
      return EXIT_FAILURE;
    }
    if (settings.data_dir.empty()) spdlog::info("there is no --data-dir, so nothing outlasts this process");
    spdlog::info("listening on {}", (*node)->address().ToString());
    int received = 0;
    sigwait(&stop_signals, &received);
    spdlog::info("stopping");
  }
  spdlog::info("stopped");
  return EXIT_SUCCESS;
}

}  // namespace kvtrie
