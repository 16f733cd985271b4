"""The class that SGLang calls."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolTransfer, PoolTransferResult
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

from kvtrie.engine.audit import Audit
from kvtrie.engine.containment import Containment
from kvtrie.engine.settings import Settings
from kvtrie.sglang.hits import restorable_prefixes
from kvtrie.sglang.identity import ANCHOR, Identity, is_draft
from kvtrie.sglang.launch import read_launch
from kvtrie.sglang.page_store import PageStore
from kvtrie.sglang.pool_store import PoolStore
from kvtrie.sglang.prefix_limit import leave_last_tokens
from kvtrie.sglang.updates import updates


class KvtrieStorage(HiCacheStorage):  # type: ignore[misc]
    """Start-up raises ValueError for what it cannot serve. After that, all trouble is a miss."""

    rank_keyed_mha_drafts = True  # Beside a latent that one rank writes for all, each writes its own heads of a draft.

    def __init__(self, config: Any, _arguments: Any = None) -> None:
        given = config.extra_config or {}
        if not isinstance(given.get("kvtrie"), dict):
            raise ValueError('kvtrie needs its settings in the extra config, as "kvtrie": {"address": "HOST:PORT"}')
        _check_interface(given)
        self._config = config
        self._settings = Settings.parse(given["kvtrie"])
        self._updates = updates()
        self._weights = self._updates.weights
        self._identity: Identity | None = None
        self._pools: dict[str, Any] = {}
        self._stores: dict[str, PoolStore] = {}
        self._contained = Containment("a call from SGLang misses")
        self._audit = Audit(self._settings, Counter(), logging.getLogger("kvtrie"))
        leave_last_tokens(self._leaves_last_tokens)

    @property
    def requires_rank_local_backup(self) -> bool:
        """Ranks with keys of their own cannot read the one copy of a latent."""
        return self._config.attn_cp_size > 1 or any(part.is_private for part in self._parts())

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self._pools[ANCHOR] = mem_pool_host

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        name = str(host_pool_name)
        self._pools[name] = host_pool
        if self._identity:  # A draft's pools come after the model's.
            self._stores = self._stores | {name: PoolStore(self._settings, self._identity, name, host_pool)}

    def on_host_pools_registered(self) -> None:
        self._identity = identity = Identity(self._settings, read_launch(), self._config, self._pools)
        self._stores = {name: PoolStore(self._settings, identity, name, pool) for name, pool in self._pools.items()}

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return int(self.batch_exists_v2(keys, None, extra_info).kv_hit_pages)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[Any] | None = None, extra_info: Any = None
    ) -> PoolTransferResult:
        with self._contained:
            self._check_state()
            return self._find(_prefix(extra_info), keys, [PoolTransfer(ANCHOR), *(pool_transfers or ())])
        return PoolTransferResult(0, {}, [])

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self.batch_get_v2([PoolTransfer(ANCHOR, host_indices, keys=keys)], extra_info)[ANCHOR]

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self.batch_set_v2([PoolTransfer(ANCHOR, host_indices, keys=keys)], extra_info)[ANCHOR]

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._move(one, extra_info, PoolStore.load, PoolStore.load_each) for one in transfers}

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._move(one, extra_info, PoolStore.save, PoolStore.save_each) for one in transfers}

    def exists(self, key: str) -> bool:
        """Without its prefix, only a prompt's first page can be found."""
        return self.batch_exists([key]) == 1

    # With `interface_v1`, SGLang makes none of these four calls.
    def get(self, *_: Any, **__: Any) -> None:
        return None

    def set(self, *_: Any, **__: Any) -> bool:
        return False

    def batch_get(self, keys: list[str], *_: Any, **__: Any) -> list[None]:
        return [None] * len(keys)

    def batch_set(self, *_: Any, **__: Any) -> bool:
        return False

    def clear(self) -> None:
        for part in self._parts():
            part.part_with_others()
        logging.getLogger("kvtrie").warning(
            "this server shares no more KV until it restarts; `kvtrie drop` empties the cluster itself"
        )

    def close(self) -> None:
        self._stores = {}

    def _parts(self) -> list[PageStore]:
        return [part for store in self._stores.values() for part in store.parts]

    def _store(self, name: str) -> PoolStore:
        if name not in self._stores:
            raise ValueError(f"SGLang has not registered the pool '{name}'")
        return self._stores[name]

    def _find(self, prefix: Sequence[str], keys: list[str], transfers: list[Any]) -> PoolTransferResult:
        if not any(self._store(one.name).parts for one in transfers):
            raise ValueError("SGLang asks only for pools that hold no KV")
        hits, pages, trailing = {}, len(keys), []
        for one in transfers:
            if _is_trailing(one):
                trailing.append(one)
            else:
                hits[one.name] = pages = self._store(one.name).count(prefix, keys[:pages])
        lengths = list(range(1, pages + 1))
        if trailing:
            needs = [(self._store(one.name), len(one.keys or ()) or 1) for one in trailing]
            lengths = restorable_prefixes(keys[:pages], needs, time.monotonic() + self._settings.timeout)
        longest = max(lengths, default=0)
        if not self._store(ANCHOR).parts:
            hits[ANCHOR] = pages  # SGLang does not write again what it believes stored.
        return PoolTransferResult(longest, hits | {one.name: longest for one in trailing}, lengths)

    def _move(
        self, transfer: Any, extra_info: Any, chain: Callable[..., int], each: Callable[..., list[bool]]
    ) -> list[bool]:
        keys = transfer.keys or []
        served = [False] * len(keys)
        with self._contained:
            self._check_state()
            store = self._store(transfer.name)
            if keys and transfer.name == ANCHOR:
                self._follow_audit(store, chain is PoolStore.load, _prefix(extra_info), keys, transfer.host_indices)
            if keys and _is_trailing(transfer):
                served = each(store, keys, transfer.host_indices, time.monotonic() + self._settings.timeout)
            elif keys:
                count = chain(store, _prefix(extra_info), keys, transfer.host_indices)
                served = [index < count for index in range(len(keys))]
        return served

    def _leaves_last_tokens(self) -> bool:
        """An audit needs rows that are both stored and computed. A model with states can end a hit only at one."""
        is_wanted = self._settings.quality != "exact" or self._audit.is_due
        return is_wanted and all(name == ANCHOR or is_draft(name) for name in self._stores)

    def _follow_audit(
        self, store: PoolStore, is_load: bool, prefix: Sequence[str], keys: Sequence[str], slots: torch.Tensor
    ) -> None:
        """SGLang backs up the pages that it has computed, though they may be stored."""
        if is_load:
            self._audit.note_hit(is_audited=False)
        elif self._audit.is_due:
            errors = [error for part in store.parts if (error := part.audit_error(prefix, keys, slots)) is not None]
            if errors:
                self._audit.note_hit(is_audited=True)
                self._audit.judge(max(errors), len(prefix) * len(slots) // len(keys))
                self._check_state()

    def _check_state(self) -> None:
        if self._audit.trouble:
            raise ValueError(self._audit.trouble)
        if (weights := self._updates.weights) == self._weights:
            return
        if weights != self._updates.at_last_flush:
            raise ValueError("the weights were updated, and SGLang may hold KV of the old ones until /flush_cache")
        for part in self._parts():
            part.take_up_new_weights(version=weights[-1])
        self._weights = weights


def _prefix(extra_info: Any) -> list[str]:
    """SGLang passes None for an empty one."""
    return (extra_info and extra_info.prefix_keys) or []


def _is_trailing(transfer: Any) -> bool:
    if transfer.hit_policy not in (PoolHitPolicy.ALL_PAGES, PoolHitPolicy.TRAILING_PAGES):
        raise ValueError(f"kvtrie does not serve the hit policy {transfer.hit_policy} of the pool '{transfer.name}'")
    return bool(transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES)


def _check_interface(given: dict[str, Any]) -> None:
    # SGLang takes its own keys out of what it hands a backend, so they are read from the command line.
    memory = runtime_context.get_memory()
    if memory.hicache_storage_backend != "dynamic":
        raise ValueError("kvtrie must be named at launch: later, it cannot tell where the server's KV came from")
    *_, passes_prefixes = HybridCacheController.parse_storage_backend_extra_config(
        memory.hicache_storage_backend_extra_config
    )
    if not passes_prefixes or not given.get("interface_v1"):
        raise ValueError(
            'kvtrie needs "interface_v1": 1 and "hicache_storage_pass_prefix_keys": true in the extra config'
        )
