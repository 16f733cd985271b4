"""Stores all the buffers of one host pool."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from kvtrie.engine.settings import Settings
from kvtrie.sglang.host_pool import ROWS, HostPool, view_pool
from kvtrie.sglang.identity import ANCHOR, Identity, is_draft
from kvtrie.sglang.page_store import PageStore


class PoolStore:
    """Its calls are those of `PageStore`, and a page is served only if all its parts are."""

    def __init__(self, settings: Settings, identity: Identity, name: str, pool: Any) -> None:
        """Logs the path that each part takes. Raises ValueError for a pool that cannot be stored."""
        parts = view_pool(pool, None if is_draft(name) else identity.dtype)
        if name == ANCHOR and ROWS not in parts and settings.quality != "exact":
            raise ValueError("kvtrie cannot read this pool's bytes as numbers, so it offers only the quality exact")
        self.parts: list[PageStore] = []
        for part, view in parts.items():
            chosen = settings if _takes_users_codec(settings, name, part, view) else _lossless(settings)
            self.parts.append(PageStore(chosen, identity.facts(name, pool, part, view), view, pool.page_size))
            logging.getLogger("kvtrie").info(
                "kvtrie stores the pool '%s' (%s), part '%s', as %s",
                name,
                type(pool).__name__,
                part,
                _path(chosen, view),
            )

    def count(self, prefix: Sequence[str], keys: Sequence[str]) -> int:
        found = len(keys)
        for part in self.parts:
            found = found and part.count(prefix, keys[:found])
        return found

    def load(self, prefix: Sequence[str], keys: Sequence[str], slots: torch.Tensor) -> int:
        return min((part.load(prefix, keys, slots) for part in self.parts), default=len(keys))

    def save(self, prefix: Sequence[str], keys: Sequence[str], slots: torch.Tensor) -> int:
        return min((part.save(prefix, keys, slots) for part in self.parts), default=len(keys))

    def find_each(self, keys: Sequence[str], deadline: float) -> list[bool]:
        found = list(keys)
        for part in self.parts:
            found = [key for key, is_found in zip(found, part.find_each(found, deadline), strict=True) if is_found]
        return list(map(set(found).__contains__, keys))

    def load_each(self, keys: Sequence[str], slots: torch.Tensor, deadline: float) -> list[bool]:
        return _in_all([part.load_each(keys, slots, deadline) for part in self.parts], len(keys))

    def save_each(self, keys: Sequence[str], slots: torch.Tensor, deadline: float) -> list[bool]:
        return _in_all([part.save_each(keys, slots, deadline) for part in self.parts], len(keys))


def _in_all(answers: list[list[bool]], pages: int) -> list[bool]:
    return [all(answer[page] for answer in answers) for page in range(pages)]


def _takes_users_codec(settings: Settings, name: str, part: str, view: HostPool) -> bool:
    """A profile knows only the anchor's rows, and `turbo` any of the model's own."""
    if part != ROWS or is_draft(name):
        return False
    return name == ANCHOR or (settings.codec == "turbo" and not view.is_opaque)


def _lossless(settings: Settings) -> Settings:
    codec = settings.codec if settings.quality == "exact" else None
    return replace(
        settings, quality="exact", codec=codec, key_bits=None, value_bits=None, profile=None, near_duplicates=False
    )


def _path(settings: Settings, view: HostPool) -> str:
    codec = settings.codec or ("predictive" if settings.is_predictive else "exact")
    return f"{'opaque pages' if view.is_opaque else 'rows'} of {view.dtype}, by the codec {codec}"
