"""The audit, in the transformers adapter. connector_cases.py has it in vLLM."""

import copy

import peft
import pytest
import torch
from support import prefill, prompt, series

from kvtrie.engine import audit
from kvtrie.transformers import connect

PROMPTS = [prompt(160, seed) for seed in range(4)]


def hits(node, writer, model, quality, profile):
    """The reader's hit lengths, and its series. The KV is of `writer`, and has the keys of `model`."""
    store = connect(node.address, model, quality, profile if quality != "exact" else None)
    for tokens in PROMPTS:
        assert store.put(tokens, prefill(writer, tokens), verify=False).tokens == len(tokens)
    lengths = [store.get(PROMPTS[hit % len(PROMPTS)]).tokens for hit in range(3 * audit.EVERY)]
    counts = [series(store.metrics(), f"kvtrie_client_{name}_total") for name in ("audits", "audit_mismatches")]
    return store, lengths, counts


@pytest.mark.parametrize("quality", audit.LIMITS)
def test_sound_hits_raise_no_alarm(node, model, profile, quality):
    _, lengths, counts = hits(node, model, model, quality, profile)
    assert (set(lengths), counts) == ({160 if quality == "exact" else 96}, [3, 0])


@pytest.mark.parametrize("quality", audit.LIMITS)
def test_kv_of_an_adapter_under_the_base_models_keys_stops_the_store(node, model, profile, quality, caplog):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).merge_and_unload().eval()
    store, lengths, counts = hits(node, adapted, model, quality, profile)
    assert (lengths.index(0), set(lengths[audit.EVERY :]), counts) == (audit.EVERY - 1, {0}, [1, 1])
    assert "kvtrie loads and stores no more KV, because stored KV differs" in caplog.text
    assert store.put(PROMPTS[0], prefill(model, PROMPTS[0])).reason == "mismatch"


def test_a_few_stray_tokens_and_rounding_are_no_mismatch_but_nan_is():
    computed = torch.randn(2, 32, 16, generator=torch.Generator().manual_seed(0))
    stray = computed.clone()
    stray[:, :5] *= -1
    assert audit.row_error([(stray, computed)], "exact") == 0
    narrow = computed.to(torch.float8_e5m2)
    assert audit.row_error([((computed * 1.02).to(narrow.dtype), narrow)], "exact") == 0
    assert audit.row_error([(computed * torch.nan, computed)], "low") > audit.LIMITS["low"]


def test_turbo_at_fewer_bits_than_its_quality_has_raises_no_alarm(node, model):
    store = connect(node.address, model, "high", codec="turbo", key_bits=2, value_bits=2)
    store.put(PROMPTS[0], prefill(model, PROMPTS[0]))
    assert {store.get(PROMPTS[0]).tokens for _ in range(audit.EVERY + 1)} == {96}
    assert series(store.metrics(), "kvtrie_client_audit_error_total") > audit.LIMITS["high"]
