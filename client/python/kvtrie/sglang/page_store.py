"""Stores chains of SGLang's pages as prompts whose tokens are hidden."""

import hashlib
import secrets
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvtrie import _native
from kvtrie.engine.connection import ModelFacts, connect, forward_log
from kvtrie.engine.lossy_keys import LossyKeys
from kvtrie.engine.settings import Settings
from kvtrie.sglang.host_pool import HostPool


class PageStore:
    """Calls block, and any thread may make them.

    Each takes the keys of all earlier pages of the prompt as `prefix`, and returns how many of the leading `keys` it
    served. `slots` has the pool's index of every token of `keys`.
    """

    def __init__(self, settings: Settings, model: ModelFacts, pool: HostPool) -> None:
        if settings.quality != "exact" and pool.is_opaque:
            raise ValueError("kvtrie cannot read this pool's bytes as numbers, so it offers only the quality exact")
        self._settings = settings
        self._page_tokens = pool.page_tokens
        self._client = connect(settings, model, pool.geometry())
        layers = list(zip(pool.keys, pool.values, strict=True))
        self._pages = _native.Pages(self._client, layers, [0] * len(layers), 1)
        self._lossy = LossyKeys()
        self._salt = "" if model.is_certain else secrets.token_hex()
        self._has_other_weights_than_profile = False
        forward_log(self._client)

    def count(self, prefix: Sequence[str], keys: Sequence[str]) -> int:
        return self._served(self._client.lookup(self._prompt([*prefix, *keys]), self._settings.timeout), prefix)

    def load(self, prefix: Sequence[str], keys: Sequence[str], slots: torch.Tensor) -> int:
        prompt, table = self._prompt([*prefix, *keys]), self._table(prefix, keys, slots)
        loaded = self._served(self._client.get(prompt, self._pages, table, self._settings.timeout), prefix)
        if self._settings.quality != "exact":
            self._lossy.add(keys[:loaded])
        return loaded

    def save(self, prefix: Sequence[str], keys: Sequence[str], slots: torch.Tensor) -> int:
        chain, settings = [*prefix, *keys], self._settings
        exact_pages = len(chain) if self._has_other_weights_than_profile else self._lossy.reach(chain)
        provenance = _native.Provenance(settings.quality, exact_pages * self._page_tokens)
        table = self._table(prefix, keys, slots)
        call = self._client.put(
            self._prompt(chain), self._pages, table, provenance, settings.timeout, ttl=settings.ttl or 0
        )
        return self._served(call, prefix)

    def part_with_others(self) -> None:
        """From now on, finds only what it stores itself."""
        self._salt = secrets.token_hex()

    def take_up_new_weights(self) -> None:
        """Nothing says which other servers have the same."""
        self._has_other_weights_than_profile = self._settings.is_predictive
        self.part_with_others()

    def _prompt(self, chain: Sequence[str]) -> _native.Prompt:
        size = self._page_tokens
        media = [(at * size, (at + 1) * size, hashlib.sha256(key.encode()).digest()) for at, key in enumerate(chain)]
        return _native.Prompt(np.zeros(len(chain) * size, np.uint32), self._salt, media, salt_tag=_native.UNKNOWN_SALT)

    def _table(self, prefix: Sequence[str], keys: Sequence[str], slots: torch.Tensor) -> NDArray[np.uint32]:
        size, given = self._page_tokens, slots.numpy(force=True)
        pages = given[::size] // size
        whole = (pages[:, None] * size + np.arange(size)).ravel()
        if len(pages) != len(keys) or not np.array_equal(given, whole) or (pages < 0).any():
            raise ValueError(f"{len(given)} host indices are not the whole pages of {len(keys)} keys")
        return np.concatenate([np.full(len(prefix), _native.NO_PAGE), pages]).astype(np.uint32)

    def _served(self, call: _native.Call, prefix: Sequence[str]) -> int:
        tokens = call.wait().tokens
        forward_log(self._client)
        return max(0, tokens // self._page_tokens - len(prefix))
