"""Takes the steps that its arguments name, in their order, in one process."""

import ctypes
import importlib
import re
import sys
import uuid
from pathlib import Path

from kvtrie.node_process import NodeProcess  # It loads nothing native.


def mapped(name):
    return set(re.findall(rf"/.*/{name}\.so.*", Path("/proc/self/maps").read_text()))


def cuda_part():
    from kvtrie import _native

    return ctypes.CDLL(Path(_native.__file__).with_name("libkvtrie_cuda.so"))


def import_kvtrie(_):
    importlib.import_module("kvtrie._native")


def load_cuda_part_alone(_):
    assert cuda_part().KvtrieGpuLibrary
    assert not mapped("libcublasLt") | mapped("libnccl")


def import_engines(address):
    for name in ("torch", "grpc", "vllm"):
        importlib.import_module(name)
    use_grpcio(address)


def use_grpcio(address):
    import grpc

    with grpc.insecure_channel(address) as channel:
        grpc.channel_ready_future(channel).result(timeout=60)


def store_and_load(address):
    import numpy as np

    from kvtrie import _native

    geometry = _native.Geometry("float32", [_native.LayerGeometry(2, 64, 64, [], False, 1.0)])
    stored, tokens = np.random.default_rng(0).standard_normal((2, 2, 320, 64), np.float32), list(range(320))
    for transport in ("auto", "tcp", "ucx", "grpc"):
        options = _native.ClientOptions(address, _native.ModelIdentity("w", "", "", geometry), "exact", None)
        options.set_transport(transport)
        client, salt, loaded = _native.Client(options), uuid.uuid4().hex, np.zeros_like(stored)
        assert client.put(tokens, salt, [tuple(stored)], _native.Provenance("exact", 0), 60).tokens == 320
        assert client.get(tokens, salt, [tuple(loaded)], None, 60).tokens == 320
        assert loaded.tobytes() == stored.tobytes()
        assert not [message for is_warning, message in client.take_log() if is_warning]  # Such as of a fallback.
    assert mapped("libkvtrie_ucp")


def load_connector(_):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    assert KVConnectorFactory.get_connector_class_by_name("KVTrieConnector").__module__ == "kvtrie.vllm.connector"


def load_cuda_part(_):
    of_pytorch = [mapped("libcublasLt"), mapped("libnccl")]
    assert all(of_pytorch)
    assert cuda_part().KvtrieGpuLibrary
    assert [mapped("libcublasLt"), mapped("libnccl")] == of_pytorch


if __name__ == "__main__":
    with NodeProcess("--ucx-transports", "sysv") as node:
        for step in sys.argv[1:]:
            globals()[step](node.address)
