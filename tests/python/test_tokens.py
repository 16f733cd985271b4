"""The codecs tokens and token_ids, through a real node and in archives."""

import copy
import functools
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from architectures import ARCHITECTURES
from support import prefill, prompt, same_bits, series, tiny_config, values, wait_until
from transformers import AutoModelForCausalLM

from kvtrie import _native
from kvtrie.node_process import NodeProcess
from kvtrie.transformers import Archiver, connect, odds
from kvtrie.transformers.layout import probe

FALLBACKS = "kvtrie_client_fallback_frames_total"
both_codecs = pytest.mark.parametrize("codec", ["tokens", "token_ids"])


def opinionated():
    """Its own text has about as few bits a token as English has for a real model."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(num_hidden_layers=2, eos_token_id=None)).eval()
    model.lm_head.weight.data *= 5
    return model.bfloat16().float()


@functools.cache
def text():
    return opinionated().generate(torch.tensor([[5]]), max_length=600, do_sample=True, top_k=0)[0].tolist()


def with_logits_scaled(model, factor):
    """Another machine. Keys do not cover the output layer, so it shares the model's."""
    other = copy.deepcopy(model)
    other.lm_head.weight.data *= factor
    return other


def envelope(begin, end):
    return 64 + 16 * (-(-end // 16) - begin // 16) + 16


@pytest.fixture
def model():
    return opinionated()


@pytest.fixture
def open_store(address, request):
    """Each test has keys of its own."""
    return lambda model, codec="tokens", **more: connect(
        address, model, codec=codec, weights_id=request.node.name, **more
    )


def put(store, model, tokens, **more):
    return store.put(tokens, prefill(model, tokens, store.new_cache()), **more)


def assert_replayed(hit, model, tokens, reason="ok"):
    assert (hit.tokens, hit.reason) == (len(tokens), reason)
    assert same_bits(values(hit.cache), values(prefill(model, tokens)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_comes_near_the_cross_entropy_and_gives_the_kv_of_a_prefill(open_store, model, dtype):
    tokens = text()[:512]
    with torch.no_grad():
        nats = model(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.item() * 511
    nats += np.log(model.config.vocab_size)  # The first token's.
    sent = put(open_store(model.to(dtype)), model, tokens)
    assert 0.99 < 8 * (sent.bytes - 2 * (envelope(0, 256) + 1)) / (nats / np.log(2)) < 1.03

    hit = open_store(model).get(tokens)
    assert_replayed(hit, model, tokens)
    assert (sent.tokens, hit.bytes) == (512, sent.bytes)


@both_codecs
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_conversation_sends_only_what_is_new_and_hits_at_any_link(open_store, model, codec, dtype):
    store, tokens = open_store(model.to(dtype), codec), text()
    first = put(store, model, tokens[:70])
    hit = store.get(tokens[:300])
    assert_replayed(hit, model, tokens[:70], "not_found")
    second = store.put(tokens[:300], prefill(model, tokens[:300], hit.cache))
    assert 0 < second.bytes - envelope(70, 256) - envelope(256, 300) < 230 * 9 / 8 + 20

    hit = store.get(tokens[:300])
    assert_replayed(hit, model, tokens[:300])
    assert hit.bytes == first.bytes + second.bytes
    assert_replayed(store.get(tokens[:150] + prompt(20)), model, tokens[:144], "not_found")
    assert series(store.metrics(), FALLBACKS) == 0


@both_codecs
def test_salts_and_other_codecs_are_kept_apart(open_store, model, codec):
    tokens = text()[:100]
    store, usual = open_store(model, codec), open_store(model, None)
    put(store, model, tokens, salt="one")
    assert [store.get(tokens, salt=salt).tokens for salt in (None, "two", "one")] == [0, 0, 100]
    assert open_store(model, "token_ids" if codec == "tokens" else "tokens").get(tokens, salt="one").tokens == 0

    miss = usual.get(tokens, salt="one")
    assert (miss.tokens, miss.bytes, miss.reason) == (0, 0, "not_found")
    assert usual.explain(tokens, salt="one").fields == ("uncalibrated",)
    assert put(usual, model, tokens, salt="one").bytes > 10_000
    assert_replayed(usual.get(tokens, salt="one"), model, tokens)
    assert 0 < store.get(tokens, salt="one").bytes < 400


def test_logits_that_differ_a_little_hit_and_others_miss_without_harm(open_store, model, caplog):
    tokens, store = text()[:400], open_store(model)
    put(store, model, tokens)
    assert_replayed(open_store(with_logits_scaled(model, 1 + 2e-5)).get(tokens), model, tokens)

    miss = open_store(with_logits_scaled(model, 1.1)).get(tokens)
    assert (miss.tokens, miss.cache.get_seq_length(), miss.reason) == (0, 0, "incompatible")
    assert "logits differ" in caplog.text
    assert_replayed(store.get(tokens), model, tokens)


def test_a_hit_ends_where_another_writers_logits_begin(open_store, model):
    tokens, store = text()[:400], open_store(model)
    put(store, model, tokens[:100])
    put(open_store(with_logits_scaled(model, 1.1)), model, tokens)
    assert_replayed(store.get(tokens), model, tokens[:100], "incompatible")


def test_packed_ids_serve_whatever_the_logits(open_store, model):
    tokens = text()[:256]
    assert put(open_store(model, "token_ids"), model, tokens).bytes == envelope(0, 256) + 6 + 256 * 9 // 8
    assert_replayed(open_store(with_logits_scaled(model, -1), "token_ids").get(tokens), model, tokens)


@pytest.mark.parametrize("trouble", ["unlikely text", "logits that are no numbers", "coarse float32"])
def test_what_the_model_cannot_shorten_is_packed(open_store, model, trouble):
    tokens = prompt(100) if trouble == "unlikely text" else text()[:100]
    writer = open_store(with_logits_scaled(model, np.nan if "numbers" in trouble else 1))
    cache = prefill(model, tokens)
    torch.set_float32_matmul_precision("medium" if "coarse" in trouble else "highest")
    try:
        assert writer.put(tokens, cache).tokens == 100
    finally:
        torch.set_float32_matmul_precision("highest")
    assert series(writer.metrics(), FALLBACKS) == 1
    assert_replayed(open_store(model).get(tokens), model, tokens)


@both_codecs
def test_a_damaged_frame_is_a_miss_until_the_next_put(model, codec, tmp_path):
    tokens = text()
    with NodeProcess("--data-dir", tmp_path) as node:
        put(connect(node.address, model, codec=codec), model, tokens)
    second = b"KVTF" + struct.pack("<HHII", 1, 16 if codec == "tokens" else 17, 256, 512)
    [region] = (file for file in tmp_path.glob("*/*.region") if second in file.read_bytes())
    stored = bytearray(region.read_bytes())
    stored[stored.index(second) + envelope(256, 512)] ^= 1
    region.write_bytes(stored)

    with NodeProcess("--data-dir", tmp_path) as node:
        store = connect(node.address, model, codec=codec)
        hit = store.get(tokens)
        assert hit.tokens == 256
        assert same_bits(values(hit.cache), values(prefill(model, tokens[:256])))
        wait_until(lambda: store.explain(tokens).cause == "damaged")
        assert put(store, model, tokens).bytes > 0
        assert_replayed(store.get(tokens), model, tokens)


def test_the_model_runs_only_when_it_must(open_store, model):
    tokens, store, passes = text()[:50], open_store(model), []
    with NodeProcess() as stopped:
        cache, absent = prefill(model, tokens), connect(stopped.address, model, codec="tokens")
    model.base_model.register_forward_hook(lambda *_: passes.append(1))
    assert (store.get(tokens).tokens, absent.put(tokens, cache).reason, len(passes)) == (0, "unavailable", 0)
    assert (store.put(tokens, cache).tokens, store.put(tokens, cache).bytes, len(passes)) == (50, 0, 1)
    assert (store.get(tokens).tokens, len(passes)) == (50, 2)


def test_a_model_that_runs_out_of_memory_gives_a_miss(open_store, model):
    def fail(*_):
        raise torch.OutOfMemoryError

    store = open_store(model, "token_ids")
    put(store, model, text()[:50])
    model.base_model.register_forward_hook(fail)
    miss = store.get(text()[:50])
    assert (miss.tokens, miss.cache.get_seq_length(), miss.reason) == (0, 0, "exhausted")


def test_a_long_prompt_is_predicted_in_pieces(open_store, model, monkeypatch):
    tokens = text()[:301]
    put(open_store(model), model, tokens)
    monkeypatch.setattr(odds, "MAX_LOGITS", 100 * model.config.vocab_size)
    assert_replayed(open_store(model).get(tokens), model, tokens)


def test_a_reader_waits_for_a_hand_off(open_store, model):
    tokens, writer, reader = text()[:300], open_store(model), open_store(model)
    cache = writer.new_cache()
    with ThreadPoolExecutor() as threads, writer.hand_off(tokens, cache) as hand_off:
        assert hand_off.announced
        waiting = threads.submit(reader.get, tokens, wait=True)
        prefill(model, tokens, cache)
    assert_replayed(waiting.result(), model, tokens)
    assert waiting.result().bytes == hand_off.sent.bytes
    assert series(writer.metrics(), FALLBACKS) == 0


def test_an_fp8_cache_is_replayed_as_one(open_store, model):
    tokens, store = text()[:100], open_store(model, kv_dtype="float8_e4m3fn")
    put(store, model, tokens)
    assert same_bits(values(store.get(tokens).cache), values(prefill(model, tokens, store.new_cache())))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_in_16_bits_every_architecture_predicts_alike_at_once_and_in_steps(name):
    model, tokens = ARCHITECTURES[name].model(torch.bfloat16), prompt(30)
    predictor = odds.Predictor(model, probe(model))
    next_logits = predictor.stepper()
    logits = np.stack([next_logits(tokens[:27]), next_logits(tokens[27:28]), next_logits(tokens[28:29])])
    stepwise = odds.unknown_odds(3)
    _native.fill_odds(logits, tokens[27:], stepwise)
    np.testing.assert_allclose(
        stepwise, predictor.predict(tokens)[0][27:], rtol=0, atol=_native.ODDS_TOLERANCE / 20, equal_nan=False
    )


@pytest.mark.parametrize("name", ["gemma-3", "jamba", "mamba-2"])
def test_windows_and_recurrent_state_hit_at_any_link(open_store, name):
    model, tokens = ARCHITECTURES[name].model(), prompt(100)
    store = open_store(model)
    put(store, model, tokens)
    hit = store.get(tokens[:70])
    assert hit.tokens == 64
    with torch.no_grad():
        after = [model(torch.tensor([[7]]), cache=x).logits for x in (hit.cache, prefill(model, tokens[:64]))]
    assert torch.equal(*after)


def test_a_model_that_cannot_predict_is_refused(open_store, model):
    with pytest.raises(ValueError, match=r"output layer.*token_ids"):
        open_store(model.base_model)
    model.is_quantized = True
    with pytest.raises(ValueError, match=r"quantised.*token_ids"):
        open_store(model)


def test_an_archive_gives_its_tokens_from_the_bytes_alone_in_any_dtype(model):
    archive = Archiver(copy.deepcopy(model).bfloat16()).pack(text()[:280])
    assert len(archive) < len(Archiver(model, "token_ids").pack(text()[:280])) / 2
    restored = Archiver(model).unpack(archive)
    assert (restored.token_ids, restored.reason) == (text()[:280], "ok")
    assert same_bits(values(restored.cache), values(prefill(model, text()[:280])))


def test_an_archive_mixes_packed_and_coded_blocks_and_keeps_those_that_agree(model):
    tokens = model.generate(torch.tensor([prompt(256)]), max_length=290, do_sample=True)[0].tolist()
    archive = Archiver(model).pack(tokens)
    assert Archiver(model, "token_ids").unpack(archive).token_ids == tokens

    restored = Archiver(with_logits_scaled(model, 1.5)).unpack(archive)
    assert (restored.token_ids, restored.cache.get_seq_length(), restored.reason) == (tokens[:256], 256, "incompatible")


def test_a_damaged_or_foreign_archive_gives_nothing(model):
    archiver = Archiver(model)
    archive = archiver.pack(text()[:20])
    for place in range(len(archive)):
        for damaged in (archive[:place], archive[:place] + bytes([archive[place] ^ 4]) + archive[place + 1 :]):
            restored = archiver.unpack(damaged)
            assert (restored.token_ids, restored.cache.get_seq_length(), restored.reason) == ([], 0, "damaged")
    assert archiver.unpack(archiver.pack([])).reason == "ok"

    model.base_model.norm.weight.data += 1
    assert Archiver(model).unpack(archive).reason == "incompatible"
    with pytest.raises(TypeError, match="must be bytes"):
        archiver.unpack("prompt.kvta")
    with pytest.raises(ValueError, match="vocabulary"):
        archiver.pack([300])
    with pytest.raises(ValueError, match="tokens or token_ids"):
        Archiver(model, "exact")
