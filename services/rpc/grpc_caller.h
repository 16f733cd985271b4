#pragma once

#include <absl/strings/str_replace.h>
#include <grpcpp/server_context.h>

#include <algorithm>

#include "common/rpc/wire.h"
#include "services/auth/gate.h"

namespace kvtrie {

inline Proof ProofOf(const Gate& gate, const grpc::ServerContext& context) {
  // As ipv4:HOST:PORT, or with an IPv6 address between escaped brackets.
  const std::string peer = absl::StrReplaceAll(context.peer(), {{"%5B", "["}, {"%5D", "]"}});
  Proof proof = {.is_own_user = gate.IsOwnUser(std::string_view(peer).substr(peer.find(':') + 1))};
  for (const grpc::string_ref& name : context.auth_context()->GetPeerIdentity()) {
    proof.names.push_back(CanonicalName({name.data(), name.size()}));
  }
  for (const auto& [key, text] : context.client_metadata()) {
    const std::string_view value(text.data(), text.size());
    if (key == kTenantHeader) proof.acts_for = value;
    // What is left of another scheme matches no token.
    if (key == kTokenHeader) proof.token = HashOfToken(value.substr(value.rfind(' ') + 1));
  }
  return proof;
}

inline Deadline DeadlineOf(const grpc::ServerContext& context) {
  constexpr auto kLongestCall = std::chrono::hours(1);  // That one may hold a thread of the node.
  return After(std::min<Clock::duration>(context.deadline() - std::chrono::system_clock::now(), kLongestCall));
}

// Every handler runs inside this. `handle` takes a Caller that has one of the rights, and returns a Status.
template <typename Handler>
grpc::Status ServeIf(Gate& gate, const grpc::ServerContext& context, Rights wanted, const Handler& handle) {
  const Result<Caller> caller = gate.Admit(ProofOf(gate, context), wanted, DeadlineOf(context));
  return ToWire(caller.ok() ? handle(*caller) : caller.status());
}

}  // namespace kvtrie
