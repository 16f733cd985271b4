// Real `kvtrie serve` processes that make up a cluster, and traffic that checks every byte that it reads.
#pragma once

#include <atomic>
#include <thread>

#include "kvtrie/v1/cluster.pb.h"
#include "tests/support/node_process.h"
#include "tests/support/rig.h"

namespace kvtrie::test {

struct StoredPrompt {
  std::vector<Token> tokens;
  OwnedKv kv;
};

class Cluster : public Rig {
 protected:
  static constexpr size_t kMostNodes = 12;

  Cluster();

  // Starts the first `count` nodes, with two replicas unless `flags` say otherwise, and waits until they are settled.
  // Unless `flags` name another membership, each is given a list of them.
  void Start(size_t count, std::vector<std::string> flags = {});

  // Starts one more, or one again on its port and folder.
  void Launch(size_t index, const std::vector<std::string>& own_flags = {});
  void Stop(size_t index, int signal);

  v1::ReportResponse ReportOf(size_t index);
  double SeriesOf(size_t index, const std::string& name) { return ReportOf(index).series().at("kvtrie_" + name); }

  // For each running node.
  std::vector<double> Series(const std::string& name);
  double Total(const std::string& name);

  // Until the running nodes see just each other, and have moved all that they must.
  void AwaitSettled();

  template <typename Response, typename Request>
  Response Tell(size_t index, Request request) {
    *request.mutable_greeting() = greeting_;
    return Must(channels_[index]->Ask<Response>(request, Soon()).get());
  }

  // A client that knows one node's address. It is so patient that a busy machine costs a write no replica.
  ClientOptions OptionsVia(size_t index, Quality quality = Quality::kExact);
  std::unique_ptr<Client> Via(size_t index) { return Must(Client::Connect(OptionsVia(index))); }

  // Adds to `prompts`.
  void Store(Client& client, size_t count, uint32_t tokens);
  void ExpectAllHit(Client& client);

  std::string disk = "256MiB";  // Empty for no data folder.
  std::string memory = "64MiB";
  std::string member_timeout = "2s";
  std::vector<std::string> addresses;
  std::vector<std::string> names;  // Placement hashes them, so they are the same in every run.
  std::vector<std::unique_ptr<NodeProcess>> nodes;
  std::vector<StoredPrompt> prompts;

 private:
  v1::Greeting greeting_;
  std::vector<std::string> flags_;
  RpcLoop loop_;
  std::vector<std::shared_ptr<Channel>> channels_;
};

// Reads stored prompts over and over, and writes short new ones, until it is destroyed. Wrong KV fails the test.
// It has the default lookup timeout.
class Traffic {
 public:
  struct Tally {
    std::atomic<int> calls = 0;
    std::atomic<int> short_reads = 0;  // But for those that a late answer of a sound node explains.
    std::atomic<int> failed_writes = 0;
    std::atomic<int> timed_out = 0;  // Took as long as a lookup may, or longer.
    std::atomic<int> overdue = 0;    // Returned well past the deadline.
  };

  Traffic(ClientOptions options, const std::vector<StoredPrompt>& prompts);

  void AwaitCalls(int count) const;

  // Until its client asks that node again, which may be after the other nodes do.
  void AwaitAnswerOf(const std::string& address) const;

  // That node's silence explains no short read. The address must outlive it, and null stands for none.
  void NoteFrozen(const std::string* address) { frozen_ = address; }

  [[nodiscard]] const Tally& tally() const { return tally_; }

 private:
  [[nodiscard]] bool LeftLateNodeOut(const Findings& found) const;
  void Call(uint32_t number);

  const ClientOptions options_;
  const std::vector<StoredPrompt>* prompts_;
  std::unique_ptr<Client> client_;
  std::atomic<const std::string*> frozen_ = nullptr;
  Tally tally_;
  std::jthread thread_;
};

}  // namespace kvtrie::test
