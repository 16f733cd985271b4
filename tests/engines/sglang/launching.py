"""What a launch sets up in SGLang before it attaches a backend."""

import json
from contextlib import contextmanager
from unittest import mock

from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host import base, common
from sglang.srt.runtime_context import get_context, get_memory, get_parallel


def extra_config(address, settings=None, extra=None):
    return json.dumps(
        {"backend_name": "kvtrie", "module_path": "kvtrie.sglang", "class_name": "KvtrieStorage"}
        | {"interface_v1": 1, "hicache_storage_pass_prefix_keys": True}
        | {"kvtrie": {"address": address} | (settings or {})}
        | (extra or {})
    )


@contextmanager
def launched(checkpoint, config, tensor, arguments):
    arguments = {
        "model_path": str(checkpoint),
        "hicache_storage_backend": "dynamic",
        "hicache_storage_backend_extra_config": config,
        "hicache_mem_layout": "page_first",
        "hicache_ratio": 2.0,
        "tp_size": tensor[1],
    } | arguments
    with (
        get_context().override_server_args(**arguments),
        get_parallel().override(tp_rank=tensor[0], pp_rank=0, attn_dcp_rank=0),
        mock.patch.object(common, "_cuda_host_register"),  # It needs a GPU.
        mock.patch.object(base, "HICACHE_HOST_MEMORY_RESERVE_BYTES", 0),
    ):
        yield


@contextmanager
def attached(controller):
    text = get_memory().hicache_storage_backend_extra_config
    given = HybridCacheController.parse_storage_backend_extra_config(text)[0]
    try:
        controller.attach_storage_backend("dynamic", 16, "served-name", given, controller.mem_pool_host.entries)
        yield
        assert controller.dead_storage_workers() == []
    finally:
        controller.detach_storage_backend()
