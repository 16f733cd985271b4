import math

import pytest
import torch
from support import prefill, prompt, relative_error, series, values

from kvtrie.engine.settings import Settings
from kvtrie.transformers import SharedRun, connect, information

ORIGINAL = prompt(600)
EDITED = prompt(9, seed=1) + ORIGINAL[5:400] + ORIGINAL[410:]


def test_an_edited_prompt_takes_fewer_bytes_at_about_the_same_error(model, profile, node):
    writer = connect(node.address, model, "high", profile, near_duplicates=True)
    reader = connect(node.address, model, "high")
    base = writer.put(ORIGINAL, prefill(model, ORIGINAL))
    edited = [*ORIGINAL[:5], 7, 8, *ORIGINAL[6:]]  # A random model does not forget a larger edit.
    cache = prefill(model, edited)
    sent, alone = writer.put(edited, cache), writer.put(edited, cache, salt="apart")
    assert sent.bytes < 0.6 * alone.bytes
    assert series(writer.metrics(), "kvtrie_client_residual_frames_total") > 0

    hit, hit_alone = reader.get(edited), reader.get(edited, salt="apart")
    assert hit.tokens == 544
    assert hit.bytes > sent.bytes + base.bytes / 2
    errors = [relative_error(values(x.cache), values(cache, 544)) for x in (hit, hit_alone)]
    assert errors[0] < 1.15 * errors[1]


def test_nearest_weighs_shared_text_by_the_models_own_probabilities(model, node, monkeypatch, caplog):
    monkeypatch.setattr(information, "_TOKENS_AT_ONCE", 250)
    store = connect(node.address, model, near_duplicates=True)
    assert "saves bytes only with the codec predictive" in caplog.text
    for stored in (ORIGINAL, EDITED[:70] + prompt(20, seed=2)):
        store.put(stored, prefill(model, stored))
    with torch.no_grad():
        logits = model(torch.tensor([EDITED[:-1]])).logits[0]
    log_probs = [-math.log(300), *logits.log_softmax(-1)[range(len(EDITED) - 1), EDITED[1:]].tolist()]

    for nearness in (store.nearest(EDITED), store.nearest(EDITED, log_probs=log_probs)):
        assert nearness.reason == "ok"
        assert nearness.bits == pytest.approx(-sum(log_probs) / math.log(2), rel=1e-4)
        (prefix,) = nearness.prefixes
        assert (prefix.tokens, prefix.bits) == (64, pytest.approx(-sum(log_probs[:64]) / math.log(2), rel=1e-4))
        nearest, other = nearness.near_duplicates
        assert nearest.runs == (SharedRun(9, 5, 395), SharedRun(404, 410, 190))
        assert nearest.bits == pytest.approx(-sum(log_probs[9:]) / math.log(2), rel=1e-4)
        assert other.runs == (SharedRun(0, 0, 70),)
    assert [x.tokens for x in store.nearest(EDITED, log_probs="estimate", count=1).near_duplicates] == [585]
    for tokens, salt in ((EDITED, "apart"), ([], None)):
        nearness = store.nearest(tokens, salt=salt)
        assert nearness.prefixes == nearness.near_duplicates == ()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"count": 0}, "from 1 to 1024"),
        ({"log_probs": "guess"}, "estimate"),
        ({"log_probs": []}, "3 tokens, but there are 0"),
        ({"log_probs": [-1, 0.5, -1]}, "at most 1"),
        ({"log_probs": [-1, math.nan, -1]}, "above 0"),
    ],
)
def test_nearest_refuses_wrong_arguments(model, node, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        connect(node.address, model).nearest([1, 2, 3], **arguments)


def test_the_option_is_true_or_false(model, node):
    assert Settings.parse({"address": "a:1", "near_duplicates": True}).near_duplicates
    with pytest.raises(ValueError, match="true or false"):
        Settings.parse({"address": "a:1", "near_duplicates": "yes"})
    with pytest.raises(TypeError, match="True or False"):
        connect(node.address, model, near_duplicates="no")
