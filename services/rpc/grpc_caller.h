#pragma once

#include <absl/strings/str_replace.h>
#include <grpcpp/server_context.h>

#include <algorithm>

#include "common/rpc/wire.h"
#include "services/auth/authenticator.h"

namespace kvtrie {

inline CallerCredentials CallerCredentialsOf(const Authenticator& authenticator, const grpc::ServerContext& context) {
  // As ipv4:HOST:PORT, or with an IPv6 address between escaped brackets.
  const std::string peer = absl::StrReplaceAll(context.peer(), {{"%5B", "["}, {"%5D", "]"}});
  CallerCredentials presented = {.is_own_user =
                                     authenticator.IsOwnUser(std::string_view(peer).substr(peer.find(':') + 1))};
  for (const grpc::string_ref& name : context.auth_context()->GetPeerIdentity()) {
    presented.names.push_back(CanonicalName({name.data(), name.size()}));
  }
  for (const auto& [key, text] : context.client_metadata()) {
    const std::string_view value(text.data(), text.size());
    if (key == kTenantHeader) presented.acts_for = value;
    // What is left of another scheme matches no token.
    if (key == kTokenHeader) presented.token = HashOfToken(value.substr(value.rfind(' ') + 1));
  }
  return presented;
}

inline Deadline DeadlineOf(const grpc::ServerContext& context) {
  constexpr auto kLongestCall = std::chrono::hours(1);  // That one may hold a thread of the node.
  return After(std::min<Clock::duration>(context.deadline() - std::chrono::system_clock::now(), kLongestCall));
}

// Every handler runs inside this. `handle` takes a Caller that has one of the rights, and returns a Status.
template <typename Handler>
grpc::Status ServeIf(Authenticator& authenticator, const grpc::ServerContext& context, Rights wanted,
                     const Handler& handle) {
  const Result<Caller> caller =
      authenticator.Admit(CallerCredentialsOf(authenticator, context), wanted, DeadlineOf(context));
  return ToWire(caller.ok() ? handle(*caller) : caller.status());
}

}  // namespace kvtrie
