"""Drives the backend through SGLang's own controller, its threads, its factory and its host pools."""

import json
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from launching import attached, extra_config, launched
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_context

from kvtrie.engine import audit
from kvtrie.node_process import PROGRAM
from kvtrie.sglang import launch

PROCESS_START = launch.process_start()
SLOTS = 4096
TOKENS = list(range(1000, 1000 + SLOTS))
MHA = {"head_num": 2, "head_dim": 64}
ASYMMETRIC = MHA | {"v_head_dim": 32}
MLA = {"kv_lora_rank": 128, "qk_rope_head_dim": 32}


class Rank:
    """Plays the radix cache and the scheduler of one rank."""

    def __init__(self, controller):
        self.controller = controller
        self.pool = controller.storage_host_pool
        self.page = self.pool.page_size

    def buffers(self):
        held = self.pool.kv_buffer
        return held if isinstance(held, tuple) else [held]

    def scattered_slots(self, count):
        slots = self.pool.alloc(count).view(-1, self.page)
        return slots[torch.randperm(len(slots))].flatten()

    def pages(self, slots):
        """Each page's bytes, by the addresses that SGLang's pool gives for it."""
        pages = []
        for one in slots.split(self.page):
            spans = []
            for address, size in zip(*self.spans(one), strict=True):
                [buffer] = [held for held in self.buffers() if 0 <= address - held.data_ptr() < held.nbytes]
                spans.append(buffer.flatten().view(torch.uint8).narrow(0, address - buffer.data_ptr(), size))
            pages.append(torch.cat(spans))
        return pages

    def spans(self, slots):
        return self.pool.get_page_buffer_meta(slots)

    def back_up(self, tokens, begin=0):
        """Makes up the KV from `begin` on. Returns the pages that were stored."""
        for buffer in self.buffers():
            buffer.copy_(torch.randn(buffer.shape) if buffer.is_floating_point() else torch.randint(256, buffer.shape))
        slots = self.scattered_slots(len(tokens) - begin)
        keys, first = get_storage_hash_str(tokens, page_size=self.page), begin // self.page
        self.controller.write_storage(slots, tokens[begin:], keys[first:], keys[:first])
        stored = self.controller.ack_backup_queue.get(timeout=20).completed_tokens
        return self.pages(slots)[: stored // self.page]

    def prefetch(self, tokens, begin=0, *, meanwhile=lambda: None):
        """Returns the pages from `begin` on that were loaded."""
        prefix = get_storage_hash_str(tokens, page_size=self.page)[: begin // self.page]
        self.controller.prefetch(
            CacheRequestHandle("request", 0), tokens[begin:], prefix[-1] if prefix else None, prefix
        )
        operation = self.controller.prefetch_hit_queue.get(timeout=20)
        if not operation.storage_hit_count:
            return []
        meanwhile()
        operation.host_indices = self.scattered_slots(operation.storage_hit_count)
        self.controller.prefetch_buffer.put(operation)
        loaded = 0
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=20)).completed_req:
            loaded = ack.completed_tokens or loaded
        return self.pages(operation.host_indices)[: loaded // self.page]


@pytest.fixture
def rank(node, checkpoint, monkeypatch):
    monkeypatch.setattr(launch, "process_start", time.time_ns)

    @contextmanager
    def start(
        shape=MHA, *, page=16, dtype=torch.bfloat16, tensor=(0, 1), settings=None, extra=None, pools=(), **arguments
    ):
        with launched(checkpoint, extra_config(node.address, settings, extra), tensor, arguments):
            kind = MLATokenToKVPool if shape is MLA else MHATokenToKVPool
            device = kind(SLOTS, page, dtype, layer_num=3, device="cpu", enable_memory_saver=False, **shape)
            entries = [
                PoolEntry(name, build_kv_host_pool(kv_pool=device, page_size=page), device, int, name == PoolName.KV)
                for name in (PoolName.KV, *pools)
            ]
            controller = HybridCacheController(
                PagedTokenToKVPoolAllocator(SLOTS, page, dtype, "cpu", device, need_sort=False),
                HostPoolGroup(entries),
                page,
                tp_group=None,
                load_cache_event=threading.Event(),
                model_name="served-name",
            )
            with attached(controller):
                yield Rank(controller)

    return start


def same(ours, theirs):
    return len(ours) == len(theirs) > 0 and all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"),
    [
        *[(MHA, layout, torch.bfloat16) for layout in ("layer_first", "page_first", "page_first_direct", "page_head")],
        *[(MLA, layout, torch.bfloat16) for layout in ("layer_first", "page_first", "page_first_direct")],
        *[(ASYMMETRIC, layout, torch.float16) for layout in ("page_first", "page_first_direct")],
        (MHA, "page_first", torch.float8_e4m3fn),
    ],
)
def test_another_server_loads_the_stored_prefix_bit_for_bit(rank, shape, layout, dtype):
    with rank(shape, page=64, dtype=dtype, hicache_mem_layout=layout) as writer:
        stored = writer.back_up(TOKENS[:576])
    with rank(shape, page=64, dtype=dtype, hicache_mem_layout=layout) as reader:
        assert len(stored) == 9
        assert same(reader.prefetch(TOKENS[:1024]), stored)


