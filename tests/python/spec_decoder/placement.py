"""Placement: which nodes own a leg."""

import math
import struct
from typing import NamedTuple

from .checksum import xxh3_128


def home(chain, first, end):
    """That of the leg from token `first`, in a prompt that ends at `end`."""
    if first % 256 == 0 and end - first < 16:
        return chain.link(first)
    return chain.link(min(first + 16, end))


def cost(home, name, weight):
    low, high = struct.unpack("<QQ", home)
    seed = int.from_bytes(xxh3_128(name.encode())[:8], "little") | 1
    x = low ^ high ^ seed
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        x = (x ^ x >> 33) * multiplier % 2**64
    return -math.log1p(-(x >> 11) / 2**53) / weight


class Node(NamedTuple):
    name: str
    weight: float
    zone: str = ""
    host: str = ""


def owners(home, nodes, replicas):
    chosen = []

    def order(node):
        on_host = sum(other.zone == node.zone and other.host == node.host != "" for other in chosen)
        in_zone = sum(other.zone == node.zone != "" for other in chosen)
        return on_host, in_zone, cost(home, node.name, node.weight)

    while len(chosen) < min(replicas, len(nodes)):
        chosen.append(min((node for node in nodes if node not in chosen), key=order))
    return chosen
