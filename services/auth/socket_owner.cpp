#include "services/auth/socket_owner.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <system_error>

#include "common/base/bytes.h"

namespace kvtrie {
namespace {

void WriteAddress(const Ip& ip, void* to) {
  const sockaddr_storage address = ip.WithPort(0);
  if (ip.is_v6()) {
    std::memcpy(to, &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr, sizeof(in6_addr));
  } else {
    std::memcpy(to, &reinterpret_cast<const sockaddr_in&>(address).sin_addr, sizeof(in_addr));
  }
}

Status KernelFailure(int error) {
  return Error(Code::kUnavailable,
               "the kernel does not say who owns a socket: ", std::generic_category().message(error));
}

}  // namespace

Result<uid_t> OwnerOfSocket(const Endpoint& own, const Endpoint& peer) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 request;
  } question{};
  question.header = {.nlmsg_len = sizeof(question), .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST};
  question.request = {.sdiag_family = static_cast<uint8_t>(own.ip.is_v6() ? AF_INET6 : AF_INET),
                      .sdiag_protocol = IPPROTO_TCP,
                      .id = {.idiag_sport = htons(own.port),
                             .idiag_dport = htons(peer.port),
                             .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
  WriteAddress(own.ip, question.request.id.idiag_src);
  WriteAddress(peer.ip, question.request.id.idiag_dst);

  // The kernel has answered by the time that `send` returns.
  std::array<uint8_t, 1024> answer{};
  const int link = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  if (link < 0) return KernelFailure(errno);
  const bool answered =
      send(link, &question, sizeof(question), 0) > 0 && recv(link, answer.data(), answer.size(), MSG_DONTWAIT) > 0;
  const int error = errno;
  close(link);
  if (!answered) return KernelFailure(error);

  FieldReader reader(answer);
  const Status gone = {Code::kNotFound, "there is no such socket"};
  if (reader.Read<nlmsghdr>().nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    const int refusal = -reader.Read<int>();
    return refusal == ENOENT ? gone : KernelFailure(refusal);
  }
  // A socket that has been closed shows as root's, and a listener on the port is found if nothing else is.
  const auto found = reader.Read<inet_diag_msg>();
  if (found.idiag_state != TCP_ESTABLISHED || found.idiag_inode == 0) return gone;
  return found.idiag_uid;
}

}  // namespace kvtrie
