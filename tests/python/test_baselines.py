"""Each baseline's defining property and byte count, on a small random model with made-up KV."""

import functools
import math

import pytest
import torch
from architectures import ARCHITECTURES
from support import prompt, relative_error, same_bits

from kvtrie.evaluation.baselines import BASELINES, FittedBaseline, commvq, gear, kvsharer, kvtc
from kvtrie.evaluation.baselines.base import rotated
from kvtrie.evaluation.baselines.kvtc_allocation import allocate, group_bits, quantise
from kvtrie.evaluation.expected_kv import measure_expected_kv
from kvtrie.evaluation.rows import NotApplicableError
from kvtrie.offline.runner import Runner, Sample

TOKENS, LAYERS, HEADS, DIM = 256, 3, 2, 24
WIDTH = LAYERS * 2 * HEADS * DIM
EXACT_ROW = 2 * WIDTH
WINDOWS = [prompt(TOKENS, seed) for seed in range(8)]


@pytest.fixture(scope="module")
def runner():
    return Runner(ARCHITECTURES["llama"].model())


def noise(seed, *shape):
    return torch.randn(shape or (TOKENS, WIDTH), generator=torch.Generator().manual_seed(seed))


def coded(name, runner, kv, fit_on=None):
    """Each row's result, by its name. `fit_on` makes a fitting window's KV from a seed."""
    kind = BASELINES[name]
    baseline = kind(runner, WINDOWS) if issubclass(kind, FittedBaseline) else kind(runner)
    if fit_on:
        for seed, window in enumerate(WINDOWS, 100):
            baseline.observe(Sample(window, fit_on(seed).bfloat16()))
        baseline.load(baseline.fit())
    sample = Sample(prompt(len(kv)), kv.bfloat16())
    results = dict(zip((row.name for row in kind.rows), baseline.code(sample, kind.rows), strict=True))
    assert same_bits(sample.rows, kv.bfloat16())
    return results


def test_fp8_halves_the_bytes_and_saturates(runner):
    kv = noise(0)
    kv[0, :3] = torch.tensor([1000, 1.06, 1.07])
    result = coded("fp8", runner, kv)["fp8"]
    assert result.kv[0, :3].tolist() == [448, 1, 1.125]
    assert result.bytes == TOKENS * WIDTH


def test_turboquant_pays_for_its_norms_and_exact_sinks(runner):
    result = coded("turboquant", runner, kv := noise(0))["TurboQuant, 3 bits"]
    assert same_bits(result.kv[:4], kv[:4].bfloat16())
    assert relative_error(result.kv[4:], kv[4:]) ** 2 == pytest.approx(0.0345, rel=0.15)
    assert result.bytes == 4 * EXACT_ROW + (TOKENS - 4) * (WIDTH * 3 / 8 + 2 * WIDTH / DIM)


def test_kivi_confines_a_loud_key_channel_and_a_loud_value_token(runner):
    kv = noise(0, 300, WIDTH)
    keys, values = runner.layers(kv)[0]
    keys[:, :, 0] *= 100
    values[:, 9] *= 100
    results = coded("kivi", runner, kv)
    got_keys, got_values = runner.layers(results["KIVI, 4 bits"].kv)[0]
    assert 0.05 < relative_error(got_keys[:, :256, 1:], keys[:, :256, 1:]) < 0.1
    assert 0.05 < relative_error(got_values[:, 10:172], values[:, 10:172]) < 0.1
    assert same_bits(got_keys[:, 256:], keys[:, 256:].bfloat16())
    assert same_bits(got_values[:, 172:], values[:, 172:].bfloat16())

    def a_head(key_tokens, value_tokens):
        levels, groups = (key_tokens + value_tokens) * DIM / 2, DIM * math.ceil(key_tokens / 32) + value_tokens
        return levels + 4 * groups + 2 * DIM * (600 - key_tokens - value_tokens)

    assert results["KIVI, 4 bits"].bytes == LAYERS * HEADS * a_head(256, 172)
    assert results["KIVI, no window, 4 bits"].bytes == LAYERS * HEADS * a_head(296, 296)


