"""A PyTorch model's KV on a real GPU, through a real node. kernels/check-on-gpu runs these tests."""

import statistics
import time

import pytest
import torch
from mini_vllm import RECURRENT
from support import prefill, prompt, relative_error, same_bits, series, values
from transformers import AutoModelForCausalLM, LlamaConfig
from vllm_workers import Workers

from kvtrie.calibration.command import run
from kvtrie.node_process import NodeProcess
from kvtrie.transformers import connect
from kvtrie.vllm.weights import checksum_of


@pytest.fixture(scope="module")
def gpu_profile(model_folder, text_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "tiny.kvprofile"
    run(str(model_folder), text_file, path, "cuda", None)
    return path


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("quality", ["exact", "high"])
def test_a_model_stores_and_loads_on_its_gpu_and_a_cpu_reads_the_same(node, model_folder, gpu_profile, quality, dtype):
    on_cpu, on_gpu = (AutoModelForCausalLM.from_pretrained(model_folder, dtype=dtype).eval() for _ in range(2))
    store = connect(node.address, on_gpu.cuda(), quality, gpu_profile if quality == "high" else None)
    tokens = prompt(700)
    cache = prefill(on_gpu, tokens)
    assert store.put(tokens, cache).tokens == 700
    loaded, read_by_cpu = (values(x.get(tokens).cache) for x in (store, connect(node.address, on_cpu, quality)))
    assert loaded.is_cuda
    if quality == "exact":
        assert same_bits(loaded, values(cache))
        assert same_bits(read_by_cpu, loaded.cpu())
    else:
        assert 0 < relative_error(loaded, values(cache)) < 0.3
        assert relative_error(read_by_cpu, loaded.cpu()) < 0.005
    assert series(store.metrics(), "kvtrie_client_host_frames_total") == 0


def test_a_change_of_weights_on_the_gpu_is_noticed(node, model):
    store, tokens = connect(node.address, model.cuda()), prompt(100)
    assert store.put(tokens, prefill(model, tokens)).tokens == 100
    before = checksum_of(model)
    assert checksum_of(model) == before
    model.model.layers[0].mlp.up_proj.weight.data[7].mul_(2)
    assert checksum_of(model) != before
    assert store.get(tokens).tokens == 0


def random_pages(count, shape, dtype):
    return [torch.randn(shape, device="cuda").to(dtype) for _ in range(count)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("width", "is_staged"), [(1, False), (2, False), (2, True)])
def test_the_vllm_connector_moves_opaque_pages_on_the_gpu(model_folder, monkeypatch, dtype, width, is_staged):
    monkeypatch.setattr("kvtrie.vllm.start.lacks_kernels", lambda _: is_staged)
    layers, tokens = random_pages(8, (257, 8, 32, 256), dtype), prompt(8192)
    back = [torch.zeros_like(pages) for pages in layers]
    traits = {"backend": "ROCM_ATTN", "_k_scale_float": 1.0, "_v_scale_float": 1.0}
    with NodeProcess("--memory", "4GiB") as node:
        writer, reader = (Workers(model_folder, node.address, one, width, traits=traits) for one in (layers, back))
        sent, hit = writer.save(tokens), reader.load(tokens)
    assert (sent.tokens, hit.tokens) == (8192, 8192)
    assert all(
        same_bits(one[1:].view(torch.int16), other[1:].view(torch.int16))
        for one, other in zip(back, layers, strict=True)
    )
    assert sum(side.count("kvtrie_client_host_frames_total") for side in (writer, reader)) == 0
    raw = sum(pages[1:].nbytes for pages in layers)
    print(f"{raw} bytes, {raw / sent.bytes:.2f}x smaller: save {sent.seconds:.3f} s, load {hit.seconds:.3f} s")


def test_the_vllm_connector_moves_a_state_beside_the_engines_work(model_folder):
    layers, tokens = random_pages(45, (3, 1, 32, 8192), torch.bfloat16), prompt(64)
    back, busy = [torch.zeros_like(pages) for pages in layers], torch.randn(8192, 8192, device="cuda")
    with NodeProcess("--memory", "4GiB") as node:
        writer, reader = (Workers(model_folder, node.address, one, windows=(RECURRENT,)) for one in (layers, back))
        for _ in range(20):
            busy @ busy
        for pages in layers:  # The save must wait for this, though the engine's thread does not.
            pages.neg_()
        assert (writer.save_state(tokens).tokens, reader.load(tokens).tokens) == (64, 64)
        assert all(same_bits(one[2], other[2]) for one, other in zip(back, layers, strict=True))
        saves = [(writer.save_state([turn] * 64).seconds, writer.blocked_seconds) for turn in range(5)]
        loads = [reader.load([turn] * 64).seconds for turn in range(5)]
    save, blocked, load = (1e3 * statistics.median(times) for times in (*zip(*saves, strict=True), loads))
    print(f"{45 * layers[0][2].nbytes} bytes of state: save {save:.0f} ms, load {load:.0f} ms")
    print(f"the save keeps the engine's thread for {blocked:.2f} ms")


def milliseconds(work):
    times = []
    for turn in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work(str(turn))
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def test_random_weights_of_llama_8bs_shape_get_their_kv_back_bit_for_bit():
    config = LlamaConfig(intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=8192, vocab_size=1024)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokens = prompt(8000)
    with NodeProcess("--memory", "12GiB") as node:
        store = connect(node.address, model)
        cache = store.new_cache()
        with torch.cuda.stream(torch.cuda.Stream()), store.hand_off(tokens, cache) as hand_off:
            prefill(model, tokens, cache)
        torch.cuda.synchronize()
        assert hand_off.sent.tokens == len(tokens)
        assert same_bits(values(store.get(tokens).cache), values(cache))

        def put(salt):
            assert store.put(tokens, cache, salt=salt).tokens == len(tokens)

        def get(salt):
            assert store.get(tokens, salt=salt).tokens == len(tokens)

        for name, work in {"prefill": lambda _: prefill(model, tokens), "put": put, "get": get}.items():
            print(f"{name} of {len(tokens)} tokens: {milliseconds(work):.0f} ms")
        print(f"checksum of the weights: {milliseconds(lambda _: checksum_of(model)):.0f} ms")
        assert same_bits(values(store.get(tokens, salt="0").cache), values(cache))
        assert series(store.metrics(), "kvtrie_client_host_frames_total") == 0
