// The gRPC servers of a node.
#pragma once

#include <memory>
#include <span>

#include "common/rpc/address.h"
#include "common/rpc/keyring.h"

namespace grpc {
class Server;
class ServerCredentials;
class Service;
}  // namespace grpc

namespace kvtrie {

struct Listener {
  Address address;
  std::shared_ptr<grpc::ServerCredentials> tls;  // Null for plain text.
  bool introspects = true;                       // Health and reflection, which answer anyone.
  std::span<grpc::Service* const> services;
};

// It must outlive its server, and the keyring must outlive it.
std::shared_ptr<grpc::ServerCredentials> ServeTlsWith(Keyring& keyring);

// It sets the address's port to the one that it really got.
Result<std::unique_ptr<grpc::Server>> Listen(Listener& listener);

// For the probes that name the cache's service. Without a name, they ask only whether the process lives.
void SetReady(grpc::Server& server, bool ready);

}  // namespace kvtrie
