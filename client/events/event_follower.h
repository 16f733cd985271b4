#pragma once

#include <future>
#include <map>
#include <memory>
#include <string>

#include "client/events/block_index.h"
#include "client/lookup/router.h"
#include "kvtrie/v1/events.pb.h"

namespace kvtrie {

// Follows every node in a cluster's view, and knows which blocks of one model any of them holds for the caller's
// tenant. Its owner serialises the calls.
class EventFollower {
 public:
  struct Options {
    std::string model;               // Its id, name or weights.
    Clock::duration node_timeout{};  // The blocks of a node that is silent or out of the view for this long are gone.
  };

  struct Update {
    BlockIndex::Changes changes;
    std::vector<std::string> notices;  // For the log.
  };

  // It fails unless a node answers, and lets the caller read.
  static Result<std::unique_ptr<EventFollower>> Open(const std::string& address, const Credentials& credentials,
                                                     Options options);

  EventFollower(std::unique_ptr<Router> router, Options options)
      : router_(std::move(router)), options_(std::move(options)) {}

  // Takes the answers that have come, and asks again. It waits for no node, so call it every few milliseconds.
  Update Poll();

  [[nodiscard]] const BlockIndex& index() const { return index_; }

 private:
  struct FollowedNode {
    v1::EventCursor cursor;
    std::future<Result<v1::PollResponse>> answer;
    Deadline ask_at;
    Clock::time_point heard_at = Clock::now();
    Status failure;
    bool is_current = false;
    absl::flat_hash_map<uint64_t, BlockIndex::Hashes> segments;
    BlockIndex::Hashes superseded;  // What it held before a reset. That counts until the new snapshot is whole.
  };

  void Hear(const std::string& address, FollowedNode& node, const Result<v1::PollResponse>& answer);

  // Leaves all that the node holds in `superseded`.
  void Reset(FollowedNode& node);

  const std::unique_ptr<Router> router_;
  const Options options_;
  Deadline refresh_at_;
  std::map<std::string, FollowedNode> nodes_;  // By address.
  BlockIndex index_;
  std::vector<std::string> notices_;
};

}  // namespace kvtrie
