// The profiles that a cluster offers its writers.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "client/lookup/router.h"
#include "client/profiles/profile_file.h"
#include "kvtrie/v1/cluster.pb.h"

namespace kvtrie {

// All that the router knows, in an order that spreads the load, with the sound ones first.
std::vector<SharedNode> NodesInTurn(Router& router);

// The caller's tenant's, from the first node that answers. Each checkpoint's are together, the newest first. An empty
// checkpoint matches all.
Result<std::vector<v1::Publication>> ListPublications(Router& router, const std::string& checkpoint, Deadline deadline);

// The one that writers of the checkpoint use, or null.
const v1::Publication* CurrentOf(std::span<const v1::Publication> publications, const std::string& checkpoint);

// Changes them, which takes the right admin. Its calls block. After one that fails, the current profile is as it was.
class Publisher {
 public:
  // It fails unless a node answers. `timeout` is for each answer.
  static Result<Publisher> Open(const std::string& address, const Credentials& credentials, Clock::duration timeout);

  Status CheckRight();
  Result<std::vector<v1::Publication>> List() { return ListPublications(*router_, "", After(timeout_)); }

  // Makes it the current one of its checkpoint.
  Result<v1::Publication> Publish(const ProfileFile& file);

  // The newest of the checkpoint's others becomes current, if there is one.
  Status RollBack(v1::Publication publication);

 private:
  Publisher(std::unique_ptr<Router> router, Clock::duration timeout) : router_(std::move(router)), timeout_(timeout) {}

  std::future<Result<v1::PublishResponse>> Ask(NodeClient& node, const v1::Publication* publication);

  // Probes would spread it too, but the caller may rely on it as soon as this returns. It fails if no node takes it.
  Status TellAll(const v1::Publication* publication);

  std::unique_ptr<Router> router_;
  Clock::duration timeout_;
};

}  // namespace kvtrie
