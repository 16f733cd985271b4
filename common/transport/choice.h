// The one place that decides how frames travel to a node.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/rpc/channel.h"
#include "common/transport/transport.h"
#include "common/transport/transport_choice.h"

namespace kvtrie {

// It starts nothing yet. `say` is told, inside a call, if frames do not go the way that was asked for.
Result<std::unique_ptr<Transport>> MakeTransport(TransportChoice choice, std::shared_ptr<Channel> channel,
                                                 std::function<void(const std::string&)> say = {});

}  // namespace kvtrie
