"""Asks the kernel whose a connection on loopback is, as a node without TLS does."""

import ipaddress
import os
import socket
import struct

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER, _NO_COOKIE = struct.Struct("=IHHII"), b"\xff" * 8
_STATE_AT, _UID_AT, _ESTABLISHED = _HEADER.size + 1, _HEADER.size + 64, 1

Endpoint = tuple[str, int]


def is_own_user(peer: Endpoint, own: Endpoint) -> bool:
    """Whether the socket at `peer` that is connected to `own` belongs to the user of this process."""
    source, destination = (ipaddress.ip_address(host) for host, _ in (peer, own))
    if source.version != destination.version:
        return False
    request = struct.pack(
        "=BBBBI", socket.AF_INET6 if source.version == 6 else socket.AF_INET, socket.IPPROTO_TCP, 0, 0, 0
    )
    request += struct.pack("!HH16s16sI", peer[1], own[1], source.packed, destination.packed, 0) + _NO_COOKIE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
        link.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request)
        answer = link.recv(1024, socket.MSG_DONTWAIT)
    # A socket that has been closed shows root as its owner.
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY or answer[_STATE_AT] != _ESTABLISHED:
        return False
    return bool(struct.unpack_from("=I", answer, _UID_AT)[0] == os.geteuid())
