"""What the adapters for SGLang and LMCache do without their engines. The rest is in tests/engines."""

import logging
import time

import pytest
import torch
from support import get_whole, prefill, prompt

from kvtrie.checkpoint import files_digest, weight_files
from kvtrie.engine.connection import ModelFacts
from kvtrie.engine.containment import Containment
from kvtrie.engine.lossy_keys import LossyKeys
from kvtrie.engine.settings import Settings
from kvtrie.lmcache.chunk_store import Chunk, ChunkStore
from kvtrie.lmcache.planes import Heads, Planes
from kvtrie.lmcache.settings import AdapterSettings
from kvtrie.sglang.host_pool import HostPool
from kvtrie.sglang.page_store import PageStore
from kvtrie.transformers import connect

PAGE = 16
PAGES = 20
KEYS = [f"page {index}" for index in range(PAGES)]
SLOTS = torch.arange(PAGES * PAGE)


def pool_of(cache):
    def paged(tensors):
        return torch.cat(tensors).unflatten(2, (PAGES, PAGE)).transpose(1, 2)

    return HostPool(paged([one.keys for one in cache.layers]), paged([one.values for one in cache.layers]), False)


def empty_like(pool):
    return HostPool(torch.zeros_like(pool.keys), torch.zeros_like(pool.values), False)


@pytest.fixture
def page_store(node, model_folder):
    facts = ModelFacts("tiny", files_digest(weight_files(str(model_folder))), "test")
    return lambda pool, **settings: PageStore(Settings(address=node.address, **settings), facts, pool)


def test_pages_are_found_only_under_their_own_prefix(page_store, model):
    written = pool_of(prefill(model, prompt(PAGES * PAGE)))
    read = empty_like(written)
    writer, reader = page_store(written), page_store(read)
    assert writer.save([], KEYS[:3], SLOTS[: 3 * PAGE]) == 3
    assert writer.save(KEYS[:3], KEYS[3:], SLOTS[3 * PAGE :]) == PAGES - 3

    assert reader.count(KEYS[:5], [*KEYS[5:], "more"]) == PAGES - 5
    assert reader.count(["other", *KEYS[1:5]], KEYS[5:]) == 0
    assert reader.load(KEYS[:5], KEYS[5:], SLOTS[5 * PAGE :]) == PAGES - 5
    assert read.keys[:, 5:].equal(written.keys[:, 5:])
    assert read.values[:, 5:].equal(written.values[:, 5:])
    assert not read.keys[:, :5].any()


def test_predictive_codes_pages_as_well_as_tokens_and_only_once(node, page_store, model, profile):
    tokens = prompt(PAGES * PAGE)
    cache = prefill(model, tokens)
    known = connect(node.address, model, quality="high", profile=profile)
    known.put(tokens, cache)
    written, usual = pool_of(cache), pool_of(get_whole(known, tokens).cache)

    read, lossy = empty_like(written), {"quality": "high", "profile": str(profile)}
    writer, reader = page_store(written, **lossy), page_store(read, **lossy)
    assert writer.save([], KEYS[:3], SLOTS[: 3 * PAGE]) == 3
    assert writer.save(KEYS[:3], KEYS[3:], SLOTS[3 * PAGE :]) == PAGES - 3
    assert reader.load([], KEYS[:5], SLOTS[: 5 * PAGE]) == 5
    assert reader.load(KEYS[:5], KEYS[5:], SLOTS[5 * PAGE :]) == PAGES - 5
    assert 0 < (read.keys - written.keys).norm() < 1.2 * (usual.keys - written.keys).norm()

    # Under another salt the cluster has nothing, as if it had lost the pages.
    decoded = read.keys.clone()
    reader.part_with_others()
    assert reader.save([], KEYS, SLOTS) == PAGES
    read.keys.zero_()
    assert reader.load([], KEYS, SLOTS) == PAGES
    assert read.keys.equal(decoded)


def test_bytes_that_are_no_numbers_are_not_coded_with_loss(page_store):
    pool = HostPool(torch.zeros(1, 1, 1, PAGE, 64), torch.zeros(1, 1, 1, PAGE, 64), is_opaque=True)
    with pytest.raises(ValueError, match="only the quality exact"):
        page_store(pool, quality="high", codec="turbo")


def test_turbo_stores_exactly_what_is_not_the_models_heads(node, model_folder):
    given = {"trust_engines": True, "engine": "test", "quality": "high", "codec": "turbo"}
    store = ChunkStore(AdapterSettings(address=node.address, model=str(model_folder), **given))
    fields = {"chunk_hash": b"hash", "kv_rank": 0, "object_group_id": 0, "cache_salt": ""}
    key = type("Key", (), fields | {"model_name": str(model_folder)})()
    layout = [((2, 3, 40, 48), torch.float32), ((3, 40, 7), torch.float32)]
    written = torch.randn(2 * 3 * 40 * 48 + 3 * 40 * 7)
    read, deadline = torch.zeros_like(written), time.monotonic() + 20
    assert all(store.save([Chunk(key, layout, written.view(torch.uint8))], deadline))
    assert all(store.load([Chunk(key, layout, read.view(torch.uint8))], deadline))

    heads = 2 * 3 * 40 * 48
    assert 0 < (read - written)[:heads].norm() / written[:heads].norm() < 0.15
    assert read[heads:].equal(written[heads:])
    assert store.find([Chunk(key, layout[:1])], deadline) == [None]
    assert store.find([Chunk(key, layout)], time.monotonic()) == [None]


def test_a_fused_row_is_cut_into_each_heads_key_and_value():
    row = torch.arange(8.0)
    keys, values = Planes((1, 1, 8), torch.float32, Heads(2, 2)).cut(row.view(torch.uint8))
    assert keys.flatten().tolist() == [0, 1, 4, 5]
    assert values.flatten().tolist() == [2, 3, 6, 7]


@pytest.mark.parametrize(
    "setting", [{"kv_lora_rank": 512}, {"mamba_d_state": 16}, {"layer_types": ["linear_attention"]}, {"v_head_dim": 8}]
)
def test_turbo_refuses_a_model_with_other_state(setting):
    plain = {"num_attention_heads": 4, "hidden_size": 64}
    assert Heads.of({"text_config": plain, "image_token_index": 9}) == Heads(4, 16)
    with pytest.raises(ValueError, match="turbo needs"):
        Heads.of(plain | setting)


def test_lossy_keys_forget_what_was_named_longest_ago():
    lossy = LossyKeys(capacity=2)
    lossy.add("ab")
    assert lossy.reach("xay") == 2
    lossy.add("c")
    assert [lossy.reach(key) for key in "abc"] == [1, 0, 1]


def test_containment_logs_one_of_many_exceptions_and_lets_an_interrupt_pass(caplog):
    contained = Containment("it misses")
    for _ in range(3):
        with contained:
            raise OSError("broken")
    assert caplog.record_tuples == [("kvtrie", logging.WARNING, "it misses: broken")]
    with pytest.raises(KeyboardInterrupt), contained:
        raise KeyboardInterrupt
