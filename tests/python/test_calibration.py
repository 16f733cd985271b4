"""`kvtrie calibrate` on a small random model."""

import json
import math
import subprocess

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import prompt
from transformers import AutoTokenizer

from kvtrie import _native
from kvtrie.calibration import gathering
from kvtrie.calibration.command import run
from kvtrie.calibration.grouping import group_layers, spans_of
from kvtrie.calibration.importance import Examples, train
from kvtrie.calibration.procedure import round_trip
from kvtrie.calibration.rounding import round_for_inputs, round_nearest, round_with_refinement
from kvtrie.calibration.scoring import Bound, Scorer
from kvtrie.calibration.search import find_step
from kvtrie.calibration.tables import frequencies_of
from kvtrie.node_process import PROGRAM
from kvtrie.offline.promises import PROMISES
from kvtrie.offline.runner import Runner, Sample, divergence
from kvtrie.offline.text import read_pieces, text_files
from kvtrie.offline.turboquant import quantise_rows, quantise_vectors
from kvtrie.offline.windows import WindowShape, draw_split
from kvtrie.transformers import connect
from kvtrie.transformers.layout import Layer, Rope


@pytest.fixture
def read(model_folder):
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    return lambda path: list(read_pieces(text_files(path), tokenizer))


@torch.no_grad()
def test_each_quality_keeps_its_promise_on_new_text(model, profile):
    runner = Runner(model)
    windows = [prompt(768, seed=100 + seed) for seed in range(16)]
    scorer = Scorer(runner, [Sample(tokens, runner.prefill(tokens[:640])) for tokens in windows])
    codec = _native.LocalCodec(runner.geometry, profile.read_bytes())
    for quality, (bits, cap) in PROMISES.items():
        ours = scorer(lambda sample, quality=quality: round_trip(runner, codec, quality, sample)[0], quality).mean(1)
        theirs = scorer(lambda sample, bits=bits: quantise_rows(runner, sample.rows, bits), "TurboQuant").mean(1)
        assert 0.3 < max((ours / theirs).max(), ours.max() / cap) < 1.05


