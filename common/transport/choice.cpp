#include "common/transport/choice.h"

#include "common/transport/direct_transport.h"
#include "common/transport/grpc/grpc_transport.h"

namespace kvtrie {

Result<std::unique_ptr<Transport>> MakeTransport(TransportChoice choice, std::shared_ptr<Channel> channel,
                                                 std::function<void(const std::string&)> say) {
  switch (choice) {
    case TransportChoice::kAuto:
      return MakeDirectTransport(channel, {.say = std::move(say)});
    case TransportChoice::kTcp:
    case TransportChoice::kUcx:
      return MakeDirectTransport(channel, {choice, std::chrono::seconds(2), std::move(say)});
    case TransportChoice::kGrpc:
      return MakeGrpcTransport(std::move(channel));
  }
  return Invalid("there is no transport number ", static_cast<int>(choice));
}

}  // namespace kvtrie
