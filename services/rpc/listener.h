// The gRPC servers of a node.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "common/base/descriptor.h"
#include "common/rpc/address.h"
#include "common/rpc/keyring.h"

namespace grpc {
class Server;
class ServerCompletionQueue;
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

// A server that does not listen, and is given its connections.
struct AdoptingServer {
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;  // For its asynchronous methods.
  std::function<void(Descriptor socket)> adopt;
};

Result<AdoptingServer> StartAdopting(const Listener& listener);

// It must outlive its server, and the keyring must outlive it.
std::shared_ptr<grpc::ServerCredentials> ServeTlsWith(Keyring& keyring);

// It sets the address's port to the one that it really got.
Result<std::unique_ptr<grpc::Server>> Listen(Listener& listener);

// For the probes that name the cache's service. Without a name, they ask only whether the process lives.
void SetReady(grpc::Server& server, bool ready);

}  // namespace kvtrie
