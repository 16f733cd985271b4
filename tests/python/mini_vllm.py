"""A scheduler in the manner of vLLM's, so that the connector's logic is tested where vLLM is not installed.

tests/engines/vllm runs the same cases in the real one.
"""

import pickle
import time
from collections import Counter
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import SimpleNamespace as Record

import torch
from block_oracle import AttentionOracle, StateOracle
from oracle import OracleEngine

from kvtrie.vllm.identity import Engine
from kvtrie.vllm.messages import Report
from kvtrie.vllm.scheduler import SchedulerSide
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.start import Place, start_worker

BLOCK, HEADS, DIM, CHUNK = 32, 2, 8, 384
RECURRENT = 2  # A recurrent layer needs its last block alone, as a window of this size does.
_OTHER_WIDTHS = ("pipeline_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size")


@dataclass(frozen=True)
class FullAttentionSpec:
    num_kv_heads: int
    sliding_window: int = 0
    block_size = BLOCK
    head_size = head_size_v = DIM
    dcp_sharded, prefix_cacheable, extra_retained_tokens, max_tp_shards = True, True, 0, None
    kv_quant_mode = Record(name="NONE")


class SlidingWindowSpec(FullAttentionSpec):
    pass


class MambaSpec(FullAttentionSpec):
    shapes, dtypes, mamba_type, tp_replicated = ((BLOCK, 2 * DIM),), (torch.bfloat16,), "MAMBA2", False


class Attention(torch.nn.Module):
    attn_type, backend = "decoder", "FLASH_ATTN"

    def get_attn_backend(self):
        return Record(get_name=lambda: self.backend)


class Model(torch.nn.Module):
    def __init__(self, heads):
        """`heads` has each layer's KV heads. A layer with a negative number does not say how many it has."""
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(10_000), requires_grad=False)
        self.layers = torch.nn.ModuleList(torch.nn.Module() for _ in heads)
        for layer, count in zip(self.layers, heads, strict=True):
            layer.attn = Attention()
            layer.qkv_proj = Record(total_num_kv_heads=count) if count > 0 else None

    def load_weights(self, weights):
        for _, tensor in weights:
            self.weight.copy_(tensor)


class Worker:
    def __init__(self, config, model):
        self.vllm_config, self._model = config, model
        adapters = Record(_load_adapter=lambda lora: self.read_adapter())
        self.model_runner = Record(reload_weights=self._read, lora_manager=adapters)
        self._read()

    def read_adapter(self):
        """For a test to replace."""

    def get_model(self):
        return self._model

    def get_draft_model(self):
        return self._model.draft[0]

    def update_weights(self, update_info):
        self.weight_transfer_engine.update_weights(update_info)

    def _nothing(self, *_, **__):
        pass

    sleep = wake_up = discard = start_weight_update = start_draft_weight_update = finish_weight_update = _nothing

    def reload_weights(self, weights_iterator=None, weights_path=None):
        self.model_runner.reload_weights(weights_iterator, weights_path)

    def apply_model(self, function):
        return function(self._model)

    def reset_weights(self):
        self._model.weight.zero_()

    def _read(self, weights_iterator=None, weights_path=None):
        model = self.vllm_config.model_config
        model.model = weights_path or model.model
        stored = torch.tensor(float(sum(Path(model.model, "model.safetensors").read_bytes())))
        self._model.load_weights(weights_iterator or [("weight", stored)])


@dataclass(eq=False)
class Block:
    block_id: int
    is_null: bool = False
    users: int = 0
    key: object = None


class Pool:
    enable_kv_cache_events = False

    def __init__(self, blocks):
        self.num_gpu_blocks, self.null = blocks, Block(0, is_null=True)
        self.free, self.cached = dict.fromkeys(map(Block, range(1, blocks))), {}

    def get_num_free_blocks(self):
        return len(self.free)

    def take(self):
        block = next(iter(self.free))
        if self.cached.get(block.key) is block:
            del self.cached[block.key]
        self.touch([block])
        return block

    def touch(self, blocks):
        for block in blocks:
            block.users += 1
            self.free.pop(block, None)

    def free_blocks(self, blocks):
        for block in blocks:
            if not block.is_null:
                assert block.users > 0
                block.users -= 1
                if block.users == 0:
                    self.free[block] = None


