"""Drives the adapter through LMCache's own argument parser, factory, L1 and controllers."""

import json
import select
import shutil
import signal
import time
from contextlib import contextmanager

import pytest
import torch
from lmcache.v1.distributed.api import GroupedObjectKeys, MemoryLayoutDesc, ObjectKey, PrefetchTaskSpec
from lmcache.v1.distributed.config import parse_args
from lmcache.v1.distributed.storage_manager import StorageManager, l1_owners_of
from lmcache.v1.multiprocess.token_hasher import TokenHasher

from kvtrie.lmcache import KvtrieAdapter

MODEL = "maker/model"
TRUSTING = {"trust_engines": True, "engine": "test"}


def layout(*tensors):
    return MemoryLayoutDesc([torch.Size(shape) for shape, _ in tensors], [dtype for _, dtype in tensors])


APART = layout(((2, 3, 256, 128), torch.bfloat16))
FUSED = layout(((3, 256, 256), torch.bfloat16))


def keys_of(chunks, *, first=0, model=MODEL, rank=0, width=1, **fields):
    hashes = TokenHasher(256, "blake3").compute_chunk_hashes(list(range(first, first + 256 * chunks)))
    return [ObjectKey(one, model, ObjectKey.ComputeKVRank(width, rank, width, rank), **fields) for one in hashes]


def tensors_of(memory):
    return [memory.get_tensor(index) for index in range(len(memory.get_shapes()))]


def same(ours, theirs):
    pairs = zip(sum(ours, []), sum(theirs, []), strict=True)  # noqa: RUF017
    return all(one.view(torch.uint8).equal(other.view(torch.uint8)) for one, other in pairs)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    """The storage of one LMCache server, used as its transfer modules use it."""

    def __init__(self, manager):
        self.manager = manager
        self.adapter = manager.l2_adapters()[0][1]

    def write(self, keys, shapes, contents=None):
        """Returns each chunk's tensors, once L2 has had them."""
        reserved = self.manager.reserve_write(keys, shapes)
        assert list(reserved) == keys
        chunks = [tensors_of(memory) for memory in reserved.values()]
        for at, chunk in enumerate(chunks):
            for index, tensor in enumerate(chunk):
                made = torch.randn(tensor.shape) if tensor.is_floating_point() else torch.randint(256, tensor.shape)
                tensor.copy_(contents[at][index] if contents else made)
        written = [[tensor.clone() for tensor in chunk] for chunk in chunks]
        results, pop = [], type(self.adapter).pop_completed_store_tasks

        def pop_and_note():
            results.extend((popped := pop(self.adapter)).values())
            return popped

        self.adapter.pop_completed_store_tasks = pop_and_note
        self.manager.finish_write(keys, l1_owners_of(reserved))
        wait_until(lambda: results)
        self.stored = results[0].is_successful()
        return written

    def read(self, keys, shapes):
        """The chunks of the longest prefix that can be had."""
        spec = PrefetchTaskSpec([GroupedObjectKeys(keys, keys[0].object_group_id, shapes)])
        handle = self.manager.submit_prefetch_task(spec)
        assert self.manager.wait_prefetch_status(handle, 20)
        result = self.manager.query_prefetch_status(handle)
        if not (hit := keys[: result.hit_cells[0].popcount()]):
            return []
        with self.manager.read_prefetched_results(hit, result.l1_owners) as objects:
            chunks = [[tensor.clone() for tensor in tensors_of(memory)] for memory in objects]
        self.manager.finish_read_prefetched(hit, l1_owners=result.l1_owners)
        return chunks


