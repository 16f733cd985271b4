"""Models with several host pools, or with packed pages, through SGLang's own controller."""

import ctypes
import logging
import re
import shutil
import time
from array import array
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from families import FAMILIES, Model, add_draft, assemble, mha
from launching import attached, extra_config, launched
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.pool_host import mha as mha_host
from sglang.srt.mem_cache.pool_host import mha_mxfp8
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_context

from kvtrie.sglang import launch

TRAILING = PoolHitPolicy.TRAILING_PAGES
TOKENS = list(range(1000, 10000))


def spans(pool, slots):
    addresses, sizes = pool.get_page_buffer_meta(slots)
    return zip(np.ravel(addresses).tolist(), np.ravel(sizes).tolist(), strict=True)


def read_page(pool, slots):
    """By SGLang's own account of where a page lies."""
    if isinstance(pool, mha_mxfp8.MHATokenToKVPoolMXFP8Host):
        return b"".join(ctypes.string_at(address, size) for address, size in spans(pool, slots))
    return pool.get_data_page(int(slots[0])).view(torch.uint8).numpy().tobytes()


def make_up_page(pool, slots):
    """Any bits, NaNs included."""
    if isinstance(pool, mha_mxfp8.MHATokenToKVPoolMXFP8Host):
        for address, size in spans(pool, slots):
            ctypes.memmove(address, np.random.default_rng().bytes(size), size)
    else:
        page = pool.get_data_page(int(slots[0]))
        pool.set_from_flat_data_page(int(slots[0]), torch.randint(256, (page.nbytes,)).byte().view(page.dtype))


class Rank:
    """Plays the radix cache of one rank. Lengths are in pages, and KV is {pool: {position: its page's bytes}}."""

    def __init__(self, model, stack, is_eagle):
        self.controller, self.sidecars, self.trailing = stack.cache_controller, stack.sidecars, model.trailing
        self.pools = {entry.name: entry.host_pool for entry in stack.host_pool_group.entries}
        self.page, self.is_eagle = self.controller.page_size, is_eagle

    def key(self, tokens, begin, end):
        ids = array("q", tokens[begin * self.page : end * self.page + self.is_eagle])
        return RadixKey(ids, is_bigram=self.is_eagle)

    def hashes(self, tokens, end):
        return get_storage_hash_str(self.key(tokens, 0, end), page_size=self.page) if end else []

    def allocate(self, name, pages):
        pool = self.pools[name]
        return pool.alloc(pages * pool.page_size).view(pages, -1)[torch.randperm(pages)].flatten()

    def transfers(self, keys, slots):
        own = [PoolTransfer(name, slots.get(name), keys=keys[name], hit_policy=TRAILING) for name in self.trailing]
        return own + [
            PoolTransfer(
                spec.pool_name,
                keys=keys.get(spec.indices_from_pool),
                hit_policy=spec.hit_policy,
                indices_from_pool=spec.indices_from_pool,
            )
            for spec in self.sidecars
        ]

    def pages(self, slots, end):
        """Yields the name, position and slots of every page, in pools that have slots or borrow them."""
        slots = slots | {spec.pool_name: slots[spec.indices_from_pool] for spec in self.sidecars}
        for name, indices in slots.items():
            pages = indices.split(self.pools[name].page_size)
            yield from ((name, position, page) for position, page in enumerate(pages, end - len(pages)))

    def read(self, slots, end):
        kv = {}
        for name, position, page in self.pages(slots, end):
            kv.setdefault(name, {})[position] = read_page(self.pools[name], page)
        return kv

    def back_up(self, end, begin=0, *, tokens=TOKENS, make_up=make_up_page):
        """As one node of the tree, with only the last pages of its trailing pools. Returns the KV that it made up."""
        hashes = self.hashes(tokens, end)
        keys = {name: hashes[begin:][-needed:] for name, needed in self.trailing.items()} | {"kv": hashes[begin:]}
        slots = {name: self.allocate(name, len(some)) for name, some in keys.items()}
        for name, _, page in self.pages(slots, end):
            make_up(self.pools[name], page)
        self.controller.write_storage(slots["kv"], [], keys["kv"], hashes[:begin], self.transfers(keys, slots) or None)
        self.controller.ack_backup_queue.get(timeout=60)
        return self.read(slots, end)

    def prefetch(self, end, begin=0, *, tokens=TOKENS, meanwhile=lambda: None):
        """Returns the KV of a hit, or {} unless every pool gave its share."""
        prefix = self.hashes(tokens, begin)
        transfers = self.transfers({name: ["?"] * needed for name, needed in self.trailing.items()}, {})
        last = prefix[-1] if prefix else None
        self.controller.prefetch(
            CacheRequestHandle("id", 0), self.key(tokens, begin, end), last, prefix, transfers or None
        )
        operation = self.controller.prefetch_hit_queue.get(timeout=60)
        if not (hit := operation.storage_hit_count // self.page):
            return {}
        meanwhile()
        slots = {name: self.allocate(name, min(hit, needed)) for name, needed in (self.trailing | {"kv": hit}).items()}
        operation.host_indices = slots["kv"]
        for transfer in transfers:
            transfer.host_indices = slots.get(transfer.name)
        self.controller.prefetch_buffer.put(operation)
        loaded, others = 0, {}
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=60)).completed_req:
            loaded, others = ack.completed_tokens or loaded, ack.pool_hits or others
        has_all = all(others[one.name] == len(one.keys) for one in transfers if one.hit_policy == TRAILING)
        return self.read(slots, begin + hit) if loaded == hit * self.page and has_all else {}


