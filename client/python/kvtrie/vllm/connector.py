"""vLLM's connector interface, passed on to the scheduler's side or a worker's."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.platforms import current_platform

from kvtrie.engine.containment import Containment
from kvtrie.vllm import register, releases
from kvtrie.vllm.identity import Engine
from kvtrie.vllm.messages import Report, Step
from kvtrie.vllm.scheduler import SchedulerSide
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.start import Place, start_worker
from kvtrie.vllm.stats import Metrics, Stats
from kvtrie.vllm.support import check_engine, check_neighbours
from kvtrie.vllm.weights import calling_worker, follow_engine_core
from kvtrie.vllm.worker import Arrivals, WorkerSide

register()


class KVTrieConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    _scheduler: SchedulerSide
    _exception_before_step: BaseException | None = None

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = ConnectorSettings.parse(self._kv_transfer_config.kv_connector_extra_config)
        if self._settings.mode != "off":
            with self._starting():
                check_engine(vllm_config, self._settings)
                if role == KVConnectorRole.SCHEDULER:
                    follow_engine_core()
        # The default fails a request whose load fails. The scheduler reads it after it has made its connector.
        self._kv_transfer_config.kv_load_failure_policy = "recompute"
        self._worker: WorkerSide | None = None
        self._arrivals = Arrivals()
        self._reporting = Containment("kvtrie has lost a metric")

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """In an untested release a refusal may be a misreading, so vLLM starts all the same."""
        try:
            yield
        except Exception as error:
            if releases.is_tested():
                raise
            logging.getLogger("vllm.kvtrie").warning("%s", releases.describe_refusal(error))
            self._settings = replace(self._settings, mode="off")

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        """A graph of a whole step would replay its layers without their waits."""
        return bool(extra_config.get("layerwise"))

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """This turns off the extensible KV cache of later releases, which would leave the codecs no GPU memory."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.LEGACY_IPC

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, float] | None = None) -> Stats:
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> Stats | None:
        with self._reporting:
            if self._kv_cache_manager is not None and (counts := self._scheduler.take_counts()):
                return Stats(counts)
        return None

    def shutdown(self) -> None:
        if self._worker is not None:
            self._worker.close()
        if self._kv_cache_manager is not None:
            self._scheduler.close()

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        hidden_size = self._vllm_config.model_config.get_hidden_size()
        new_arguments = releases.new_request_arguments()
        self._scheduler = SchedulerSide(self._settings, hidden_size, kv_cache_manager, new_arguments)
        self._scheduler.is_traced = self._vllm_config.observability_config.otlp_traces_endpoint is not None
        super().bind_kv_cache_manager(kv_cache_manager)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.awaits_hand_off(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens) and not self._scheduler.loads_layerwise(request)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.hear(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """A save holds the blocks that it needs by itself, so vLLM may free the request's."""
        return False, self._scheduler.finish(request)

    request_finished_all_groups = request_finished

    def register_finished_partial_tail(self, request: Any, block_ids: Any, partial_tail_offloads: Any) -> bool:
        self._scheduler.take_offers(request.request_id, partial_tail_offloads)
        return False

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_work

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.will_free_blocks

    def reset_cache(self) -> bool:
        """The cluster keeps its KV, which is keyed by the weights that made it."""
        return True

    # In a worker. With the mode off, there is none.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if self._settings.mode != "off":
            with self._starting():
                self._worker = start_worker(
                    self._settings, self._vllm_config, self._kv_cache_config, kv_caches, self._find_place()
                )

    def _find_place(self) -> Place:
        outermost, stages, ranks = get_kv_transfer_group(), get_pp_group(), get_tp_group()
        if outermost is not self:
            check_neighbours(outermost._kv_transfer_config, self._settings)

        def gather_stages(own: Any) -> list[Any]:
            return [stages.broadcast_object(own, stage) for stage in range(stages.world_size)]

        def gather_ranks(own: Any) -> list[Any] | None:
            gathered = [None] * ranks.world_size if ranks.rank_in_group == 0 else None
            torch.distributed.gather_object(own, gathered, ranks.first_rank, ranks.cpu_group)
            return gathered

        device = f"{current_platform.device_name} {current_platform.get_device_capability()}"
        variables = tuple(item for item in os.environ.items() if item[0] in envs.environment_variables)
        engine = Engine(
            releases.version(),
            releases.is_tested(),
            envs.VLLM_BATCH_INVARIANT,
            outermost is not self,
            device,
            variables,
        )
        rank = get_pcp_group().rank_in_group * ranks.world_size + ranks.rank_in_group
        return Place(
            stages.rank_in_group, rank, gather_stages, gather_ranks, ranks.broadcast_object, calling_worker(), engine
        )

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._exception_before_step = sys.exception()
        if self._worker is not None:
            self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """vLLM may call this after the model has run. The loads began before that."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._worker is not None:
            self._worker.wait_for_layer(layer_name)

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        # With micro-batches, a layer runs once for each.
        if self._worker is not None and not self._vllm_config.parallel_config.use_ubatching:
            self._worker.layer_computed(layer_name)

    def wait_for_save(self) -> None:
        if self._worker is None:
            return
        # Some model runners call this from a `finally`.
        if sys.exception() is self._exception_before_step:
            self._worker.end_step()
        else:
            self._worker.abandon_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        if self._worker is not None:
            self._arrivals = self._worker.collect()
        return KVConnectorTransferResults(
            finished_recving=self._arrivals.request_ids, failed_recving=self._arrivals.failed_request_ids
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._arrivals.failed_blocks

    def build_connector_worker_meta(self) -> Report:
        return Report(is_off=True) if self._worker is None else self._worker.report()