def test_with_no_text_the_command_samples_its_own(model_folder, model, tmp_path):
    output = tmp_path / "sampled.kvprofile"
    command = [PROGRAM, "calibrate", model_folder, "--output", output, "--max-tokens", "10000"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert finished.stderr.index("Expect roughly") < finished.stderr.index("Sampling text: 100%")
    assert "medium" in finished.stdout
    with safe_open(output, "pt") as file:
        assert json.loads(file.metadata()["notes"])["held_out"]["high"]["ratio"] > 2
    connect("127.0.0.1:1", model, "high", output)


def test_too_little_text_is_refused_and_an_old_profile_survives(model_folder, tmp_path):
    text, output = tmp_path / "short.txt", tmp_path / "old.kvprofile"
    text.write_text("w1 w2 w3 " * 1000)
    output.write_text("old")
    command = [PROGRAM, "calibrate", model_folder, "--text", text, "--output", output]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 1
    assert "too little calibration text: the text fills 3 windows of 768 tokens" in finished.stderr
    assert "Traceback" not in finished.stderr
    assert output.read_text() == "old"


def test_other_bad_arguments_name_their_cause(model_folder, text_file, tmp_path):
    good = {"name": str(model_folder), "text": text_file, "output": tmp_path / "p", "device": None, "max_tokens": None}
    for change, cause in [
        ({"name": str(tmp_path)}, "cannot load the model"),
        ({"text": tmp_path / "absent.txt"}, "does not exist"),
        ({"text": tmp_path}, "holds no .txt or .jsonl"),
        ({"text": model_folder / "config.json"}, "is not a .txt or .jsonl"),
        ({"output": tmp_path / "absent" / "p"}, "cannot write the profile"),
        ({"device": "abacus"}, "device abacus"),
        ({"max_tokens": 100}, "too little calibration text: --max-tokens"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(**good | change)
    assert not list(tmp_path.iterdir())


def test_text_as_people_save_it_reads_the_same(read, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.TXT").write_bytes("\ufeffone\r\ntwó\r\n\r\n".encode())
    (tmp_path / "._a.txt").write_bytes(b"\xff\x00")
    (tmp_path / "ignored.md").write_text("no")
    chat = [{"Role": "User", "content": [{"type": "text", "text": "hi"}]}, {"role": "assistant", "content": None}]
    lines = ['\ufeff{"Text": "a\u2028b"}', "", "  ", json.dumps({"messages": chat}), '{"text": ""}']
    (tmp_path / "deep" / "b.Jsonl").write_bytes("\r\n".join(lines).encode())
    assert read(tmp_path) == ["one\ntwó", "a\u2028b", "user: hi\nassistant:"]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b'{"text": "a"}\n\n{"text": ', "line 3: it is not JSON"),
        (b'{"body": "a"}', 'line 1: it needs a "text" string or a "messages" list'),
        (b'["a"]', "line 1: it needs"),
        (b'{"messages": ["a"]}', "line 1: each message needs"),
        (b'{"text": "a", "TEXT": "b"}', "more than one spelling"),
        (b'{"text": "\\ud800"}', "line 1: .*surrogates"),
        ('{"text": "a"}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_line_is_named(read, tmp_path, contents, cause):
    (tmp_path / "text.jsonl").write_bytes(contents)
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / "text.jsonl")


def test_a_long_text_is_sampled_evenly_with_nothing_held_out_fitted():
    split = draw_split(([index] for index in range(100_000)), WindowShape(8, 2), 2000)
    drawn = [window[0] for window in split.fitting + split.held_out]
    assert (len(set(drawn)), len(split.held_out)) == (200, 32)
    assert 40_000 < sum(drawn) / len(drawn) < 60_000


@pytest.mark.parametrize(("bits", "error"), [(2, 0.1175), (3, 0.0345), (4, 0.0095)])
def test_the_yardstick_has_the_gaussian_error(bits, error):
    vectors = torch.randn(400, 512, generator=torch.Generator().manual_seed(1))
    assert float((quantise_vectors(vectors, bits) - vectors).square().mean()) == pytest.approx(error, rel=0.04)


def test_the_search_returns_only_a_step_that_it_saw_pass():
    for first in (0.01, 1.0, 30.0):
        assert 0.92 <= find_step(first, lambda step: step**1.2, 32) ** 1.2 <= 1
    assert 0.85 <= find_step(2.9, lambda step: step**8, 32) ** 8 <= 1
    assert find_step(1.0, lambda step: 1.02 if step > 0.1 else 0.5, 32) <= 0.1
    assert find_step(1.0, lambda step: 1.1 + step, 32) is None


def test_a_prediction_of_nan_keeps_no_promise():
    reference = torch.tensor([[0.5, 0.5, 0.0]] * 2).log()
    assert divergence(reference, reference) == 0
    assert divergence(reference, torch.stack([reference[0], torch.full((3,), math.nan)])) == math.inf

    def strain_at(step):
        scores = torch.full((2, 32), step)
        scores[0, 0] = math.inf if step > 1.5 else step
        return Bound(torch.ones(2, 32), cap=10).strain(scores)

    assert strain_at(2.0) == math.inf
    assert 0.85 <= find_step(20.0, strain_at, 32) <= 1
    assert find_step(1.0, lambda _: math.inf, 32) is None
    with pytest.raises(ValueError, match="predicts NaN"):
        Bound(torch.full((2, 4), math.inf), cap=10)


def test_noisy_scores_must_stay_further_below_the_bound():
    bound = Bound(torch.ones(2, 4), cap=10)
    assert bound.strain(torch.full((2, 4), 0.9)) == pytest.approx(0.9)
    assert bound.strain(torch.tensor([[0.6, 1.2, 0.7, 1.1], [0.5] * 4])) == pytest.approx(
        0.9 + 2.353 * 0.1472, rel=0.01
    )
    assert bound.strain(torch.tensor([[0.1] * 4, [1.5] * 4])) == pytest.approx(1.5)
    assert Bound(torch.ones(2, 4), cap=0.45).strain(torch.tensor([[0.1] * 4, [0.9] * 4])) == pytest.approx(2)


def test_tables_fill_their_slots_whatever_the_counts():
    counts = torch.zeros(_native.TABLES, _native.LETTERS)
    counts[0, _native.ZERO_LETTER], counts[1], counts[2, 5] = 1e9, 1e6, 1e4
    tables = frequencies_of(counts)
    assert tables.sum(1).tolist() == [_native.SLOTS] * _native.TABLES
    assert tables[:, _native.ESCAPE_LETTER].min() == 1
    assert tables[0, _native.ZERO_LETTER] == _native.SLOTS - 1


def test_rounding_for_correlated_inputs_or_with_refinement_leaves_less_error():
    torch.manual_seed(0)
    matrix = torch.randn(200, 50)
    inputs = torch.randn(2000, 5) @ torch.randn(5, 200) + 0.1 * torch.randn(2000, 200)
    plain, shaped = round_nearest(matrix), round_for_inputs(matrix, inputs.T.cov())
    assert (inputs @ (shaped.real() - matrix)).norm() < 0.3 * (inputs @ (plain.real() - matrix)).norm()

    refinement, rows = round_with_refinement(matrix, 200).real().split([32, 200])
    assert (rows[:32] + refinement / 32 - matrix[:32]).norm() < 0.05 * (plain.real() - matrix)[:32].norm()


def test_layers_are_grouped_by_width_and_windowed_ones_begin_a_span():
    widths = (5000, 2000, 2000, 97, 3999, 4000, 100)
    layers = [Layer(1, width, 0, Rope()) for width in widths] + [Layer(1, 100, 0, Rope(), window=8)]
    groups = group_layers(layers, active_parameters=10**9)
    assert [(x.layers.stop, x.columns.stop, list(x.earlier)) for x in groups] == [
        (1, 5000, []),
        (3, 9000, [0]),
        (5, 13096, [0, 1]),
        (6, 17096, []),
        (7, 17196, [3]),
        (8, 17296, []),
    ]
    assert spans_of(groups) == [range(3), range(3, 5), range(5, 6)]
    assert len(group_layers(layers, active_parameters=10**6)) == 8


@pytest.mark.parametrize(("octaves", "learnt"), [(2, (1.1, 2)), (0, (-0.1, 0.1))])
def test_importance_follows_what_predicts_the_cost_and_not_noise(octaves, learnt):
    torch.manual_seed(0)
    survey = torch.randn(32, 200, 5)
    window, position = torch.cartesian_prod(torch.arange(32), torch.arange(1, 200)).T
    costs = 2 ** (octaves * survey[window, position, 2:3]) * torch.randn(len(window), 1).square()
    network = train(Examples(window, position, 199 - position, costs, torch.zeros(32, 200, 3), [survey]))
    (group,), inputs = network.groups, torch.randn(2000, 4)
    predicted = (inputs @ group.columns + group.bias + 7 * network.position).relu() @ group.output
    assert learnt[0] < float(torch.stack([predicted, inputs[:, 2]]).cov()[0, 1]) < learnt[1]


def test_an_interrupted_calibration_carries_on_to_the_same_profile(
    model_folder, text_file, profile, tmp_path, monkeypatch
):
    prefill, prefills = Runner.prefill, []

    def interrupted(runner, tokens):
        prefills.append(len(tokens))
        if prefills.count(768) == 30 and len(tokens) == 768:
            raise KeyboardInterrupt
        return prefill(runner, tokens)

    monkeypatch.setattr(Runner, "prefill", interrupted)
    monkeypatch.setattr(gathering, "_SECONDS_BETWEEN_SAVES", 0)
    arguments = str(model_folder), text_file, tmp_path / "resumed.kvprofile", "cpu", None
    with pytest.raises(KeyboardInterrupt):
        run(*arguments)
    run(*arguments)
    assert prefills.count(768) == 39 + 1
    resumed, whole = load_file(arguments[2]), load_file(profile)
    assert all(torch.equal(resumed[name], tensor) for name, tensor in whole.items())