def test_gear_keeps_outliers_and_repairs_part_of_the_error(runner, monkeypatch):
    kv = noise(0, TOKENS + 5, WIDTH)
    kv[7, 3] = 500
    monkeypatch.setattr(gear, "_OUTLIER_SHARE", 0.05)  # So that a layer this narrow has one at each end.
    result = coded("gear", runner, kv)["GEAR, 4 bits"]
    assert result.kv[7, 3] == 500
    assert relative_error(result.kv[8:, 3], kv[8:, 3]) < 0.12

    # An error that is orthogonal to its four leading directions has lost their rank.
    error = (runner.planes(result.kv.float() - kv)[1])[0, :TOKENS]
    spectrum = torch.linalg.svdvals(error)
    assert spectrum[-4] < 0.2 * spectrum[-5]

    channels = HEADS * DIM
    levels, groups, outliers = 2 * TOKENS * channels / 2, channels + TOKENS, 2 * (channels + TOKENS)
    factors = 2 * HEADS * 4 * (TOKENS + DIM)
    assert result.bytes == LAYERS * (levels + 4 * groups + 4 * outliers + 2 * factors) + 5 * EXACT_ROW


def test_aqua_kv_pays_only_for_what_the_layer_before_does_not_tell(runner):
    def alike(seed):
        plain = noise(seed, TOKENS, WIDTH // LAYERS).repeat(1, LAYERS) + 0.1 * noise(seed + 1000)
        return rotated(runner, plain)

    related, unrelated = (coded("aqua-kv", runner, make(0), make)["AQUA-KV, 2 bits"] for make in (alike, noise))
    last = slice(-WIDTH // LAYERS, None)
    assert relative_error(unrelated.kv[4:, last], noise(0)[4:, last]) ** 2 == pytest.approx(0.11, rel=0.2)
    assert relative_error(related.kv[4:, last], alike(0)[4:, last]) ** 2 < 0.005
    assert related.bytes == 4 * EXACT_ROW + (TOKENS - 4) * (HEADS * DIM * (2 * 4 + 4 * 2) / 8 + 2 * 2 * LAYERS)


def test_kvsharer_shares_the_least_alike_layers_unless_the_output_changes(runner, monkeypatch):
    def apart(seed):
        return noise(seed) + torch.tensor([0.0, 9, -3]).repeat_interleave(WIDTH // LAYERS)

    monkeypatch.setattr(kvsharer, "_LEAST_SIMILARITY", -1)
    result = coded("kvsharer", runner, kv := noise(0), apart)["KVSharer, 25%"]
    first, second, _ = kv.bfloat16().chunk(LAYERS, dim=1)
    assert torch.equal(result.kv, torch.cat([first, second, second], dim=1))
    assert result.bytes == TOKENS * EXACT_ROW * 2 / 3

    monkeypatch.setattr(kvsharer, "_LEAST_SIMILARITY", 0.999)
    assert coded("kvsharer", runner, kv, apart)["KVSharer, 25%"].bytes == TOKENS * EXACT_ROW


def test_cachegen_is_finer_in_early_layers_and_costs_the_entropy_of_its_deltas(runner):
    def drifting(seed):
        levels = 4 * noise(seed + 1000, 26, WIDTH).repeat_interleave(10, dim=0)[: TOKENS - 4]
        return noise(seed) + torch.cat([torch.zeros(4, WIDTH), levels])

    results = coded("cachegen", runner, kv := drifting(0), drifting)
    result, follower = results["CacheGen, bins x1"], torch.arange(TOKENS - 4) % 10 > 0
    errors = (result.kv - kv)[4:]
    steps = [math.sqrt(2 * 0.9) * bins for bins in (0.5, 1, 1.5)]
    assert [float(x.std()) for x in errors[follower].chunk(3, 1)] == pytest.approx([x / 12**0.5 for x in steps], 0.05)
    assert errors[~follower].std() < 0.05

    delta_bits = sum(math.log2(2 * math.pi * math.e * (2 / step**2 + 1 / 12)) / 2 for step in steps) / 3
    anchors = 26 * (WIDTH * 8.3 / 8 + 2 * 2 * LAYERS)
    assert result.bytes == pytest.approx(4 * EXACT_ROW + anchors + 226 * WIDTH * delta_bits / 8, rel=0.05)
    assert len(results["CacheGen as released, level 2"].kv[9, -HEADS * DIM :].unique()) <= 15


def test_commvq_has_a_fixed_rate_and_gains_from_more_bits(runner):
    results = coded("commvq", runner, kv := noise(0), noise)
    wide, narrow = results["CommVQ, 2 bits"], results["CommVQ, 1 bit"]
    for bits, result in ((2, wide), (1, narrow)):
        assert result.bytes == 4 * EXACT_ROW + (TOKENS - 4) * (WIDTH * bits / 8 + 2 * 2 * LAYERS)
    for plane in (0, 1):
        errors = [relative_error(runner.planes(x.kv)[plane], runner.planes(kv)[plane]) ** 2 for x in (wide, narrow)]
        assert 1 / 16 < errors[0] < 0.25 < errors[1] < 0.5  # The lower limits are Shannon's.


def test_commvq_finds_sums_of_codewords_at_any_rotation():
    book = torch.view_as_complex(noise(0, 1, 64, 48, 2))
    first, second = torch.randint(64, (2, 1, 200), generator=torch.Generator().manual_seed(0))
    phases = torch.polar(torch.ones(48), noise(1, 48))
    turned = commvq._centres(book, first, second) * phases
    assert all(map(torch.equal, commvq._nearest(turned, book * phases), (first, second)))


def test_kvtc_finds_what_layers_share_behind_rope(runner):
    def shared(seed):
        return rotated(runner, 3 + noise(seed, TOKENS, 16) @ noise(1, 16, WIDTH))

    results = coded("kvtc", runner, kv := shared(0), shared)
    published, lean = results["KVTC as published, 16x"], results["KVTC, no window, 16x"]
    assert relative_error(results["KVTC, short window, 8x"].kv, kv) < 0.02 < relative_error(lean.kv, kv) < 0.06
    assert 0.5 < (lean.bytes - EXACT_ROW) / ((TOKENS - 1) * EXACT_ROW / 16) < 1
    exact = (published.kv == kv.bfloat16()).all(1)
    assert exact.tolist() == [True] * 4 + [False] * 124 + [True] * 128
    assert published.bytes - 132 * EXACT_ROW == pytest.approx((lean.bytes - EXACT_ROW) * 124 / 255, rel=0.05)


def test_kvtc_allots_bits_as_well_as_trying_everything():
    coefficients = noise(0, 200, 34) * 0.8 ** torch.arange(34.0)

    @functools.cache
    def gain(start, size, width):
        group = coefficients[:, start : start + size]
        return float(group.square().sum() - (quantise(group, width)[0] - group).square().sum())

    @functools.cache
    def best(start, bits):
        groups = [(size, width) for size in (1, 16) for width in (2, 4, 8) if start + size <= 34]
        tried = [gain(start, *x) + best(start + x[0], bits - group_bits(*x)) for x in groups if group_bits(*x) <= bits]
        return max([best(start + 1, bits), *tried]) if start < 34 else 0

    budgets = (20, 70, 140, 260)
    for budget, groups in zip(budgets, allocate(coefficients, budgets), strict=True):
        assert sum(group_bits(size, width) for _, size, width in groups) <= budget
        assert sum(gain(*group) for group in groups) == pytest.approx(best(0, budget), rel=1e-3)


def test_the_expected_kv_is_exact_for_a_model_that_is_sure_and_right():
    model = ARCHITECTURES["llama"].model()
    model.lm_head.weight.data *= 1000
    runner, tokens = Runner(model), prompt(4)
    with torch.no_grad():
        while len(tokens) < 32:
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert measure_expected_kv(runner, [tokens])["quartiles_of_share_left"][1] < 1e-3
    assert measure_expected_kv(runner, [prompt(32)])["quartiles_of_share_left"][1] > 0.5


def test_a_baseline_that_cannot_apply_says_why():
    latent, windowed = (Runner(ARCHITECTURES[name].model()) for name in ("deepseek-v3", "gemma-4"))
    for name, runner, reason in [("kivi", latent, "MLA"), ("kvtc", latent, "MLA"), ("kvsharer", windowed, "unequal")]:
        with pytest.raises(NotApplicableError, match=reason):
            coded(name, runner, noise(0))
    with pytest.raises(NotApplicableError, match="full attention"):
        measure_expected_kv(windowed, [prompt(32)])
    with pytest.raises(NotApplicableError, match="81,920 features"):
        kvtc.require_room(81_920, torch.device("cpu"))
