#include "services/rpc/listener.h"

#include <grpc/grpc_security.h>
#include <grpcpp/ext/health_check_service_server_builder_option.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>

#include <utility>

#include "common/base/fork.h"
#include "common/rpc/wire.h"
#include "kvtrie/v1/cache.grpc.pb.h"

namespace kvtrie {
namespace {

// A peer that stops answering pings loses its connection, and with it the room of its unfinished writes.
constexpr int kKeepaliveMilliseconds = 10'000;

// gRPC takes in a whole message before any handler has seen who sent it. Past these bounds it has callers wait, and
// then ends their calls.
struct Bounds {
  int message_bytes = 0;
  int threads = 0;  // For the methods that block.
  int streams = 0;  // Of one connection.
  size_t memory_bytes = 0;
};
constexpr Bounds kCacheBounds = {kMaxMessageBytes, 1024, 8192, 256 * kMiB};
constexpr Bounds kHealthBounds = {4096, 16, 16, 16 * kMiB};

// So a certificate that has expired, or whose authority is no longer trusted, stops working. Calls under way go on.
constexpr int kLongestConnectionMilliseconds = 3'600'000;

// gRPC adds health and reflection to all servers of a process, unless one opts out.
class NoIntrospection final : public grpc::HealthCheckServiceServerBuilderOption {
 public:
  NoIntrospection() : HealthCheckServiceServerBuilderOption(nullptr) {}

  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override { plugins->clear(); }
};

// Each handshake takes the keyring's keys. gRPC's own watcher of files aborts on one that is being rewritten.
class RenewedTls final : public grpc::ServerCredentials {
 public:
  explicit RenewedTls(Keyring& keyring) : keyring_(&keyring) {}

  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    // A caller without a certificate may have a token, and otherwise the authenticator tells it what it lacks.
    const std::unique_ptr<grpc_server_credentials, void (*)(grpc_server_credentials*)> credentials(
        grpc_ssl_server_credentials_create_with_options(grpc_ssl_server_credentials_create_options_using_config_fetcher(
            GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY, Renew, this)),
        grpc_server_credentials_release);
    return grpc_server_add_http2_port(server, address.c_str(), credentials.get());
  }

  // gRPC serialises the calls.
  static grpc_ssl_certificate_config_reload_status Renew(void* self, grpc_ssl_server_certificate_config** config) {
    RenewedTls& tls = *static_cast<RenewedTls*>(self);
    const Keyring::Keys keys = tls.keyring_->Current();
    if (std::exchange(tls.given_, keys) == keys) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair identity = {keys.key.c_str(), keys.cert.c_str()};
    *config = grpc_ssl_server_certificate_config_create(keys.ca.c_str(), &identity, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  Keyring* keyring_;
  Keyring::Keys given_;
};

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const Listener& listener) {
  return listener.tls ? listener.tls : grpc::InsecureServerCredentials();
}

// It comes before the first builder is made.
Status PrepareGrpc() {
  KVTRIE_RETURN_IF_ERROR(NoteCall());
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  return {};
}

Result<std::unique_ptr<grpc::Server>> Build(grpc::ServerBuilder& builder, const Listener& listener) {
  if (!listener.introspects) builder.SetOption(std::make_unique<NoIntrospection>());
  for (grpc::Service* service : listener.services) builder.RegisterService(service);
  const Bounds bounds = listener.services.empty() ? kHealthBounds : kCacheBounds;
  builder.SetMaxReceiveMessageSize(bounds.message_bytes);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(bounds.threads).Resize(bounds.memory_bytes));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, bounds.streams);
  if (listener.tls) {
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, kLongestConnectionMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS, kLongestConnectionMilliseconds);
  }
  // Otherwise a second node on the same port would start, and take half of the connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMilliseconds);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) {
    return Invalid("cannot listen on ", listener.address.ToString(),
                   ": it is in use, or is not an address of this machine");
  }
  SetReady(*server, false);
  return server;
}

}  // namespace

std::shared_ptr<grpc::ServerCredentials> ServeTlsWith(Keyring& keyring) {
  return std::make_shared<RenewedTls>(keyring);
}

Result<std::unique_ptr<grpc::Server>> Listen(Listener& listener) {
  KVTRIE_RETURN_IF_ERROR(PrepareGrpc());
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(listener.address.ToString(), CredentialsOf(listener), &port);
  Result<std::unique_ptr<grpc::Server>> server = Build(builder, listener);
  if (server.ok()) listener.address.port = static_cast<uint16_t>(port);
  return server;
}

Result<AdoptingServer> StartAdopting(const Listener& listener) {
  using External = grpc::experimental::ExternalConnectionAcceptor;
  KVTRIE_RETURN_IF_ERROR(PrepareGrpc());
  grpc::ServerBuilder builder;
  const std::shared_ptr<External> external = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, CredentialsOf(listener));
  std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  Result<std::unique_ptr<grpc::Server>> server = Build(builder, listener);
  KVTRIE_RETURN_IF_ERROR(server.status());
  return AdoptingServer{*std::move(server), std::move(queue), [external](Descriptor socket) {
                          External::NewConnectionParameters connection;
                          connection.fd = socket.Release();
                          external->HandleNewConnection(&connection);
                        }};
}

void SetReady(grpc::Server& server, bool ready) {
  if (grpc::HealthCheckServiceInterface* health = server.GetHealthCheckService()) {
    health->SetServingStatus(v1::CacheService::service_full_name(), ready);
  }
}

}  // namespace kvtrie