@pytest.fixture
def head(checkpoint, tmp_path):
    folder = tmp_path / "head"
    folder.mkdir()
    shutil.copy(checkpoint / "config.json", folder)
    (folder / "pytorch_model.bin").write_bytes(b"draft")
    return folder


@pytest.fixture
def rank(node, checkpoint, head, monkeypatch):
    monkeypatch.setattr(launch, "process_start", time.time_ns)
    # MXFP8's host pool insists on a kernel for its copies from the GPU.
    monkeypatch.setattr(mha_mxfp8, "can_use_write_back_jit_kernel", lambda **_: True)
    monkeypatch.setattr(
        mha_mxfp8.MHATokenToKVPoolMXFP8Host,
        "_init_write_back_staging_buffers",
        lambda pool, *_: vars(pool).update(can_use_write_back_jit=True, staging_page_capacity=1),
    )

    @contextmanager
    def start(family, *, tensor=(0, 1), settings=None, **arguments):
        with launched(checkpoint, extra_config(node.address, settings), tensor, arguments):
            model = FAMILIES[family]() if isinstance(family, str) else family()
        if is_eagle := bool(model.draft or model.packed_draft):
            arguments = {"speculative_draft_model_path": str(head) if model.draft else None} | arguments
        with launched(checkpoint, extra_config(node.address, settings), tensor, arguments):
            if is_eagle:
                get_context().override("test", speculative_algorithm="EAGLE")
            stack = assemble(model)
            with attached(stack.cache_controller):
                if model.draft:
                    add_draft(model, stack)
                yield Rank(model, stack, is_eagle)

    return start


def joined(*nodes, trailing=()):
    """The KV of a path of nodes, with only the last one's pages of the `trailing` pools."""
    whole = {name: {at: page for node in nodes for at, page in node[name].items()} for name in nodes[0]}
    return whole | {name: nodes[-1][name] for name in trailing}


ONLY_LAYOUTS = {
    "qwen3.5": ("page_first", "page_first_direct"),
    "qwen with qsa": ("page_first", "page_first_direct"),
    "kimi linear": ("page_first", "page_first_direct"),
    "mxfp8": ("page_first",),
}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (family, layout)
        for family in FAMILIES
        for layout in ONLY_LAYOUTS.get(family, ("layer_first", "page_first", "page_first_direct"))
    ],
)
def test_another_server_loads_every_pool_bit_for_bit(rank, family, layout):
    with rank(family, hicache_mem_layout=layout) as writer:
        first, second = writer.back_up(5), writer.back_up(8, begin=5)
        trailing = [name for name, pages in first.items() if len(pages) < 5]
        assert first.keys() == writer.pools.keys()
    with rank(family, hicache_mem_layout=layout) as reader:
        assert reader.prefetch(10) == joined(first, second, trailing=trailing)
        assert reader.prefetch(10, begin=5) == second
        assert reader.prefetch(5) == first


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3.5", "deepseek v4"])
def test_a_hit_ends_at_the_last_page_that_has_its_window_or_state(rank, family):
    with rank(family) as writer:
        first = writer.back_up(3)
        writer.back_up(8, begin=3)
    with rank(family) as reader:
        assert reader.prefetch(6) == first
        assert reader.prefetch(2) == {}


def test_a_state_is_found_far_before_the_end_of_the_stored_rows(rank):
    with rank("qwen3.5") as one:
        first = one.back_up(4)
        one.back_up(100, begin=4)
        assert one.prefetch(99) == first


