"""Keeps vLLM from reusing the blocks that a save is to read."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from kvtrie.vllm.jobs import MOST_JOBS

# Saves hold no more of vLLM's blocks than this share, unless they are one request's. Hand-offs may take twice as much.
_MOST_HELD = 0.25

# vLLM waits this long for the blocks of a finished request, before it preempts another for want of them.
_PATIENCE_SECONDS = 0.25


class HeldBlocks:
    """A job holds blocks until it ends. A request keeps some for a save that is still to come."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._held: dict[int, tuple[Hashable, list[Any]]] = {}  # Each job's request and blocks.
        self._left_at: dict[int, float] = {}  # For the jobs whose request has finished.
        self._kept: dict[Hashable, dict[Hashable, Any]] = {}

    @property
    def will_free_blocks(self) -> bool:
        return any(time.monotonic() - moment < _PATIENCE_SECONDS for moment in self._left_at.values())

    @property
    def may_keep(self) -> bool:
        """vLLM admits a request with no room for what it would have freed."""
        return bool(self._pool.get_num_free_blocks() >= _MOST_HELD * self._pool.num_gpu_blocks)

    def has_room(self, request: Hashable, blocks: int, hands_off: bool) -> bool:
        """The request's own saves do not count, since its rows and its state are of no use without each other."""
        held = sum(len(own) for owner, own in self._held.values() if owner is not request)
        fits = held + blocks <= _MOST_HELD * (2 if hands_off else 1) * self._pool.num_gpu_blocks
        return len(self._held) < MOST_JOBS and (held == 0 or bool(fits))

    def hold(self, job: int, request: Hashable, blocks: list[Any]) -> None:
        self._pool.touch(blocks)
        self._held[job] = request, blocks

    def release(self, job: int) -> None:
        self._left_at.pop(job, None)
        self._pool.free_blocks(reversed(self._held.pop(job)[1]))

    def leave(self, request: Hashable) -> None:
        """vLLM frees the request's own blocks next."""
        self._left_at |= {job: time.monotonic() for job, (owner, _) in self._held.items() if owner is request}

    def kept(self, owner: Hashable) -> dict[Any, Any]:
        """By the places that `keep` was given."""
        return self._kept.get(owner, {})

    def keep(self, owner: Hashable, place: Hashable, block: Any) -> None:
        self._pool.touch([block])
        self._kept.setdefault(owner, {})[place] = block

    def let_go(self, owner: Hashable, places: list[Any] | None = None) -> None:
        """Of all, unless `places` are given."""
        if places is None:
            self._pool.free_blocks(reversed(self._kept.pop(owner, {}).values()))
        else:
            self._pool.free_blocks([self._kept[owner].pop(place) for place in places])

    @contextmanager
    def returned(self) -> Iterator[None]:
        """vLLM resets its prefix cache only while no block is in use. That leaves their contents as they are."""
        lists = [*(blocks for _, blocks in self._held.values()), *(list(own.values()) for own in self._kept.values())]
        for blocks in lists:
            self._pool.free_blocks(blocks)
        try:
            yield
        finally:
            for blocks in lists:
                self._pool.touch(blocks)
