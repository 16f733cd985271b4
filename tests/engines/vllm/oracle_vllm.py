"""vLLM's own engine core, scheduler, page layouts and connector hooks, with the oracle in place of the kernels."""

import functools
import gc
from collections import Counter
from types import SimpleNamespace

import torch
from block_oracle import AttentionOracle
from engine_support import connector
from oracle_core import OracleCore
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown, get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA
from vllm.distributed.parallel_state import cleanup_dist_env_and_memory
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import UniProcExecutor
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu import kv_connector as cpu_hooks
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from kvtrie.vllm.connector import KVTrieConnector
from kvtrie.vllm.idle import IdleConnector


class OtherConnector(KVConnectorBase_V1, SupportsHMA):
    """Claims the tokens that a request names in `remote_tokens`. The engine below writes them."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return max((request.kv_transfer_params or {}).get("remote_tokens", 0) - num_computed_tokens, 0), False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, request.kv_transfer_params and {"do_remote_prefill": True}

    def _nothing(self, *_, **__):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing


def _gpu_hooks(config, tensors):
    """Unlike the CPU's, they poll for transfers between steps."""
    return ActiveKVConnector(config, get_kv_transfer_group()._kv_cache_config, tensors, None)


class OracleVllm(OracleCore):
    def __init__(
        self, patch, model, address, blocks=400, caching=False, other_connector=False, engine=None, **settings
    ):
        engine = dict(engine or {})
        self.before_load, self.counts, self.events, self.preemptions, self._runs = None, Counter(), [], 0, {}
        self.steps, self.skipped_hooks = [], 0
        self._pretend_to_be_a_gpu(patch, engine.pop("layout", "LBNHC"), engine.pop("backend", "FLASH_ATTN"))
        transfer = connector(address, **settings)
        if other_connector:
            other = {"kv_connector": "OtherConnector", "kv_connector_module_path": __name__, "kv_role": "kv_both"}
            policy = {"kv_load_failure_policy": engine.pop("policy", "recompute")}
            children = {"kv_connector_extra_config": {"connectors": [other, transfer]}}
            transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"} | policy | children
        usual = {"dtype": "bfloat16", "enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 1600}
        usual |= {"kv_cache_memory_bytes": 64 << 20, "num_gpu_blocks_override": blocks, "block_size": 32}
        usual |= {"max_num_batched_tokens": 384, "max_num_seqs": 8, "compilation_config": {"custom_ops": ["none"]}}
        usual |= {"kernel_config": {"enable_jit_warmup": False}, "distributed_executor_backend": "uni"}
        transfer = KVTransferConfig(**transfer)
        arguments = EngineArgs(model, enable_prefix_caching=caching, kv_transfer_config=transfer, **usual | engine)
        self.config = arguments.create_engine_config()
        try:
            self.core = EngineCore(self.config, UniProcExecutor, True)
        except Exception:
            self.core = None
            self.close()
            raise
        self.core.scheduler.kv_event_publisher = SimpleNamespace(
            publish=lambda batch: self.events.extend(batch.events), shutdown=lambda: None
        )

    def before_layers(self):
        """For a test to replace."""

    def after_layers(self):
        """Likewise."""

    @property
    def worker(self):
        return self.core.model_executor.driver_worker.worker

    @property
    def pages(self):
        return list(self._tensors.values())

    def set_weight_version(self, version):
        self.core.set_weight_version(version)

    def reset(self):
        return self.core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)

    def close(self):
        if self.core is not None:
            self.core.shutdown()
        self.core = None
        ensure_kv_transfer_shutdown()
        cleanup_dist_env_and_memory()

    def _pretend_to_be_a_gpu(self, patch, layout, backend):
        patch.setattr(gc, "collect", lambda *_: 0)  # vLLM calls it ten times to start and stop.
        # On x86 its model runner needs Triton, even to start.
        patch.setattr(CpuPlatform, "get_cpu_architecture", lambda *_: CpuArchEnum.OTHER)
        patch.setattr(torch.cpu, "_is_avx512_supported", lambda: True)  # For fp8.
        patch.setattr(torch.ops._C, "init_cpu_memory_env", lambda _: None, raising=False)
        patch.setattr(cpu_attn.CPUAttentionBackend, "supported_kv_cache_layouts", lambda *_: (KVCacheLayout[layout],))
        patch.setattr(cpu_hooks, "ActiveKVConnector", _gpu_hooks)
        register = KVTrieConnector.register_kv_caches

        def register_as_backend(connector, tensors):
            with patch.context() as briefly:
                briefly.setattr(cpu_attn.CPUAttentionBackend, "get_name", lambda: backend)
                briefly.setattr(CPUMLABackend, "get_name", lambda: "FLASHMLA")
                register(connector, tensors)
            self._tensors = tensors

        patch.setattr(KVTrieConnector, "register_kv_caches", register_as_backend)
        patch.setattr(IdleConnector, "register_kv_caches", lambda _, tensors: setattr(self, "_tensors", tensors))
        patch.setattr(CPUWorker, "execute_model", lambda worker, scheduled: self._execute(worker, scheduled))
        patch.setattr(CPUWorker, "sample_tokens", lambda *_: self._output)
        # A text model has no encoder for the images.
        patch.setattr(
            Scheduler,
            "_try_schedule_encoder_inputs",
            lambda _, __, ___, count, budget, **____: ([], count, budget, [], []),
        )

    def _execute(self, worker, scheduled):
        hooks, step = worker.model_runner.kv_connector, scheduled.kv_connector_metadata
        self.steps.append(step)
        self.preemptions += len(scheduled.preempted_req_ids)
        if self.before_load and getattr(step, "loads", None):
            self.before_load()
        if not scheduled.num_scheduled_tokens:
            return hooks.no_forward(scheduled)
        hooks.pre_forward(scheduled)
        self.before_layers()
        work, sampled = [], []
        for name, count in scheduled.num_scheduled_tokens.items():
            run, end = self._runs[name], self.core.scheduler.requests[name].num_computed_tokens
            work.append((run, end - count, end, self.core.scheduler.kv_cache_manager.get_block_ids(name)))
            sampled.append([] if self.core.scheduler.requests[name].is_prefill_chunk else [run.tokens[end]])
            run.computed += count
        # In such a step, wrong KV spreads to the later layers and to the token, as in a model.
        may_be_wrong = any(load.is_layerwise for load in getattr(step, "loads", ())) or getattr(
            step, "unordered_blocks", ()
        )
        wrong = set()
        for number, layer in enumerate(self._layers):
            if number >= self.skipped_hooks:
                get_kv_transfer_group().wait_for_layer_load(layer.name)
            for run, begin, end, blocks in work:
                try:
                    layer.attend(run, begin, end, blocks)
                except AssertionError:
                    if not may_be_wrong:
                        raise
                    wrong.add(run)
                if run in wrong:
                    layer.spoil(run, begin, end, blocks)
            get_kv_transfer_group().save_kv_layer(layer.name, None, None)
        for (run, *_), tokens in zip(work, sampled, strict=True):
            run.wrong_steps += run in wrong
            tokens[:] = [token + (run in wrong) for token in tokens]
        self.after_layers()
        self._output = ModelRunnerOutput(list(scheduled.num_scheduled_tokens), sampled_token_ids=sampled)
        self._output.kv_connector_output = hooks.post_forward(scheduled.finished_req_ids)
        if take_results := hooks.transfer_results_taker():
            take_results(self._output)
        return None

    @functools.cached_property
    def _layers(self):
        modules = self.config.compilation_config.static_forward_context
        return [
            AttentionOracle(name, self._tensors[name], number, group.block_size, window=modules[name].sliding_window)
            for number, group in enumerate(self.core.scheduler.kv_cache_config.kv_cache_groups)
            for name in group.layer_names
        ]