def test_a_window_may_span_nodes_but_needs_all_its_pages(rank):
    with rank("gpt-oss") as one:
        first, second = one.back_up(4), one.back_up(5, begin=4)
        assert one.prefetch(5)["swa"] == {3: first["swa"][3], 4: second["swa"][4]}
        one.back_up(9, begin=5)
        assert max(one.prefetch(8)["kv"]) == 4  # Page 7 has its window's rows, and page 6 has not.


@pytest.mark.parametrize("family", ["gpt-oss", "qwen3.5", "deepseek v3.2", "deepseek v4", "eagle"])
def test_a_node_that_dies_after_the_lookup_misses(rank, node, family):
    def kill():
        node.process.kill()
        node.process.wait()

    with rank(family) as one:
        one.back_up(4)
        assert one.prefetch(4, meanwhile=kill) == {}
        one.back_up(6, begin=4)
        assert one.prefetch(6) == {}


def test_an_anchor_without_kv_is_no_hit_by_itself(rank):
    with rank("deepseek v4") as one:
        assert one.controller.storage_backend.batch_exists(one.hashes(TOKENS, 2)) == 0
        assert one.prefetch(2) == {}


@pytest.mark.parametrize("option", ["attention_backend", "prefill_attention_backend", "decode_attention_backend"])
def test_a_backend_that_misreads_windows_is_refused_for_a_model_that_has_them(rank, option):
    with (
        pytest.raises(ValueError, match=f"another --{option.replace('_', '-')}$"),
        rank("gpt-oss", **{option: "torch_native"}),
    ):
        pass
    with rank("qwen3.5", **{option: "torch_native"}) as one:
        assert one.back_up(2) == one.prefetch(2)


def test_pools_and_policies_that_are_unknown_miss_for_every_page(rank):
    with rank("gpt-oss") as one:
        backend, slots = one.controller.storage_backend, torch.arange(64)
        transfers = [
            PoolTransfer("other", slots, keys=["key"]),
            PoolTransfer("swa", slots, keys=["key"], hit_policy=PoolHitPolicy.BLOCK_GROUPS),
        ]
        assert backend.batch_set_v2(transfers) == backend.batch_get_v2(transfers) == {"other": [False], "swa": [False]}


@pytest.mark.parametrize("family", ["eagle", "mtp"])
def test_a_drafts_last_row_is_keyed_by_the_token_after_it(rank, family):
    branch = [*TOKENS[: 3 * 64], 7, *TOKENS]
    with rank(family) as one:
        one.back_up(4)
        assert max(one.prefetch(4, tokens=branch)["kv"]) == 1


def test_a_draft_is_known_by_its_files_and_settings(rank, head, tmp_path):
    copy = str(shutil.copytree(head, tmp_path / "copy"))
    with rank("eagle") as writer:
        stored = writer.back_up(3)
    (head / "pytorch_model.bin").write_bytes(b"retrained")
    with rank("eagle") as reader:
        assert reader.prefetch(3) == {}
        # The model's own rows are shared all the same.
        assert reader.controller.storage_backend.batch_exists(reader.hashes(TOKENS, 3)) == 3
    with rank("eagle", speculative_draft_model_path=copy, speculative_draft_model_quantization="fp8") as reader:
        assert reader.prefetch(3) == {}
    with rank("eagle", speculative_draft_model_path=copy) as reader:
        assert reader.prefetch(3) == stored


@pytest.mark.parametrize("family", ["mtp", "glm-5 with mtp"])
def test_a_packed_draft_is_known_by_its_files(rank, head, family):
    with rank(family) as writer:
        writer.back_up(3)
    with rank(family, speculative_draft_model_path=str(head)) as reader:
        assert reader.prefetch(3) == {}


@pytest.mark.parametrize(
    ("family", "own"), [("kimi linear", "mamba"), ("kimi k2 with eagle", "draft"), ("deepseek v3.2", None)]
)
def test_ranks_share_latents_and_indices_and_keep_their_own_states_and_heads(rank, family, own):
    with rank(family, tensor=(0, 2)) as first:
        expected = first.back_up(3)
    with rank(family, tensor=(1, 2)) as second:
        if own:
            assert second.prefetch(3) == {}
            expected[own] = second.back_up(3)[own]
        assert second.prefetch(3) == expected


