"""Real KV through the connector's workers: the codec predictive from ranks and for fp8, and the size of states."""

import threading
import time

import numpy as np
import pytest
import torch
from mini_vllm import RECURRENT
from support import prefill, prompt, relative_error
from vllm_workers import Workers, paged

from kvtrie.vllm.copier import Copier
from kvtrie.vllm.messages import Result, StateSave
from kvtrie.vllm.row_scales import restore_scales, take_scales

TOKENS = prompt(320)
FALLBACKS = "kvtrie_client_fallback_frames_total"


@pytest.fixture
def layers(model):
    return [paged(layer.keys[0], layer.values[0]) for layer in prefill(model, TOKENS).layers]


def loaded(folder, node, like, width=1, **options):
    layers = [torch.zeros_like(pages) for pages in like]
    assert Workers(folder, node.address, layers, width, mode="read_only", **options).load(TOKENS).tokens == len(TOKENS)
    return torch.stack(layers).float()


@pytest.mark.parametrize("width", [2, 4])
def test_ranks_on_cpus_store_by_predictive_what_one_rank_would(model_folder, profile, node, layers, width):
    options, sizes, errors = {"quality": "high", "profile": str(profile)}, [], []
    for name, writers in (("one", 1), ("ranks", width)):
        sent = Workers(model_folder, node.address, layers, writers, weights_id=name, **options).save(TOKENS)
        assert (sent.tokens, sent.reason) == (len(TOKENS), "ok")
        sizes.append(sent.bytes)
        back = loaded(model_folder, node, layers, 2, quality="high", weights_id=name)
        errors.append(relative_error(back, torch.stack(layers)))
    assert sizes[1] == sizes[0] < torch.stack(layers).nbytes / 4
    assert 0 < errors[1] == errors[0] < 0.3


def test_predictive_takes_the_scales_of_an_fp8_cache(model_folder, profile, node, layers):
    scales = torch.tensor([0.02, 0.3]).repeat_interleave(layers[0].shape[-1] // 2)
    traits = {"_k_scale_float": 0.02, "_v_scale_float": 0.3, "_k_scale": torch.tensor(0.02)}
    cache = [(pages / scales).to(torch.float8_e4m3fn) for pages in layers]
    writer = Workers(model_folder, node.address, cache, traits=traits, quality="high", profile=str(profile))
    assert writer.save(TOKENS).bytes < 0.8 * torch.stack(cache).nbytes
    assert writer.count(FALLBACKS) == 0
    back = loaded(model_folder, node, cache, traits=traits, quality="high") * scales
    assert relative_error(back, torch.stack(layers)) < 0.3
    with pytest.raises(ValueError, match="a scale for each head"):
        Workers(model_folder, node.address, cache, traits=traits | {"_k_scale": torch.ones(2)}, quality="high")


def test_a_state_comes_back_bit_for_bit_from_fewer_bytes(model_folder, node):
    torch.manual_seed(0)
    layers = [(torch.randn(11, 1, 32, 512) * torch.randn(32, 1).exp()).bfloat16() for _ in range(2)]
    options = {"windows": (RECURRENT,)}
    assert Workers(model_folder, node.address, layers, **options).save_state(TOKENS).bytes < 2 * 32 * 512 * 2 / 1.3
    assert torch.equal(loaded(model_folder, node, layers, **options)[:, -1], torch.stack(layers)[:, -1].float())


def test_any_number_of_states_stays_readable(model_folder, node):
    workers = Workers(model_folder, node.address, [torch.ones(2, 1, 32, 16).bfloat16()], windows=(RECURRENT,))
    prompts = [prompt(32, seed) for seed in range(200)]
    for move in (workers.save_state, workers.load):
        assert {move(tokens).tokens for tokens in prompts} == {32}


def test_a_copy_that_waits_past_its_deadline_is_skipped_and_no_hand_off_waits_for_other_saves():
    copier, release, ran = Copier(torch.device("cpu")), threading.Event(), []

    def start(job, hands_off, seconds, work):
        def recorded(*_):
            work()
            ran.append(job)
            return Result(job, 1, 1, 0.0, "ok")

        return copier.start(StateSave(job, None, {}, hands_off), seconds, recorded)

    stalled = [start(job, False, 60, release.wait) for job in (1, 2)]
    late = start(3, False, 0.001, list)
    assert start(4, True, 60, lambda: time.sleep(0.01)).wait().reason == "ok"
    release.set()
    assert [call.wait().reason for call in (*stalled, late)] == ["ok", "ok", "deadline_exceeded"]
    assert sorted(ran) == [1, 2, 4]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_bit_pattern_survives_the_scales_of_its_row(dtype):
    generator = np.random.default_rng(0)
    rows = generator.integers(0, 256, (3, 256, 512), np.uint8)
    rows[0], rows[1, :, 1::2] = np.arange(256, dtype=np.uint8)[:, None], generator.integers(0, 256, (256, 1), np.uint8)
    changed = rows.copy()
    scales = take_scales(changed, dtype)
    assert not np.array_equal(changed, rows)
    restore_scales(changed, scales, dtype)
    assert np.array_equal(changed, rows)
