"""Encodes batches of events as llm-d's adapter for vLLM reads them. Hashes come packed, as the follower gives them."""

import time
from collections.abc import Iterator
from typing import Any

from msgspec import Raw, msgpack

from kvtrie.events.settings import MEDIUM

_HASHES_IN_BATCH = 8192


def empty() -> bytes:
    return _batch()


def changes(stored: bytes, removed: bytes) -> Iterator[bytes]:
    for hashes in _pieces(stored):
        # No parent, tokens, block size or adapter is known here.
        yield _batch(["BlockStored", hashes, None, [], 0, None, MEDIUM, None])
    for hashes in _pieces(removed):
        yield _batch(["BlockRemoved", hashes, MEDIUM])


def snapshot(hashes: bytes) -> Iterator[bytes]:
    yield _batch(["AllBlocksCleared"])
    yield from changes(hashes, b"")


def count_in_snapshot(hashes: bytes) -> int:
    return 1 + -(-len(hashes) // (8 * _HASHES_IN_BATCH))


def _batch(*events: list[Any]) -> bytes:
    return msgpack.encode([time.time(), events, None])


def _pieces(packed: bytes) -> Iterator[list[int | Raw]]:
    hashes = memoryview(packed).cast("Q")
    for begin in range(0, len(hashes), _HASHES_IN_BATCH):
        # llm-d refuses a whole batch for one hash that is encoded in fewer than 64 bits.
        yield [one if one >> 32 else Raw(b"\xcf" + one.to_bytes(8)) for one in hashes[begin : begin + _HASHES_IN_BATCH]]
