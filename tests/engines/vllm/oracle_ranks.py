"""vLLM's own engine core, models, attention backends and KV plan, for several ranks in one process.

No weights are read and no kernel runs: the oracle fills the pages, and checks what it reads.
"""

import hopper  # isort: skip
import copy
import mmap
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager
from functools import reduce
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch
from block_oracle import AttentionOracle, StateOracle
from engine_support import connector
from oracle_core import OracleCore
from vllm import EngineArgs
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import MambaSpec, group_kernel_blocks
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.worker_base import WorkerBase


def _group(rank, size):
    ranks = {"rank": rank, "rank_in_group": rank, "world_size": size, "ranks": list(range(size)), "first_rank": 0}
    group = MagicMock(**ranks, is_first_rank=rank == 0, is_last_rank=rank == size - 1, device_communicator=None)
    group.device_group.size.return_value, group.device_group.rank.return_value = size, rank
    group.broadcast_object = lambda own, src=0: own
    return group


def _untouched_zeros(size):
    return torch.from_numpy(np.frombuffer(mmap.mmap(-1, size), np.int8))


class Rank(WorkerBase):
    def __init__(self, config, rank):
        super().__init__(config, rank, rank, "")
        parallel = config.parallel_config
        tensor, prefill = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size
        self._context = rank % parallel.decode_context_parallel_size, parallel.decode_context_parallel_size
        self._groups = {name: _group(0, 1) for name in ("_PP", "_DP")}
        self._groups |= {"_TP": _group(rank % tensor, tensor), "_PCP": _group(rank // tensor, prefill)}
        self._groups |= {"_DCP": _group(*self._context)}
        self._groups |= {name: _group(rank, tensor * prefill) for name in ("_WORLD", "_EP")}
        self.connector = self._draft = None
        self.model_runner = SimpleNamespace(reload_weights=None)

    @contextmanager
    def current(self):
        vars(parallel_state).update(self._groups)
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        with set_current_vllm_config(self.vllm_config), set_default_torch_dtype(self.model_config.dtype):
            yield

    def load_model(self):
        with hopper.OnHost():
            self._build_models()
        current_platform.update_block_size_for_backend(self.vllm_config)

    def _build_models(self):
        config, speculative = self.vllm_config, self.speculative_config
        self._model = initialize_model(config)
        targets = set(config.compilation_config.static_forward_context)
        if speculative is not None:
            self._draft = initialize_model(
                speculative.apply_draft_overrides(config), model_config=speculative.draft_model_config
            )
        for name, layer in config.compilation_config.static_forward_context.items():
            layer.is_draft_layer = name not in targets

    def get_model(self):
        return self._model

    def get_draft_model(self):
        return self._draft

    def get_kv_cache_layer_configs(self):
        return attn_utils.get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        return 1 << 30

    def initialize_from_config(self, configs):
        config, cache_config = self.vllm_config, configs[self.rank]
        self.cache_config.num_gpu_blocks = cache_config.num_blocks
        modules = config.compilation_config.static_forward_context
        backends = [
            [
                AttentionGroup(modules[name].get_attn_backend(), [name], spec, number)
                for name, spec in group.kv_cache_specs.items()
            ]
            for number, group in enumerate(cache_config.kv_cache_groups)
        ]
        sizes = attn_utils.prepare_kernel_block_sizes(cache_config, backends)
        layout = self.cache_config.get_resolved_kv_cache_layout()
        self.tensors = attn_utils.allocate_kv_cache(
            cache_config, torch.device("cpu"), layout, sizes, allocate=_untouched_zeros
        )
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        with self.current():
            self.hooks = ActiveKVConnector(config, cache_config, self.tensors, None)
        self._blocks = cache_config.num_blocks
        self.layers = [
            self._oracle_of(name, number, group, spec, modules[name])
            for number, group in enumerate(cache_config.kv_cache_groups)
            for name, spec in group.kv_cache_specs.items()
        ]

    def copy_block(self, source, destination):
        for tensor in self.tensors.values():
            blocks = group_kernel_blocks(tensor.view(torch.uint8), self._blocks)
            blocks[destination] = blocks[source]

    def _first_head(self, own, shards):
        """Consecutive ranks hold copies where there are fewer shards than ranks."""
        rank, width = self._groups["_TP"].rank, self._groups["_TP"].world_size
        return rank * min(shards or width, width) // width * own

    def _oracle_of(self, name, number, group, spec, module):
        pages, policy = self.tensors[name], group.manager_config.params
        if isinstance(spec, MambaSpec):
            components = {}
            for part, view in spec.slice_for_tp_transfer(pages.view(torch.uint8)).items():
                shards = reduce(lambda whole, one: whole.components[one], part.split("/"), spec).max_tp_shards
                components[part] = view, self._first_head(view.shape[1], 1 if spec.tp_replicated else shards)
            return StateOracle(name, components, number, group.block_size)
        shards = spec.max_tp_shards or (None if module.is_draft_layer else self._kv_heads_of(module))
        return AttentionOracle(
            name,
            pages,
            number,
            group.block_size,
            self._first_head(pages.shape[1], shards),
            window=getattr(policy, "sliding_window", 0),
            chunk=getattr(policy, "attention_chunk_size", 0),
            lookahead=self.vllm_config.num_hash_lookahead_tokens * module.is_draft_layer,
            is_lazy=group.manager_cls.__name__ == "DFlashSlidingWindowManager",
            is_rebuilt=not group.prefix_cacheable,
            tokens_per_row=spec.tokens_per_state,
            context=(*self._context, self.parallel_config.cp_kv_cache_interleave_size),
            is_shuffled=spec.state_content_bytes is not None or (spec.dtype == torch.uint8 and spec.head_size % 8),
        )

    def _kv_heads_of(self, module):
        parent = next(one for one in self._model.modules() if module in one.children())
        return getattr(getattr(parent, "qkv_proj", None), "total_num_kv_heads", None)

    def _nothing(self, *_, **__):
        pass

    sleep = wake_up = discard = reset_weights = notify_kv_cache_ready = _nothing
    get_kv_connector_handshake_metadata = _nothing
    start_weight_update = start_draft_weight_update = update_weights = finish_weight_update = _nothing


class Ranks(Executor):
    def _init_executor(self):
        world = range(self.parallel_config.world_size)
        self.ranks = [Rank(copy.deepcopy(self.vllm_config), rank) for rank in world]
        self.collective_rpc("load_model")
        vars(self.cache_config).update(vars(self.ranks[0].cache_config))

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        results = []
        for rank in self.ranks:
            with rank.current():
                results.append(run_method(rank, method, args, kwargs or {}))
        return results

    def compile_or_warm_up_model(self):
        return []

    def execute_model(self, scheduler_output, non_block=False):
        self._output = Future()
        self._output.set_result(self.kv_output_aggregator.aggregate(self.execute(scheduler_output)))
        return self._output

    def sample_tokens(self, grammar_output, non_block=False):
        return self._output

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def check_health(self):
        pass

    def shutdown(self):
        for rank in self.ranks:
            if rank.connector is not None:
                rank.connector.shutdown()


class OracleRanks(OracleCore):
    def __init__(self, model, address, flags, **settings):
        usual = {"dtype": "bfloat16", "enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 2048}
        usual |= {"max_num_batched_tokens": 1024, "max_num_seqs": 4}
        usual |= {"num_gpu_blocks_override": 1000, "distributed_executor_backend": Ranks}
        transfer = KVTransferConfig(**connector(address, **settings))
        self.config = EngineArgs(model, kv_transfer_config=transfer, **usual | flags).create_engine_config()
        self.counts, self._runs, self._ends = Counter(), {}, {}
        self.core = EngineCore(self.config, Ranks, True)
        executor = self.core.model_executor
        executor.execute, executor.take_draft_token_ids, self.ranks = self._execute, self._drafts, executor.ranks

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.core.model_executor.shutdown()
        self.core.scheduler.shutdown()

    @property
    def layout(self):
        return self.core.scheduler.connector._scheduler._kv_layout

    @property
    def paths(self):
        return [section.path for section in self.layout.sections]

    def _drafts(self):
        """Whichever they are, `_execute` accepts every other step's."""
        names = [request.request_id for request in self.core.scheduler.running]
        return DraftTokenIds(names, [[3] * self.config.speculative_config.num_speculative_tokens] * len(names))

    def _execute(self, scheduled):
        scheduler, work, sampled = self.core.scheduler, [], []
        for name, count in scheduled.num_scheduled_tokens.items():
            run, request = self._runs[name], scheduler.requests[name]
            begin, drafted = request.num_computed_tokens - count, scheduled.scheduled_spec_decode_tokens.get(name, ())
            if self._ends.get(name, 0) >= len(run.prompt):  # A scheduler that runs ahead counts on every draft.
                begin = self._ends[name]
            accepted = len(drafted) * (begin % 3 == 0 and begin >= len(run.prompt))
            end = self._ends[name] = begin + count - len(drafted) + accepted
            work.append((name, begin, end, begin + count, scheduler.kv_cache_manager.get_block_ids(name)))
            sampled.append([] if end < len(run.prompt) else run.tokens[end - accepted : end + 1])
            run.computed += min(end, len(run.prompt)) - min(begin, len(run.prompt))
        outputs = []
        for rank in self.ranks:
            kv_transfer_state._KV_CONNECTOR_AGENT = rank.connector
            for pair in scheduled.kv_cache_block_copies or ():
                rank.copy_block(pair.src_block_id, pair.dst_block_id)
            rank.hooks.pre_forward(scheduled)
            for layer in rank.layers:
                rank.connector.wait_for_layer_load(layer.name)
                checkpoints = (scheduled.mamba_prefill_checkpoints or {}).get(layer.group, {})
                for name, begin, end, drafted_end, blocks in work:
                    layer.attend(self._runs[name], begin, end, blocks)
                    layer.spoil(self._runs[name], end, drafted_end, blocks)
                    if name in checkpoints:
                        layer.write(self._runs[name], begin + checkpoints[name][0], checkpoints[name][1])
                rank.connector.save_kv_layer(layer.name, None, None)
            outputs.append(ModelRunnerOutput(list(scheduled.num_scheduled_tokens), sampled_token_ids=sampled))
            outputs[-1].kv_connector_output = rank.hooks.post_forward(scheduled.finished_req_ids)
            if take_results := rank.hooks.transfer_results_taker():
                take_results(outputs[-1])
        return outputs
