"""Stores SGLang's pages as prompts whose tokens are hidden."""

import hashlib
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvtrie import _native
from kvtrie.engine import audit
from kvtrie.engine.connection import ModelFacts, connect, forward_log
from kvtrie.engine.lossy_keys import LossyKeys
from kvtrie.engine.settings import Settings
from kvtrie.sglang.host_pool import HostPool

CALLS_AT_ONCE = 32


class PageStore:
    """Calls block, and any thread may make them.

    `count`, `load` and `save` treat a chain of pages as one prompt. They take the keys of all earlier pages as
    `prefix`, and return how many of the leading `keys` they served. The calls that end in `_each` serve pools of which
    SGLang keeps only some pages, so each page is a prompt of its own. `slots` has the pool's `page_slots` indices of
    every page of `keys`.
    """

    def __init__(self, settings: Settings, model: ModelFacts, pool: HostPool, page_slots: int | None = None) -> None:
        if settings.quality != "exact" and pool.is_opaque:
            raise ValueError("kvtrie cannot read this pool's bytes as numbers, so it offers only the quality exact")
        self._settings = settings
        self._page_tokens = pool.page_tokens
        self._page_slots = page_slots or pool.page_tokens
        self._client = connect(settings, model, pool.geometry(), published="used" if model.is_certain else "ignored")
        layers: list[Any] = list(zip(pool.keys, pool.values, strict=True))
        self._pool, self._pages = pool, _native.Pages(self._client, layers, [0] * len(layers), 1)
        self._lossy = LossyKeys()
        self._salt = "" if model.is_certain else secrets.token_hex()
        self._has_other_weights_than_profile = False
        self._name, self._weights_label = model.name, ""
        forward_log(self._client)

    @property
    def is_private(self) -> bool:
        return bool(self._salt)

    def count(self, prefix: Sequence[str], keys: Sequence[str]) -> int:
        return self._served(self._client.lookup(self._prompt([*prefix, *keys]), self._settings.timeout), prefix)

    def load(self, prefix: Sequence[str], keys: Sequence[str], slots: torch.Tensor) -> int:
        prompt, table = self._prompt([*prefix, *keys]), self._table(prefix, keys, slots)
        loaded = self._served(self._client.get(prompt, self._pages, table, self._settings.timeout), prefix)
        if self._settings.quality != "exact":
            self._lossy.add(keys[:loaded])
        return loaded

    def save(self, prefix: Sequence[str], keys: Sequence[str], slots: torch.Tensor) -> int:
        chain = [*prefix, *keys]
        call = self._put(self._prompt(chain), chain, self._table(prefix, keys, slots), self._settings.timeout)
        return self._served(call, prefix)

    def audit_error(self, prefix: Sequence[str], keys: Sequence[str], slots: torch.Tensor) -> float | None:
        """Compares the first of these pages with what is stored. None if there is too little of that."""
        count = -(-audit.MOST_ROWS // self._page_tokens)
        if self._pool.is_opaque or self._lossy.reach(keys[:count]):
            return None
        table = self._table(prefix, keys, slots)[: len(prefix) + count]
        own = torch.from_numpy(table[len(prefix) :].astype(np.int64))
        planes = [plane for layer in zip(self._pool.keys, self._pool.values, strict=True) for plane in layer]
        scratch = audit.ScratchPages(self._client, [torch.stack([plane[page] for page in own]) for plane in planes])
        table[len(prefix) :] = np.arange(len(own))
        prompt = self._prompt([*prefix, *keys[:count]])
        found = self._served(self._client.get(prompt, scratch.pages, table, self._settings.timeout), prefix)
        return scratch.error(self._settings.quality, found) if found * self._page_tokens >= audit.LEAST_ROWS else None

    def find_each(self, keys: Sequence[str], deadline: float) -> list[bool]:
        if not keys or (seconds := deadline - time.monotonic()) <= 0:
            return [False] * len(keys)
        outcomes = self._client.lookup_each(list(map(self._page_prompt, keys)), seconds)
        forward_log(self._client)
        return [outcome.tokens == self._page_tokens for outcome in outcomes]

    def load_each(self, keys: Sequence[str], slots: torch.Tensor, deadline: float) -> list[bool]:
        table = self._table([], keys, slots)
        loaded = self._each(
            keys, deadline, lambda at, prompt, seconds: self._client.get(prompt, self._pages, table[[at]], seconds)
        )
        if self._settings.quality != "exact":
            self._lossy.add(key for key, is_loaded in zip(keys, loaded, strict=True) if is_loaded)
        return loaded

    def save_each(self, keys: Sequence[str], slots: torch.Tensor, deadline: float) -> list[bool]:
        table = self._table([], keys, slots)
        return self._each(
            keys, deadline, lambda at, prompt, seconds: self._put(prompt, [keys[at]], table[[at]], seconds)
        )

    def part_with_others(self) -> None:
        """From now on, finds only what it stores itself."""
        self._salt = secrets.token_hex()

    def take_up_new_weights(self, version: str) -> None:
        """Nothing says which other servers have the same."""
        self._has_other_weights_than_profile = self._settings.is_predictive
        self._weights_label = f"{self._name}@{version}"
        self.part_with_others()

    def _put(
        self, prompt: _native.Prompt, chain: Sequence[str], table: NDArray[np.uint32], seconds: float
    ) -> _native.Call:
        exact_pages = len(chain) if self._has_other_weights_than_profile else self._lossy.reach(chain)
        provenance = _native.Provenance(self._settings.quality, exact_pages * self._page_tokens)
        return self._client.put(prompt, self._pages, table, provenance, seconds, ttl=self._settings.ttl or 0)

    def _each(
        self, keys: Sequence[str], deadline: float, start: Callable[[int, _native.Prompt, float], _native.Call]
    ) -> list[bool]:
        served: list[bool] = []
        while len(served) < len(keys) and (seconds := deadline - time.monotonic()) > 0:
            calls = [
                start(at, self._page_prompt(keys[at]), seconds)
                for at in range(len(served), min(len(served) + CALLS_AT_ONCE, len(keys)))
            ]
            served += [self._served(call, []) == 1 for call in calls]
        return served + [False] * (len(keys) - len(served))

    def _page_prompt(self, key: str) -> _native.Prompt:
        # The key is the salt, not a digest of media: under one root, only the newest 64 short prompts are found.
        return self._native_prompt(np.zeros(self._page_tokens, np.uint32), f"{self._salt}/{key}", [])

    def _prompt(self, chain: Sequence[str]) -> _native.Prompt:
        size = self._page_tokens
        media = [(at * size, (at + 1) * size, hashlib.sha256(key.encode()).digest()) for at, key in enumerate(chain)]
        return self._native_prompt(np.zeros(len(chain) * size, np.uint32), self._salt, media)

    def _native_prompt(self, tokens: NDArray[np.uint32], salt: str, media: list[Any]) -> _native.Prompt:
        return _native.Prompt(tokens, salt, media, salt_tag=_native.UNKNOWN_SALT, weights_label=self._weights_label)

    def _table(self, prefix: Sequence[str], keys: Sequence[str], slots: torch.Tensor) -> NDArray[np.uint32]:
        size, given = self._page_slots, slots.numpy(force=True)
        pages = given[::size] // size
        whole = (pages[:, None] * size + np.arange(size)).ravel()
        if len(pages) != len(keys) or not np.array_equal(given, whole) or (pages < 0).any():
            raise ValueError(f"{len(given)} host indices are not the whole pages of {len(keys)} keys")
        return np.concatenate([np.full(len(prefix), _native.NO_PAGE), pages]).astype(np.uint32)

    def _served(self, call: _native.Call, prefix: Sequence[str]) -> int:
        tokens = call.wait().tokens
        forward_log(self._client)
        return max(0, tokens // self._page_tokens - len(prefix))
