// Opens a direct connection to a node.
#pragma once

#include <stop_token>

#include "common/rpc/channel.h"
#include "common/transport/connection.h"
#include "common/transport/transport_choice.h"

namespace kvtrie {

using TicketBox = Mailbox<v1::TicketResponse>;

std::shared_ptr<TicketBox> AskForTicket(Channel& node);

struct DialOptions {
  Address node;
  bool encrypts = false;  // The caller's own credentials decide that, and nothing that the other end says.
  v1::Traffic traffic = v1::TRAFFIC_READ;
  TransportChoice choice = TransportChoice::kTcp;
  std::stop_token stop;
};

struct Dialed {
  std::shared_ptr<Connection> connection;  // Null after a failure.
  Status failure;                          // kNotFound means that the node answered, and something stands in the way.
  std::string no_ring;                     // Why there is none.
  bool ring_failed = false;                // If so, a plain socket would work.
};

// On the event loop that is to own the connection. It takes a few seconds at most.
Task<Dialed> Dial(const DialOptions& options, const std::shared_ptr<TicketBox>& ticket);

}  // namespace kvtrie
