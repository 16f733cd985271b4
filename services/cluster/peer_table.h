// What a node has heard from each address that it probes, and the view that follows from that.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "common/cluster/view.h"
#include "common/rpc/channel.h"
#include "kvtrie/v1/cluster.pb.h"

namespace kvtrie {

struct Peer {
  std::shared_ptr<Channel> channel;
  bool listed = false;                   // Otherwise it is known only from its own probes, and while it answers.
  std::optional<v1::Presence> presence;  // Set for a member.
  std::optional<uint64_t> drops;         // As it last said.
  std::string error = "it has not answered yet";

  bool probing = false;
  Deadline next_probe;
  Clock::time_point answered_from;  // When the latest probe that has ended began.
  uint32_t failures = 0;
  Clock::time_point failing_since;
};

// Its owner serialises the calls.
class PeerTable {
 public:
  PeerTable(RpcLoop& loop, std::shared_ptr<Keyring> keyring, Clock::duration member_timeout)
      : loop_(&loop), keyring_(std::move(keyring)), member_timeout_(member_timeout) {}

  [[nodiscard]] std::map<std::string, Peer>& peers() { return peers_; }

  [[nodiscard]] std::shared_ptr<Channel> NewChannel(Address address) const {
    return std::make_shared<Channel>(std::move(address), *loop_, keyring_);
  }

  void SetListed(const std::vector<Address>& addresses);

  // Null if the address does not parse, or the table is full.
  Peer* Meet(const std::string& address);

  void Answered(const std::string& address, v1::Presence presence);

  // `waited` is how long the probe was given.
  void Failed(const std::string& address, const Status& status, Clock::duration waited);

  // Grows whenever a member has restarted or has been out of reach, and so may lack what it should have.
  [[nodiscard]] uint64_t returns() const { return returns_; }

  // Whether the view may have changed since the last call.
  bool TakeChange() { return std::exchange(changed_, false); }

  // Whether each address has answered as a member, or has failed to.
  [[nodiscard]] bool AllTried() const;

  // The instances of the members that are joining, and answer.
  [[nodiscard]] std::vector<uint64_t> Joiners() const;

  // Whether any member has finished joining.
  [[nodiscard]] bool AnyJoined() const;

  // Whether each member has copied to that instance all that it should. One that cannot say so is taken to have.
  [[nodiscard]] bool AllHaveFilled(uint64_t instance) const;

  // `own` counts if it has an address, or if nobody else does.
  View ViewWith(const v1::Presence& own);

 private:
  RpcLoop* loop_;
  std::shared_ptr<Keyring> keyring_;
  const Clock::duration member_timeout_;
  std::map<std::string, Peer> peers_;
  uint64_t returns_ = 0;
  bool changed_ = false;
};

// Whether two say the same, as far as a view goes.
bool SamePresence(const v1::Presence& one, const v1::Presence& other);

}  // namespace kvtrie
