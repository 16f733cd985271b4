"""The class that SGLang calls."""

import logging
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import psutil
import torch
from sglang.srt import runtime_context
from sglang.srt.arg_groups.fields.model import Model
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolName
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

from kvtrie.engine.containment import Containment
from kvtrie.engine.settings import Settings
from kvtrie.sglang.host_pool import view_pool
from kvtrie.sglang.identity import Launch, kv_dtype, model_facts
from kvtrie.sglang.page_store import PageStore
from kvtrie.sglang.updates import updates


class KvtrieStorage(HiCacheStorage):  # type: ignore[misc]
    """Start-up raises ValueError for what it cannot serve. After that, all trouble is a miss."""

    def __init__(self, config: Any, _arguments: Any = None) -> None:
        given = config.extra_config or {}
        if not isinstance(given.get("kvtrie"), dict):
            raise ValueError('kvtrie needs its settings in the extra config, as "kvtrie": {"address": "HOST:PORT"}')
        _check_interface(given)
        self._config = config
        self._settings = Settings.parse(given["kvtrie"])
        self._updates = updates()
        self._weights = self._updates.weights
        self._store: PageStore | None = None
        self._contained = Containment("a call from SGLang misses")

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        pool = view_pool(mem_pool_host, kv_dtype(self._config))
        model = model_facts(self._settings, _launch(), self._config, mem_pool_host)
        self._store = PageStore(self._settings, model, pool)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if host_pool_name != PoolName.KV:
            raise ValueError(f"kvtrie stores only SGLang's pool 'kv', and this model also needs '{host_pool_name}'")
        super().register_mem_host_pool_v2(host_pool, host_pool_name)

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._serve(PageStore.count, keys, extra_info)

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        loaded = self._serve(PageStore.load, keys, extra_info, host_indices)
        return [index < loaded for index in range(len(keys))]

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        saved = self._serve(PageStore.save, keys, extra_info, host_indices)
        return [index < saved for index in range(len(keys))]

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
        if store := self._store:
            store.part_with_others()
            logging.getLogger("kvtrie").warning(
                "this server shares no more KV until it restarts; `kvtrie drop` empties the cluster itself"
            )

    def close(self) -> None:
        self._store = None

    def _serve(self, call: Callable[..., int], keys: list[str], extra_info: Any, *slots: torch.Tensor) -> int:
        served = 0
        with self._contained:
            if keys and (store := self._store):
                self._follow_weights(store)
                # SGLang passes None for an empty prefix.
                served = call(store, (extra_info and extra_info.prefix_keys) or [], keys, *slots)
        return served

    def _follow_weights(self, store: PageStore) -> None:
        if (weights := self._updates.weights) == self._weights:
            return
        if weights != self._updates.at_last_flush:
            raise ValueError("the weights were updated, and SGLang may hold KV of the old ones until /flush_cache")
        store.take_up_new_weights()
        self._weights = weights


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


def _process_start() -> int:
    return int(psutil.Process().create_time() * 1e9)


def _launch() -> Launch:
    model, diffusion = runtime_context.get_model(), runtime_context.get_exec().dllm
    options = {name: getattr(model, name) for name in Model.__struct_fields__}
    options |= {
        "mm_process_config": runtime_context.get_mm().mm_process_config,
        "dllm_algorithm": diffusion.dllm_algorithm,
        "dllm_algorithm_config": diffusion.dllm_algorithm_config,
    }
    adapters = {adapter.lora_name: adapter.lora_path for adapter in runtime_context.get_lora().lora_paths or ()}
    return Launch(version("sglang"), options, adapters, _process_start())