class Request(Record):
    prompt_embeds, resumable, num_in_flight_tokens, num_computed_tokens, num_preemptions = None, False, 0, 0, 0
    status, arrival_time, is_loading, is_running = Record(name="FINISHED_LENGTH_CAPPED"), 0, False, False
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def num_tokens(self):
        return len(self.all_token_ids)

    def update_block_hashes(self):
        """The salt is read when a block is looked for."""


def lora_request(name, number, path):
    return Record(lora_name=name, lora_int_id=number, lora_path=path, is_3d_lora_weight=False)


def describe(folder, windows, width, heads=(HEADS,) * 3, blocks=2, backend="FLASH_ATTN", has_draft=False):
    """A VllmConfig, a KVCacheConfig and a model. Layer n is in group n modulo their number."""
    own_heads = max(abs(heads[0]) // width, 1)
    kinds = {0: FullAttentionSpec, RECURRENT: MambaSpec}
    specs = [kinds.get(window, SlidingWindowSpec)(own_heads, window) for window in windows]
    module = Model(heads)
    attention = {name: one for name, one in module.named_modules() if name.endswith("attn")}
    names = list(attention)
    for one in attention.values():
        one.backend = backend
    if has_draft:
        module.draft = [Model(())]  # In a list, it is no part of the target.
        module.draft[0].layers.append(module.layers.pop(len(heads) - 1))
    groups = [
        Record(layer_names=names[at :: len(specs)], kv_cache_spec=spec, enable_kv_transfer=True)
        for at, spec in enumerate(specs)
    ]
    unset = ("revision", "model_weights", "quantization", "quantization_config", "multimodal_config")
    model = Record(**dict.fromkeys((*unset, "disable_sliding_window", "model_class_overrides", "trust_remote_code")))
    model.model = model.served_model_name = model.tokenizer = str(folder)
    model.tokenizer_revision, model.tokenizer_mode = None, "auto"
    model.dtype, model.hf_config = torch.bfloat16, Record(model_type="llama", to_dict=lambda: {"windows": windows})
    model.architecture, model.using_transformers_backend = "LlamaForCausalLM", lambda: False
    config = Record(
        model_config=model,
        instance_id=f"{time.time_ns()}_dp0",
        lora_config=Record(),
        kv_transfer_config=Record(kv_role="kv_both"),
        load_config=Record(load_format="auto", download_dir=None),
        parallel_config=Record(
            tensor_parallel_size=width, worker_extension_cls="", enable_eplb=False, **dict.fromkeys(_OTHER_WIDTHS, 1)
        ),
        cache_config=Record(enable_prefix_caching=RECURRENT in windows, cache_dtype="auto"),
        speculative_config=Record(method="mtp", draft_model_config=model) if has_draft else None,
        num_prefill_lookahead_tokens=int(has_draft),
        attention_config=Record(),
        device_config=Record(device_type="cpu"),
        compilation_config=Record(static_forward_context=attention),
    )
    return config, Record(kv_cache_groups=groups, num_blocks=blocks, cache_hit_alignment_tokens=BLOCK), module


def oracle_of(name, pages, group, window, first_head, has_draft):
    if window == RECURRENT:
        return StateOracle(name, {"state": (pages, first_head)}, group, BLOCK), pages
    lookahead = int(has_draft and name == "layers.2.attn")
    return AttentionOracle(name, pages, group, BLOCK, first_head, window=window, lookahead=lookahead), pages


class MiniVllm(OracleEngine):
    def __init__(
        self,
        folder,
        address,
        model="full",
        blocks=400,
        caching=False,
        other_connector=False,
        width=1,
        heads=(HEADS,) * 3,
        backend="FLASH_ATTN",
        has_draft=False,
        **more,
    ):
        settings = ConnectorSettings.parse({"address": address} | more)
        self._windows = {"full": [0], "windows": [70, 0, 70], "hybrid": [0, RECURRENT]}[model]
        managers = [Record(block_size=BLOCK)] * len(self._windows)
        self.coordinator = Record(single_type_managers=managers, find_longest_cache_hit=self._find_hit)
        self.block_pool, self._caching, self._requests, self._count = Pool(blocks), caching, [], 0
        self.before_load, self.preemptions, self.workers = None, 0, []
        self._side = SchedulerSide(settings, 128, self, {})
        self.counts: Counter[str] = self._side.counts
        self._workers, self.pages = {}, []
        for rank in range(width):
            config, cache_config, module = describe(folder, self._windows, width, heads, blocks, backend, has_draft)
            layers = [
                oracle_of(name, pages, number, self._windows[number], rank * whole // width, has_draft)
                for number, group in enumerate(cache_config.kv_cache_groups)
                for name in group.layer_names
                for whole in [abs(heads[int(name.split(".")[1])])]
                for pages in [torch.zeros(blocks, group.kv_cache_spec.num_kv_heads, BLOCK, 2 * DIM).bfloat16()]
            ]
            self.workers.append(Worker(config, module))
            engine = Engine("mini", has_other_connectors=other_connector)
            place = Place(0, rank, lambda own: [own], None, None, self.workers[-1], engine)
            tensors = {layer.name: pages for layer, pages in layers}
            self._workers[start_worker(settings, config, cache_config, tensors, place)] = [one for one, _ in layers]
            self.pages += tensors.values()
        self.worker = self.workers[0]

    def reset(self):
        return self.reset_prefix_cache()

    def set_weight_version(self, version):
        for worker in self.workers:
            worker.kvtrie_weights.announce(version)

    def reset_prefix_cache(self):
        if self.blocks_in_use == 0:
            self.block_pool.cached.clear()
        return self.blocks_in_use == 0

    def evict_blocks(self, block_ids):
        pool = self.block_pool
        pool.cached = {key: block for key, block in pool.cached.items() if block.block_id not in block_ids}

    def close(self):
        for part in (*self._workers, self._side):
            part.close()

    @property
    def is_busy(self):
        return bool(self._requests) or self._side.has_work

    @property
    def has_looked_up(self):
        return all(tracked.lookup.done() for tracked in self._side._requests.values())

    @property
    def blocks_in_use(self):
        return self.block_pool.num_gpu_blocks - 1 - len(self.block_pool.free)

    def get_blocks(self, request_id):
        return next(Record(blocks=one.blocks) for one in self._requests if one.request_id == request_id)

    def submit(self, run):
        self._count += 1
        request = Request(request_id=str(self._count), run=run, all_token_ids=list(run.prompt), block_hashes=[])
        request.num_prompt_tokens, request.kv_transfer_params, request.cache_salt = (
            len(run.prompt),
            run.params,
            run.salt,
        )
        request.sampling_params = Record(extra_args=run.extra_args, skip_reading_prefix_cache=False)
        request.lora_request = run.lora and lora_request(*run.lora)
        request.mm_features = [
            Record(identifier=name, mm_position=Record(offset=at, length=count)) for at, count, name in run.images
        ]
        request.blocks = tuple([] for _ in self._windows)
        self._requests.append(request)
        self._side.add(request)
        return run

    def abort(self, run):
        for request in [one for one in self._requests if one.run is run and not run.has_finished]:
            self._finish(request)

    def step(self):
        scheduled = self._schedule()
        step = pickle.loads(pickle.dumps(self._side.plan(scheduled)))
        if self.before_load and step.loads:
            self.before_load()
        running = [one for one in self._requests if one.request_id in scheduled.num_scheduled_tokens]
        ends = {one: one.num_computed_tokens + scheduled.num_scheduled_tokens[one.request_id] for one in running}
        for worker, layers in self._workers.items():
            worker.begin_step(step)
            for layer in layers:
                for request, end in ends.items():
                    blocks = [[block.block_id for block in own] for own in request.blocks]
                    layer.attend(request.run, request.num_computed_tokens, end, blocks)
                worker.layer_computed(layer.name)
            worker.end_step()
        for request, end in ends.items():
            self._advance(request, end)
        for worker in self._workers:
            self._hear(worker.collect())
        self._side.hear(reduce(Report.aggregate, (worker.report() for worker in self._workers)))
        time.sleep(0 if ends else 0.001)

    def _schedule(self):
        counts, preempted, grown = {}, set(), {}
        for request in sorted(self._requests, key=lambda one: not one.is_running):
            was_running = request.is_running
            if request.is_loading or request.request_id in preempted or (preempted and not was_running):
                continue
            if not was_running and request.num_computed_tokens == 0 and not self._admit(request):
                continue
            count = min(request.num_tokens - request.num_computed_tokens, CHUNK)
            last = (request.num_tokens - 1) // BLOCK * BLOCK  # vLLM ends a chunk there, to keep the state.
            if RECURRENT in self._windows and request.num_computed_tokens < last:
                count = min(count, last - request.num_computed_tokens)
            before = [len(own) for own in request.blocks]
            while not (fits := self._grow(request, request.num_computed_tokens + count)) and request.is_running:
                if self._side.will_free_blocks:
                    break
                victim = [one for one in self._requests if one.is_running and one.request_id not in counts][-1]
                self._release(victim)
                victim.num_preemptions += 1
                preempted.add(victim.request_id)
            if fits:
                counts[request.request_id], request.is_running = count, True
                grown[request.request_id] = [
                    [b.block_id for b in own[at:]] for own, at in zip(request.blocks, before, strict=True)
                ]
                if not was_running:
                    self._side.admit(request, Record(blocks=request.blocks), 0)
        self.preemptions += len(preempted)
        return Record(
            num_scheduled_tokens=counts,
            preempted_req_ids=preempted,
            scheduled_cached_reqs=Record(req_ids=list(grown), new_block_ids=list(grown.values())),
            kv_connector_block_state=Record(boundary_state_offloads={}),
        )

    def _find_hit(self, request, longest):
        hit = []
        while (len(hit) + 1) * BLOCK <= longest and self._key(request, len(hit)) in self.block_pool.cached:
            hit.append(self.block_pool.cached[self._key(request, len(hit))])
        return (hit,), len(hit) * BLOCK

    def _admit(self, request):
        """True if it may run at once."""
        (hit,), _ = self.coordinator.find_longest_cache_hit(request, request.num_tokens - 1)
        external = self._side.match(request, len(hit) * BLOCK)
        if external is None or len(self.block_pool.free) <= len(self._windows) * (request.num_tokens // BLOCK + 1):
            return False
        self.block_pool.touch(hit)
        request.blocks[0].extend(hit)
        foreign = (request.run.params or {}).get("remote_tokens")
        request.num_computed_tokens = foreign or len(hit) * BLOCK + external
        self._grow(request, request.num_computed_tokens)
        if external and not foreign:
            request.is_loading = len(self._workers)
            self._side.admit(request, Record(blocks=request.blocks), external)
        return not request.is_loading

    def _grow(self, request, tokens):
        wanted = -(-tokens // BLOCK)
        if sum(max(wanted - len(own), 0) for own in request.blocks) > len(self.block_pool.free):
            return False
        for own, window in zip(request.blocks, self._windows, strict=True):
            own.extend(self.block_pool.take() for _ in range(len(own), wanted))
            passed = max(request.num_computed_tokens - window + 1, 0) // BLOCK if window else 0
            self.block_pool.free_blocks(own[:passed])
            own[:passed] = [self.block_pool.null] * passed
        return True

    def _advance(self, request, end):
        request.run.computed += end - request.num_computed_tokens
        request.num_computed_tokens = end
        for index, block in enumerate(request.blocks[0][: end // BLOCK] if self._caching else ()):
            block.key = self._key(request, index)
            self.block_pool.cached.setdefault(block.key, block)
        if end == request.num_tokens:
            request.all_token_ids.append(request.run.tokens[end])
        if request.all_token_ids == request.run.conversation:
            self._finish(request)

    def _hear(self, arrivals):
        for request in [one for one in self._requests if one.request_id in arrivals.request_ids]:
            request.is_loading -= 1
            bad = [at for at, block in enumerate(request.blocks[0]) if block.block_id in arrivals.failed_blocks]
            kept = 0 if request.request_id in arrivals.failed_request_ids else min(bad, default=2**20) * BLOCK
            request.num_computed_tokens = min(request.num_computed_tokens, kept)
            if not request.is_loading and (request.num_computed_tokens == 0 or request.run.has_finished):
                self._release(request)

    def _finish(self, request):
        request.run.reply, request.run.has_finished = self._side.finish(request), True
        if not request.is_loading:
            self._release(request)

    def _release(self, request):
        for own in request.blocks:
            self.block_pool.free_blocks(reversed(own))
            own.clear()
        request.num_computed_tokens, request.is_running = 0, False
        if request.run.has_finished:
            self._requests.remove(request)

    @staticmethod
    def _key(request, index):
        run, end = request.run, (index + 1) * BLOCK
        images = tuple(image for image in run.images if image[0] < end)
        return request.cache_salt, run.lora and run.lora[0], images, hash(tuple(request.all_token_ids[:end]))
