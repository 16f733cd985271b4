// What stands behind a Client: its connections, its threads, and the way of a call through them.
#pragma once

#include <future>
#include <memory>
#include <vector>

#include "client/api/call_queue.h"
#include "client/api/options.h"
#include "client/api/reporter.h"
#include "client/api/writer_codec.h"
#include "client/core/context.h"
#include "client/core/prompt_keys.h"
#include "client/lookup/fanout.h"
#include "client/parallel/gpu_work.h"
#include "client/read/layer_progress.h"
#include "client/types/requests.h"
#include "client/write/readiness.h"
#include "common/async/spawn.h"
#include "common/keys/object_key.h"

namespace kvtrie {

// Any thread may call. Each call returns at once: even the hashing is left to the call's own task.
class Session {
 public:
  using Results = std::vector<Result<Outcome>>;
  using Operation = Reporter::Operation;

  // `make_transport` may be empty, for the one that the options name.
  static Result<std::unique_ptr<Session>> Open(ClientOptions options, TransportMaker make_transport);

  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { calls_.Wait(); }

  // For lookups, pins and unpins.
  std::future<Results> Ask(Operation operation, std::vector<Prompt> prompts, HandOffs hand_offs, Deadline deadline);

  // With `progress`, it is the layerwise get of one request.
  std::future<Results> Get(std::vector<GetRequest> requests, HandOffs hand_offs, Deadline deadline,
                           std::shared_ptr<LayerProgress> progress = nullptr);

  // With `readiness`, it is the hand-off of one request.
  std::future<Results> Put(std::vector<PutRequest> requests, const std::shared_ptr<Readiness>& readiness,
                           Deadline deadline);

  std::future<Status> PutObject(const ObjectName& name, ByteSpan bytes, std::chrono::milliseconds ttl,
                                Deadline deadline);
  std::future<Result<Bytes>> GetObject(const ObjectName& name, Deadline deadline);

  [[nodiscard]] Result<PromptKeys> KeysOf(Prompt prompt) const;
  [[nodiscard]] const PipelineContext& context() const { return context_; }
  [[nodiscard]] WriterCodec& writer_codec() { return writer_codec_; }
  [[nodiscard]] Reporter& reporter() { return reporter_; }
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

  // What a call has beside its requests.
  struct Call {
    Operation operation = Operation::kLookup;
    HandOffs hand_offs = HandOffs::kIgnore;
    Deadline deadline;
    GpuWorks works;
    std::shared_ptr<Readiness> readiness;
    std::shared_ptr<LayerProgress> progress;
    Clock::time_point began = Clock::now();
    Result<CallQueue::Place> place = CallQueue::Place();
    std::promise<Results> results;
  };

  using Admitted = std::span<const Job* const>;

  template <typename Request>
  std::future<Results> Start(std::vector<Request> requests, Call call);

  template <typename Request>
  Task<> Serve(std::vector<Request> requests, Call call);

  template <typename Answer>
  std::future<Answer> StartObjectCall(Operation operation, CallQueue& queue, const Status& checked, Task<Outcome> task);

  // A call that has found no place only reports that, and does so at once.
  void Launch(bool placed, Task<> call);

  // An outcome for each job.
  Task<std::vector<Outcome>> Run(Admitted jobs, const Call& call);

  CallQueue& QueueOf(const Call& call);

  std::shared_ptr<GpuWork> BeginGpuWork(const KvView& view, uint64_t job, Readiness* readiness);

  Results Conclude(const Call& call, const Jobs& jobs, std::vector<Outcome> outcomes);

  [[nodiscard]] Result<Job> Admit(Prompt prompt, GpuWork* /*gpu*/ = nullptr) const;
  [[nodiscard]] Result<Job> Admit(GetRequest request, GpuWork* gpu) const;
  [[nodiscard]] Result<Job> Admit(PutRequest request, GpuWork* gpu) const;

  Task<std::vector<Outcome>> Look(Admitted jobs, const Call& call) const;
  Task<std::vector<Outcome>> Read(Admitted jobs, const Call& call);
  Task<Outcome> ReadOne(const Job& job, Findings found, const Call& call);
  Task<Outcome> Write(const Job& job, const Call& call);

  [[nodiscard]] Digest RootFor(const std::string& salt, const std::string& adapter) const;
  [[nodiscard]] ObjectKey KeyOf(const ObjectName& name) const;

  const ClientOptions options_;
  const std::string codec_in_root_;
  const RankShard shard_;
  Reporter reporter_;
  const std::unique_ptr<Router> router_;
  ProfileCache profiles_;
  Device device_;
  ThreadPool codec_threads_;
  SizeRatio size_ratio_;
  const PipelineContext context_;
  WriterCodec writer_codec_;

  // Apart, so that slow writes turn no read or hand-off away.
  CallQueue reads_;
  CallQueue writes_;
  CallQueue hand_offs_;
  CallQueue blocking_;
  ByteBudget awaiting_reads_;  // They keep their bytes for as long as a prefill takes.
  TaskGroup calls_;
};

}  // namespace kvtrie
