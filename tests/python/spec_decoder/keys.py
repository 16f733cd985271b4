"""Keys: roots and links."""

import hashlib
import struct
from typing import NamedTuple

QUALITIES = ("exact", "high", "medium", "low")


class Media(NamedTuple):
    first: int
    end: int
    digest: bytes


def sha256(data):
    return hashlib.sha256(data).digest()


def u32s(numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)


def root(geometry, weights, settings, adapter, salt, quality, uncalibrated_codec):
    layers = geometry.layers
    shape = b"".join(u32s([layer.heads, layer.key_dim, layer.value_dim]) for layer in layers)
    rope = b"".join(
        struct.pack(f"<BfI{len(r.frequencies)}f", r.pairing, r.gain, len(r.frequencies), *r.frequencies)
        for r in (layer.rope for layer in layers)
    )
    windows = bytes([geometry.recurrent]) + u32s([layer.window for layer in layers])
    names = (geometry.dtype.name, adapter, salt, QUALITIES[quality], uncalibrated_codec)
    fields = [b"kvtrie root 1", weights.encode(), settings.encode(), shape, rope, windows, *map(str.encode, names)]
    scales = [scale for layer in layers for scale in (layer.key_scale, layer.value_scale)]
    if any(scale != 1 for scale in scales):
        fields.append(struct.pack(f"<{len(scales)}f", *scales))
    return sha256(b"".join(struct.pack("<Q", len(field)) + field for field in fields))


def windowed_root(root):
    return sha256(b"kvtrie windowed 1" + root)


class Chain:
    """The links of a prompt's prefixes."""

    def __init__(self, root, ids, media=()):
        self.ids = ids
        self.media = media
        self.full = [root[:16]]
        for first in range(0, len(ids) - 15, 16):
            self.full.append(self.link(first + 16))

    def link(self, end):
        """The link of the first `end` tokens."""
        if end == 0:
            return self.full[0]
        first = (end - 1) // 16 * 16
        data = self.full[first // 16] + bytes([end - first]) + u32s(self.ids[first:end])
        for item in self.media:
            if item.first < end and first < item.end:
                data += u32s([item.first, item.end]) + item.digest
        return sha256(data)[:16]

    def links(self, first, end):
        """Those that a frame of these tokens holds."""
        return [self.link(token) for token in link_ends(first, end)]


def link_ends(first, end):
    return [token for token in range(first + 1, end + 1) if token % 16 == 0 or token == end]


def signpost(link):
    return bytes(byte ^ 255 for byte in link)


def state_chain(chain, n, state_format):
    """The key of the state after n tokens."""
    state_root = sha256(b"kvtrie state 1" + chain.link((n - 1) // 16 * 16) + state_format.encode())
    return Chain(state_root, [n], [Media(0, 1, chain.link(n) + bytes(16))])