@pytest.fixture
def server(node, checkpoint):
    @contextmanager
    def start(*others, serde=None, **changes):
        given = {"address": node.address, "model": MODEL, "checkpoint": str(checkpoint)} | TRUSTING | changes
        arguments = ["--l1-size-gb", "0.125", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        for parameters in (given, *(given | other for other in others)):
            plugin = {"type": "plugin", "module_path": "kvtrie.lmcache", "class_name": "KvtrieAdapter"}
            plugin |= {"adapter_params": parameters} | ({"serde": serde} if serde else {})
            arguments += ["--l2-adapter", json.dumps(plugin)]
        manager = StorageManager(parse_args(arguments))
        try:
            yield Server(manager)
        finally:
            manager.close()
            KvtrieAdapter._loss_by_model.clear()  # The next stands for another process.

    return start


@pytest.mark.parametrize("codec", ["exact", "raw"])
@pytest.mark.parametrize(
    "shapes",
    [
        APART,
        FUSED,
        layout(((1, 3, 256, 576), torch.float16)),
        layout(((2, 3, 256, 128), torch.uint8)),
        layout(((2, 2, 528, 128), torch.float8_e4m3fn), ((2, 2, 132), torch.uint8), ((2, 1, 1, 4096), torch.float32)),
    ],
    ids=["apart", "fused", "mla", "bytes", "hybrid"],
)
def test_another_server_reads_the_stored_prefix_bit_for_bit(server, shapes, codec):
    with server(codec=codec) as writer:
        written = writer.write(keys_of(3), shapes)
        assert writer.stored
    with server() as reader:
        assert same(reader.read(keys_of(5), shapes), written)
        wait_until(lambda: reader.adapter.report_status()["locked_keys"] == 0)


def test_a_task_may_hold_more_chunks_than_the_client_takes_calls(server):
    shapes = layout(((2, 1, 2, 16), torch.bfloat16))
    with server() as writer:
        written = writer.write(keys_of(300), shapes)
    with server() as reader:
        assert same(reader.read(keys_of(300), shapes), written)


def test_whatever_changes_the_kv_misses(server, checkpoint, tmp_path):
    with server() as writer:
        writer.write(keys_of(1), APART)
    with server() as reader:
        for keys in [
            keys_of(1, first=1),
            keys_of(1, width=2),
            keys_of(1, cache_salt="tenant"),
            keys_of(1, object_group_id=1),
            keys_of(1, model="other/model"),
            keys_of(1, model=f"{MODEL}##lmcache-dcp-layout-v1-d2-interleave16"),
        ]:
            assert reader.read(keys, APART) == []
        for shapes in [FUSED, layout(((2, 3, 256, 128), torch.float16))]:
            assert reader.read(keys_of(1), shapes) == []
    for changes in [{"engine": "other"}, {"weights_id": "2"}, {"quality": "high", "codec": "turbo"}]:
        with server(**changes) as reader:
            assert reader.read(keys_of(1), APART) == []

    with server(model="renamed", checkpoint=str(shutil.copytree(checkpoint, tmp_path / "copy"))) as reader:
        assert len(reader.read(keys_of(1, model="renamed"), APART)) == 1
    (checkpoint / "model.safetensors").write_bytes(b"retrained")
    with server() as reader:
        assert reader.read(keys_of(1), APART) == []


def test_by_default_only_what_kvtries_connector_has_keyed_is_served(server, caplog):
    with server() as trusting:
        trusting.write(keys_of(1), APART)
    with server(trust_engines=False) as writer:
        assert writer.read(keys_of(1), APART) == []
        writer.write(keys_of(1, first=1), APART)
        assert not writer.stored
        written = writer.write(keys_of(1, cache_salt="kvtrie-1234"), APART)
    assert "KvtrieLMCacheConnector" in caplog.text
    with server(trust_engines=False) as reader:
        assert same(reader.read(keys_of(1, cache_salt="kvtrie-1234"), APART), written)


def test_each_rank_reads_its_own_share(server):
    with server() as writer:
        written = [writer.write(keys_of(2, rank=rank, width=2), APART) for rank in range(2)]
    with server() as reader:
        for rank in range(2):
            assert same(reader.read(keys_of(2, rank=rank, width=2), APART), written[rank])


@pytest.mark.parametrize("shapes", [APART, FUSED], ids=["apart", "fused"])
def test_turbo_loses_a_little_and_only_once(server, node, shapes):
    turbo = {"quality": "high", "codec": "turbo"}
    with server(**turbo) as writer:
        [[written]] = writer.write(keys_of(1), shapes)
    with server(**turbo) as reader:
        decoded = reader.read(keys_of(1), shapes)
        assert 0 < (decoded[0][0] - written).float().norm() / written.float().norm() < 0.15

        # The cluster and L1 lose the chunk, and the engine stores what it had loaded.
        node.stop()
        with type(node)(listen=node.address):
            reader.stored = False
            deadline = time.monotonic() + 20
            while not reader.stored and time.monotonic() < deadline:
                reader.manager.clear(force=True)
                reader.write(keys_of(1), shapes, decoded)
            reader.manager.clear(force=True)
            assert same(reader.read(keys_of(1), shapes), decoded)


def test_a_dead_node_misses(server, node):
    with server() as one:
        one.write(keys_of(2), APART)
        one.manager.clear(force=True)
        node.process.kill()
        node.process.wait()
        assert one.read(keys_of(2), APART) == []
        one.write(keys_of(2), APART)
        assert not one.stored
        assert one.manager.report_status()["is_healthy"]


def test_a_frozen_node_costs_one_timeout(server, node):
    with server(timeout=0.5) as one:
        node.process.send_signal(signal.SIGSTOP)
        try:
            began = time.monotonic()
            assert one.read(keys_of(100), APART) == []
            assert time.monotonic() - began < 3
        finally:
            node.process.send_signal(signal.SIGCONT)


def test_a_serde_stores_nothing_and_says_why(server, caplog):
    with server(serde={"type": "fp8"}) as one:
        one.write(keys_of(1), APART)
        assert not one.stored
    assert "remove the adapter's 'serde'" in caplog.text


def test_a_task_that_raises_still_signals_a_miss_once(node, checkpoint):
    adapter = KvtrieAdapter({"address": node.address, "model": str(checkpoint)} | TRUSTING)
    task = adapter.submit_load_task(keys_of(2), [None, None])
    assert select.select([adapter.get_load_event_fd()], [], [], 10)[0]
    assert adapter.query_load_result(task).popcount() == 0
    assert adapter.query_load_result(task) is None
    adapter.close()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"quality": "high"}, "no chunk's position"),
        ({"codec": "turbo"}, "is lossy"),
        ({"checkpoint": "absent"}, "has none for 'absent'"),
        ({"adress": "x"}, "did you mean 'address'"),
    ],
)
def test_start_up_refuses_with_the_reason(server, changes, reason):
    with pytest.raises(ValueError, match=reason), server(**changes):
        pass


def test_one_server_cannot_mix_qualities(server):
    with pytest.raises(ValueError, match="another quality"), server({"quality": "high", "codec": "turbo"}):
        pass