@pytest.mark.parametrize(
    ("family", "arguments", "variable", "is_shared"),
    [
        ("qwen3.5", {"linear_attn_decode_backend": "flashinfer"}, None, False),
        ("deepseek v3.2", {"dsa_decode_backend": "trtllm"}, None, False),
        ("deepseek v3.2", {}, "SGLANG_DSA_HIP_DISABLE_PRESHUFFLE", False),
        ("deepseek v3.2", {"sampling_backend": "ascend"}, "SGLANG_RUN_ID", True),
        ("gpt-oss", {"attention_backend": "triton"}, "SGLANG_DSA_HIP_DISABLE_PRESHUFFLE", True),
    ],
)
def test_opaque_pages_are_keyed_by_what_may_choose_their_format(
    rank, monkeypatch, family, arguments, variable, is_shared
):
    with rank(family) as writer:
        stored = writer.back_up(3)
    if variable:
        monkeypatch.setenv(variable, "1")
    with rank(family, **arguments) as reader:
        assert reader.prefetch(3) == (stored if is_shared else {})


def make_up_numbers(pool, slots):
    if hasattr(pool, "temporal_buffer"):
        for buffer in pool.kv_buffer:
            buffer[slots[0]].normal_()
    else:
        pool.set_from_flat_data_page(int(slots[0]), torch.randn_like(pool.get_data_page(int(slots[0]))))


@pytest.mark.parametrize(("family", "lossy"), [("gpt-oss", {"kv", "swa"}), ("qwen3.5", {"kv"}), ("eagle", {"kv"})])
def test_turbo_codes_only_the_models_own_rows_with_loss(rank, family, lossy):
    with rank(family, settings={"quality": "high", "codec": "turbo"}) as one:
        stored, loaded = one.back_up(3, make_up=make_up_numbers), one.prefetch(3)
    assert {name for name in stored if stored[name] != loaded[name]} == lossy
    for name in lossy:
        ours, theirs = (
            torch.frombuffer(bytearray(kv[name][2]), dtype=torch.bfloat16).float() for kv in (loaded, stored)
        )
        assert (ours - theirs).norm() / theirs.norm() < 0.15


def test_a_state_that_was_computed_on_lossy_rows_is_not_exact(rank):
    with rank("qwen3.5", settings={"quality": "high", "codec": "turbo"}) as lossy:
        lossy.back_up(3, make_up=make_up_numbers)
    with rank("qwen3.5") as exact:
        stored = exact.back_up(3)
        assert exact.prefetch(3) == stored


def test_states_are_compressed_by_their_own_element_types(rank):
    with rank("qwen3.5") as one:
        raw = len(one.back_up(1, make_up=make_up_numbers)["mamba"][0])
        sent = sum(sent_bytes(part) for part in one.controller.storage_backend._stores["mamba"].parts)
    assert raw / sent > 1.2


def sent_bytes(part):
    return int(re.search(r'frame_bytes_total{operation="put"} (\d+)', part._client.metrics())[1])


def test_start_up_logs_the_path_of_each_pool(rank, caplog):
    with caplog.at_level(logging.INFO, "kvtrie"), rank("qwen3.5", settings={"quality": "high", "codec": "turbo"}):
        assert "'kv' (MHATokenToKVPoolHost), part 'rows', as rows of bfloat16, by the codec turbo" in caplog.text
        assert "'mamba' (MambaPoolHost), part 'temporal', as opaque pages of float32, by the codec exact" in caplog.text


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("deepseek v4", {"settings": {"quality": "high", "codec": "turbo"}}, "only the quality exact"),
        ("deepseek v3.2", {"settings": {"quality": "high", "codec": "turbo"}}, "only the quality exact"),
        ("qwen3.5", {"settings": {"quality": "high", "profile": "any"}}, "in one host pool"),
        ("eagle", {"speculative_draft_model_path": "/nowhere"}, "has none for '/nowhere'"),
    ],
)
def test_start_up_refuses_with_the_reason(rank, family, changes, reason):
    with pytest.raises(ValueError, match=reason), rank(family, **changes):
        pass


def test_a_pool_of_an_unknown_class_is_refused(rank, monkeypatch):
    monkeypatch.setattr(mha_host, "MHATokenToKVPoolHost", type("NewerPool", (mha_host.MHATokenToKVPoolHost,), {}))
    with pytest.raises(ValueError, match="does not know the layout of SGLang's NewerPool"), rank(lambda: Model(mha())):
        pass


def test_a_pool_with_more_bytes_than_kvtrie_finds_is_refused(rank, monkeypatch):
    usual = mha_host.MHATokenToKVPoolHost.get_size_per_token
    monkeypatch.setattr(mha_host.MHATokenToKVPoolHost, "get_size_per_token", lambda pool: usual(pool) + 4)
    with pytest.raises(ValueError, match="kvtrie knows where"), rank(lambda: Model(mha())):
        pass
