"""LMCache's connector for vLLM, with keys that cover all that decides the KV."""

import functools
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvtrie.engine.containment import Containment
from kvtrie.engine.wrapping import wrap
from kvtrie.lmcache.salts import Salts
from kvtrie.lmcache.settings import KEYED_SALT, EngineSettings
from kvtrie.vllm import releases
from kvtrie.vllm.identity import Engine
from kvtrie.vllm.support import UnsupportedError, check_model
from kvtrie.vllm.weights import calling_worker, extension_methods


class KvtrieLMCacheConnector(LMCacheMPConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        settings = EngineSettings.parse(vllm_config.kv_transfer_config.kv_connector_extra_config.get("kvtrie", {}))
        if faults := releases.probe():
            raise ValueError(f"kvtrie cannot key the KV of vLLM {releases.version()}: {'; '.join(faults)}")
        check_model(vllm_config)
        if vllm_config.weight_transfer_config is not None or vllm_config.model_config.enable_sleep_mode:
            raise UnsupportedError(
                "weight transfer or sleep mode behind LMCache", "it could not tell when the weights change"
            )
        if extension_methods(vllm_config):
            raise UnsupportedError("--worker-extension-cls behind LMCache", "it could not tell when the weights change")
        if role == KVConnectorRole.SCHEDULER:
            engine = Engine(releases.version(), is_batch_invariant=envs.VLLM_BATCH_INVARIANT)
            self._salts = Salts(vllm_config, settings, engine)
            _refuse_updates_by_rpc()
        self._salt_of: dict[str, str] = {}
        self._guard = Containment("kvtrie leaves a request out")
        super().__init__(vllm_config, role, kv_cache_config)

    def on_new_request(self, request: Any) -> None:
        salt = None
        with self._guard:
            salt = self._salts.of(request)
        self._salt_of[request.request_id] = salt or secrets.token_hex()
        super().on_new_request(request)

    def reset_cache(self) -> Any:
        """As for new weights. LMCache cannot empty the cluster."""
        self._salts.part_with_others()
        return super().reset_cache()

    def register_kv_caches(self, kv_caches: Any) -> None:
        worker = calling_worker()
        worker.model_runner.reload_weights = worker.get_model().load_weights = _refuse_update
        worker.reset_weights = worker.apply_model = _refuse_update
        super().register_kv_caches(kv_caches)

    def _get_or_create_request_tracker(self, request: Any) -> Any:
        tracker = super()._get_or_create_request_tracker(request)
        tracker.cache_salt = self._salt_of[request.request_id]
        if not tracker.cache_salt.startswith(KEYED_SALT):
            tracker.max_offload_tokens = 0
        return tracker

    def _cleanup_request_tracker(self, request_id: str) -> None:
        super()._cleanup_request_tracker(request_id)
        self._salt_of.pop(request_id, None)


@functools.cache
def _refuse_updates_by_rpc() -> None:
    """Before any worker hears. None can see a callable, and vLLM 0.32 mixes up their replies after an error."""
    from vllm.v1.engine.core import EngineCore

    @contextmanager
    def checked(core: Any, method: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        if not isinstance(method, str) or method in ("reload_weights", "reset_weights", "apply_model"):
            _refuse_update()
        yield

    wrap(EngineCore, "collective_rpc", checked)


def _refuse_update(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("LMCache would go on serving the KV of the old weights, so start a new vLLM for the new ones")
