"""KV on a GPU, from Python: under emulation, and where the GPU cannot be opened. on_gpu.py has the rest."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, call

import pytest
import torch
from support import prefill, prompt

from kvtrie import _native
from kvtrie.transformers import connect, place
from kvtrie.vllm import pages

EMULATION = Path(__file__).parents[2] / "build/kernels/tests/cuda/emulation/libkvtrie_cuda.so"


def test_cuda_tensors_take_the_gpus_path_by_themselves(node):
    needed = subprocess.check_output(["ldd", EMULATION], text=True).split()
    first = [next(word for word in needed if f"/{name}." in word) for name in ("libasan", "libstdc++")]
    environment = os.environ | {
        "KVTRIE_CUDA_LIBRARY": str(EMULATION),
        "LD_PRELOAD": " ".join(first),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python's own.
    }
    subprocess.run(
        [sys.executable, Path(__file__).with_name("on_emulated_gpu.py"), node.address], env=environment, check=True
    )


def test_the_extension_needs_no_cuda_library():
    libraries = subprocess.check_output(["ldd", _native.__file__])
    assert not any(name in libraries for name in (b"cuda", b"cublas", b"nccl"))


def test_where_the_gpu_cannot_be_opened_a_store_says_so_and_works_on_the_host(node, model, caplog):
    store = connect(node.address, model)
    assert place.choose(store._sessions.last.client, [torch.device("cuda", 99)] * 3) == place.HOST
    has_kernels = Path(_native.__file__).with_name("libkvtrie_cuda.so").exists()
    assert ("there is no GPU" if has_kernels else "the CUDA part of kvtrie did not load") in caplog.text
    assert store.put(prompt(20), prefill(model, prompt(20))).tokens == 20


def test_vllm_starts_where_the_gpu_cannot_be_opened(node, model, caplog):
    pages.open_gpu(connect(node.address, model)._sessions.last.client, 99)
    assert "so loads miss and saves are dropped" in caplog.text


def test_a_hand_offs_copies_on_another_stream_are_ordered_in_the_one_that_the_client_waits_for(monkeypatch):
    streams = Mock()
    monkeypatch.setattr(torch.cuda, "current_stream", Mock(side_effect=[streams.first, streams.first, streams.other]))
    ordered = place.ordered_from_now(torch.device("cuda", 0))
    for _ in range(2):
        with ordered():
            streams.copy()
    waits = call.other.wait_stream(streams.first), call.first.wait_stream(streams.other)
    assert streams.mock_calls == [call.copy(), waits[0], call.copy(), waits[1]]


def test_a_cap_that_is_no_number_of_bytes_is_refused(model):
    for cap in (0, -1, 2.0, "2GiB"):
        with pytest.raises(ValueError, match="gpu_memory"):
            connect("127.0.0.1:1", model, gpu_memory=cap)
