#pragma once

#include <cstdint>
#include <string>

#include "common/base/result.h"

namespace kvtrie {

enum class TransportChoice : uint8_t { kAuto, kGrpc, kUcx, kTcp };

inline Result<TransportChoice> ParseTransport(const std::string& name) {
  if (name == "auto") return TransportChoice::kAuto;
  if (name == "tcp") return TransportChoice::kTcp;
  if (name == "ucx") return TransportChoice::kUcx;
  if (name == "grpc") return TransportChoice::kGrpc;
  return Invalid("unknown transport '", name, "': choose auto, tcp, ucx or grpc");
}

}  // namespace kvtrie
