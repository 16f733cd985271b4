// What stands behind a Client: its connections, its threads, and the way of a call through them.
#pragma once

#include <future>
#include <memory>
#include <vector>

#include "client/api/options.h"
#include "client/api/reporter.h"
#include "client/core/context.h"
#include "client/core/prompt_keys.h"
#include "client/lookup/fanout.h"
#include "client/parallel/gpu_work.h"
#include "client/types/requests.h"
#include "client/write/readiness.h"

namespace kvtrie {

// Any thread may call. Each call returns at once: even the hashing is left to the call's own thread.
class Session {
 public:
  using Results = std::vector<Result<Outcome>>;
  using Operation = Reporter::Operation;

  // `make_transport` may be empty, for the one that the options name.
  static Result<std::unique_ptr<Session>> Open(ClientOptions options, TransportMaker make_transport);

  // For lookups, pins and unpins.
  std::future<Results> Ask(Operation operation, std::vector<Prompt> prompts, HandOffs hand_offs, Deadline deadline);
  std::future<Results> Get(std::vector<GetRequest> requests, HandOffs hand_offs, Deadline deadline);

  // With `readiness`, it is the hand-off of one request.
  std::future<Results> Put(std::vector<PutRequest> requests, const std::shared_ptr<Readiness>& readiness,
                           Deadline deadline);

  [[nodiscard]] Result<PromptKeys> KeysOf(Prompt prompt) const;
  [[nodiscard]] const PipelineContext& context() const { return context_; }
  [[nodiscard]] Device& device() { return device_; }
  [[nodiscard]] const ClientOptions& options() const { return options_; }
  [[nodiscard]] const prometheus::Registry& metrics() const { return reporter_.registry(); }

 private:
  // A request that has passed its checks.
  struct Job {
    PromptKeys keys;
    PutRequest put;
    GetRequest get;
    GpuWork* gpu = nullptr;  // For a view that lies there.
  };

  using Jobs = std::vector<Result<Job>>;

  struct Parts;

  // For each request, or null.
  using GpuWorks = std::vector<std::shared_ptr<GpuWork>>;

  Session(ClientOptions options, Parts parts);

  // `run` gives an outcome for each job that is ok.
  template <typename Request, typename Run>
  std::future<Results> Start(Operation operation, ThreadPool& pool, std::vector<Request> requests, GpuWorks works,
                             const std::shared_ptr<Readiness>& readiness, Run run);

  std::shared_ptr<GpuWork> BeginGpuWork(const KvView& view, uint64_t job, Readiness* readiness);

  Results Conclude(Operation operation, const Jobs& jobs, std::vector<Outcome> outcomes, Clock::time_point began);

  [[nodiscard]] Result<Job> Admit(Prompt prompt, GpuWork* /*gpu*/ = nullptr) const;
  [[nodiscard]] Result<Job> Admit(GetRequest request, GpuWork* gpu) const;
  [[nodiscard]] Result<Job> Admit(PutRequest request, GpuWork* gpu) const;

  [[nodiscard]] std::vector<Outcome> Look(std::span<const Job* const> jobs, HandOffs hand_offs,
                                          Deadline deadline) const;
  [[nodiscard]] std::vector<Outcome> Read(std::span<const Job* const> jobs, HandOffs hand_offs,
                                          Deadline deadline) const;

  const ClientOptions options_;
  const RankShard shard_;
  Reporter reporter_;
  const std::unique_ptr<Router> router_;
  const Result<FrameEncoder> encoder_;  // Only a put minds its failure.
  ProfileCache profiles_;
  Device device_;
  ThreadPool codec_threads_;
  ThreadPool transfer_threads_;
  const PipelineContext context_;

  std::mutex starting_mutex_;  // Or two calls could take the last thread of a pool.

  // Apart, so that slow writes turn no read or hand-off away. Last, so that calls end before anything that they use.
  ThreadPool reads_;
  ThreadPool writes_;
  ThreadPool hand_offs_;
};

}  // namespace kvtrie