@pytest.mark.parametrize("codec", ["exact", "raw"])
def test_prompts_grow_and_branch_in_batches_that_begin_anywhere(rank, codec):
    branch = TOKENS[:272] + TOKENS[:128]
    with rank(settings={"codec": codec}) as writer:
        trunk = writer.back_up(TOKENS[:48])
        trunk += writer.back_up(TOKENS[:2400], begin=48)  # More pages than one of SGLang's batches.
        twig = writer.back_up(branch, begin=272)
    with rank() as reader:
        assert len(trunk) == 150
        assert same(reader.prefetch(TOKENS), trunk)
        assert same(reader.prefetch(TOKENS[:1008], begin=304), trunk[19:63])
        assert same(reader.prefetch(branch, begin=32), trunk[2:17] + twig)


def test_a_load_writes_no_other_page(rank):
    with rank() as one:
        one.back_up(TOKENS[:512])
        one.pool.kv_buffer.zero_()
        loaded = one.prefetch(TOKENS[:400], begin=80)
        assert len(loaded) == 20
        assert one.pool.kv_buffer.view(torch.uint8).count_nonzero() == torch.cat(loaded).count_nonzero()


def test_pages_whose_prefix_is_lost_are_reported_as_not_stored(rank):
    with rank() as one:
        assert one.back_up(TOKENS[:512], begin=256) == []
        assert one.prefetch(TOKENS[:512], begin=256) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": torch.float8_e5m2},
        {"tensor": (0, 2)},
        {"hicache_mem_layout": "layer_first"},
        {"quantization": "fp8"},
        {"json_model_override_args": '{"rope_theta": 500}'},
        {"settings": {"weights_id": "2"}},
        {"settings": {"quality": "high", "codec": "turbo"}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_whatever_changes_the_kv_misses(rank, changes):
    with rank(dtype=torch.float8_e4m3fn) as writer:
        assert writer.back_up(TOKENS[:64])
    with rank(**{"dtype": torch.float8_e4m3fn} | changes) as reader:
        assert reader.prefetch(TOKENS[:64]) == []


def test_weights_and_adapters_are_known_by_content(rank, checkpoint, tmp_path):
    adapter = shutil.copytree(checkpoint, tmp_path / "adapter")
    adapters = [LoRARef(lora_name="tuned", lora_path=str(adapter), pinned=False)]
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    with rank(lora_paths=adapters) as writer:
        stored = writer.back_up(TOKENS[:64])
    (checkpoint / "model.safetensors").write_bytes(b"retrained")
    with rank(lora_paths=adapters) as reader:
        assert reader.prefetch(TOKENS[:64]) == []
    with rank(lora_paths=adapters, model_path=str(copy)) as reader:
        assert same(reader.prefetch(TOKENS[:64]), stored)
    (adapter / "model.safetensors").write_bytes(b"retrained")
    with rank(lora_paths=adapters, model_path=str(copy)) as reader:
        assert reader.prefetch(TOKENS[:64]) == []


def test_ranks_keep_their_own_heads_and_share_an_mla_latent(rank):
    with rank(tensor=(0, 2)) as first:
        assert first.back_up(TOKENS[:64])
    with rank(tensor=(1, 2)) as second:
        assert second.prefetch(TOKENS[:64]) == []
    with rank(MLA, tensor=(0, 2)) as first:
        stored = first.back_up(TOKENS[:64])
    with rank(MLA, tensor=(1, 2)) as second:
        assert same(second.prefetch(TOKENS[:64]), stored)


@pytest.mark.parametrize("shape", [MHA, MLA], ids=["mha", "mla"])
def test_turbo_loses_a_little(rank, shape):
    with rank(shape, settings={"quality": "high", "codec": "turbo"}) as one:
        stored = torch.cat(one.back_up(TOKENS[:512])[5:]).view(torch.bfloat16).float()
        loaded = torch.cat(one.prefetch(TOKENS[:512], begin=80)).view(torch.bfloat16).float()
    assert 0 < (loaded - stored).norm() / stored.norm() < 0.15


def test_the_audit_stops_a_server_that_computes_other_kv_than_is_stored(rank, caplog):
    with rank() as one:
        one.back_up(TOKENS[:64])
        assert all(one.prefetch(TOKENS[:64]) for _ in range(audit.EVERY))
        assert one.back_up(TOKENS[:64]) == one.prefetch(TOKENS[:64]) == []
    assert "stored KV differs" in caplog.text


def test_a_node_that_dies_between_the_lookup_and_the_load_misses(rank, node):
    def kill():
        node.process.kill()
        node.process.wait()

    with rank() as one:
        assert one.back_up(TOKENS[:64])
        assert one.prefetch(TOKENS[:64], meanwhile=kill) == []
        assert one.back_up(TOKENS[64:128]) == []


def weight_manager(runner):
    manager = object.__new__(weight_updater.SchedulerWeightUpdaterManager)
    manager.tp_worker, manager.scheduler = mock.Mock(weight_update_runners=lambda: [("target", runner)]), mock.Mock()
    manager.draft_worker = manager.metrics_collector = None
    return manager


def update_in_place(fails):
    """Through SGLang's own handler, with no version and no flush."""
    runner = mock.Mock()
    runner.weight_updater.load_rejection.return_value = None
    runner.weight_updater.update_weights_from_disk.return_value = not fails, ""
    manager = weight_manager(runner)
    assert manager.update_weights_from_disk(mock.Mock(weight_version=None, flush_cache=False)).success != fails


@pytest.mark.parametrize(
    "update",
    [
        lambda: get_context().override("test", weight_version="2"),
        lambda: update_in_place(fails=False),
        lambda: update_in_place(fails=True),
    ],
    ids=["with a version", "without one", "that fails halfway"],
)
def test_after_an_update_of_the_weights_and_a_flush_a_server_has_keys_of_its_own(rank, caplog, update):
    with rank() as one:
        before = one.back_up(TOKENS[:64])
        update()
        assert one.prefetch(TOKENS[:64]) == []
        assert one.back_up(TOKENS[64:128]) == []
        assert "the weights were updated" in caplog.text
        one.controller.reset()
        assert one.prefetch(TOKENS[:64]) == []
        after = one.back_up(TOKENS[:64])
        assert same(one.prefetch(TOKENS[:64]), after)
    with rank() as other:
        assert same(other.prefetch(TOKENS[:64]), before)


@pytest.mark.parametrize("context", [None, 4097, 4096])
def test_longrope_is_served_only_where_no_batch_can_pass_its_switch(rank, context):
    rope = json.dumps({"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096})
    outcome = nullcontext() if context == 4096 else pytest.raises(ValueError, match="--context-length to 4096")
    with outcome, rank(json_model_override_args=rope, context_length=context) as one:
        assert same(one.back_up(TOKENS[:64]), one.prefetch(TOKENS[:64]))


def test_context_ranks_each_store_for_themselves(rank):
    with rank(MLA) as one:
        backend = one.controller.storage_backend
        assert not backend.requires_rank_local_backup
        backend._config.attn_cp_size = 2
        assert backend.requires_rank_local_backup


def test_the_kv_of_one_version_can_be_dropped(rank, node, checkpoint):
    with rank() as one:
        before = one.back_up(TOKENS[:64])
        get_context().override("test", weight_version="2")
        one.controller.reset()
        assert same(one.back_up(TOKENS[:64]), one.prefetch(TOKENS[:64]))
        subprocess.run([PROGRAM, "drop", node.address, "--model", f"{checkpoint}@2"], check=True)
        assert one.prefetch(TOKENS[:64]) == []
    with rank() as other:
        assert same(other.prefetch(TOKENS[:64]), before)


def test_after_an_update_each_rank_of_an_mla_model_stores_a_latent_for_itself(rank):
    with rank(MLA, tensor=(1, 2)) as second:
        assert second.back_up(TOKENS[:64]) == []
        update_in_place(fails=False)
        second.controller.reset()
        assert second.prefetch(TOKENS[:64]) == []
        after = second.back_up(TOKENS[:64])
        assert same(second.prefetch(TOKENS[:64]), after)


@pytest.mark.parametrize(
    ("tags", "has_copy", "keeps_keys"),
    [(["kv_cache"], False, True), (None, True, True), (None, False, False), (["weights"], False, False)],
)
def test_a_server_that_slept_keeps_its_keys_only_if_it_kept_its_weights(rank, monkeypatch, tags, has_copy, keeps_keys):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(weight_updater, "control_request_barrier", lambda: None)
    monkeypatch.setattr(weight_updater, "control_request_all_gather_object", lambda mine: [mine])
    with rank(enable_memory_saver=True, enable_weights_cpu_backup=has_copy) as one:
        assert one.back_up(TOKENS[:64])
        manager = weight_manager(mock.MagicMock())
        manager.scheduler, manager.offload_tags, manager.memory_saver_adapter = None, set(), mock.Mock(enabled=True)
        manager.is_fully_idle, manager.flush_cache = mock.Mock(), one.controller.reset
        manager.tp_worker.model_runner.model = torch.nn.Linear(1, 1)
        assert manager.release_memory_occupation(mock.Mock(tags=tags)).success
        manager.resume_memory_occupation(mock.Mock(tags=tags))
        assert bool(one.prefetch(TOKENS[:64])) == bool(one.back_up(TOKENS[64:128])) == keeps_keys


def test_a_server_whose_weights_were_rewritten_after_it_began_has_keys_of_its_own(rank, monkeypatch):
    with rank() as writer:
        assert writer.back_up(TOKENS[:64])
    monkeypatch.setattr(launch, "process_start", lambda: PROCESS_START)
    with rank() as reader:
        assert reader.prefetch(TOKENS[:64]) == []


def test_a_cleared_server_finds_only_what_it_stores_afterwards(rank):
    with rank() as one:
        before = one.back_up(TOKENS[:64])
        assert one.controller.clear_storage_backend()
        assert one.prefetch(TOKENS[:64]) == []
        after = one.back_up(TOKENS[:64])
        assert same(one.prefetch(TOKENS[:64]), after)
    with rank() as other:
        assert same(other.prefetch(TOKENS[:64]), before)


def test_wrong_indices_miss_instead_of_raising(rank):
    with rank() as one:
        backend = one.controller.storage_backend
        assert backend.batch_set_v1(["key"], torch.arange(1, 17)) == [False]
        assert backend.batch_set_v1(["key"], torch.arange(16) + 16 * SLOTS) == [False]
        assert backend.batch_set_v1(["key"], torch.arange(16)) == [True]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"page": 1}, "--page-size must be a multiple"),
        ({"extra": {"hicache_storage_pass_prefix_keys": False}}, "hicache_storage_pass_prefix_keys"),
        ({"extra": {"interface_v1": 0}}, "interface_v1"),
        ({"extra": {"kvtrie": None}}, "needs its settings"),
        ({"hicache_storage_backend": None}, "named at launch"),
        ({"settings": {"quality": "high", "profile": "any"}, "pools": [PoolName.SWA]}, "in one host pool"),
        ({"load_format": "dummy"}, "give a 'weights_id'"),
        ({"settings": {"quality": "high", "profile": "any"}, "tensor": (0, 2)}, "on one rank"),
        ({"settings": {"quality": "high", "profile": "any"}, "shape": MLA}, "MLA rows"),
    ],
)
def test_start_up_refuses_with_the_reason(rank, changes, reason):
    with pytest.raises(ValueError, match=reason), rank(**changes):
        pass
