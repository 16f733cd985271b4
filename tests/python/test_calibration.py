"""`kvtrie calibrate` on a small random model."""

import json
import math
import random
import statistics
import subprocess

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import prompt
from transformers import AutoTokenizer

from kvtrie import _native
from kvtrie.calibration import gathering
from kvtrie.calibration.cases import CODES, LONG_TEXT, QUOTATIONS, TEXT, CaseMaker
from kvtrie.calibration.command import run
from kvtrie.calibration.grouping import group_layers, spans_of
from kvtrie.calibration.importance import Examples, train
from kvtrie.calibration.procedure import round_trip
from kvtrie.calibration.rounding import round_for_inputs, round_nearest, round_with_refinement
from kvtrie.calibration.scoring import Bound, Scorer
from kvtrie.calibration.search import Trial, find_step
from kvtrie.calibration.tables import frequencies_of
from kvtrie.node_process import PROGRAM
from kvtrie.offline.promises import PROMISES
from kvtrie.offline.runner import Runner, divergence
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
def test_each_quality_keeps_its_promise_on_new_text(model, model_folder, profile):
    runner = Runner(model)
    maker = CaseMaker(AutoTokenizer.from_pretrained(model_folder), WindowShape(640, 128), True, runner.prefill)
    scorer = Scorer(runner, maker.of_windows(prompt(768, seed=100 + seed) for seed in range(16)))
    codec = _native.LocalCodec(runner.geometry, profile.read_bytes())
    for quality, (bits, cap) in PROMISES.items():
        ours = scorer(lambda sample, quality=quality: round_trip(runner, codec, quality, sample)[0], quality, True)
        theirs = scorer(lambda sample, bits=bits: quantise_rows(runner, sample.rows, bits), "TurboQuant", False)
        shares = [sum(ours[kind]) / sum(theirs[kind]) for kind in (TEXT, QUOTATIONS)]
        assert 0.3 < max(*shares, statistics.fmean(ours[TEXT]) / cap) < 1.05


def test_every_held_out_window_also_lies_in_a_long_prompt(model_folder):
    maker = CaseMaker(AutoTokenizer.from_pretrained(model_folder), WindowShape(1024, 128), True, torch.tensor)
    windows = [prompt(1152, seed) for seed in range(8)]
    cases = maker.of_long_prompts(windows, context=None)
    assert [case.sample.tokens[:1152] for case in cases] == windows[::2]
    assert {len(case.sample.rows) for case in cases} == {4096}
    assert len(maker.of_long_prompts(windows, context=3000)[0].sample.rows) == 2864
    assert maker.of_long_prompts(windows, context=1500) == []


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
        ({"output": None}, "say where the profile goes"),
        ({"publish": "127.0.0.1:1"}, "cannot publish at 127.0.0.1:1"),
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
    assert (len(set(drawn)), len(split.held_out)) == (200, 24)
    assert 40_000 < sum(drawn) / len(drawn) < 60_000


@pytest.mark.parametrize(("bits", "error"), [(2, 0.1175), (3, 0.0345), (4, 0.0095)])
def test_the_yardstick_has_the_gaussian_error(bits, error):
    vectors = torch.randn(400, 512, generator=torch.Generator().manual_seed(1))
    assert float((quantise_vectors(vectors, bits) - vectors).square().mean()) == pytest.approx(error, rel=0.04)


def test_the_search_gives_one_step_wherever_it_begins():
    steps = [find_step(first, lambda step: Trial((step / 0.9) ** 1.2)) for first in (0.01, 1.0, 30.0)]
    assert steps == pytest.approx([0.9 * 0.99 ** (1 / 1.2)] * 3)
    assert find_step(2.9, lambda step: Trial(step**8)) == pytest.approx(1)
    assert find_step(1.0, lambda step: Trial(1.1 + step)) is None


@pytest.mark.parametrize("seed", range(20))
def test_the_search_gives_only_a_step_that_it_tried_and_that_passed(seed):
    generator, trials = random.Random(seed), {}

    def try_step(step):
        trials[step] = Trial(step * generator.uniform(0.7, 1.4), keeps_codes=generator.random() < 0.8)
        return trials[step]

    assert trials[find_step(generator.uniform(0.1, 10), try_step)].passes
    assert find_step(1.0, lambda step: Trial(1.02 if step > 0.1 else 0.5)) <= 0.1


def test_a_small_change_of_the_scores_moves_the_step_a_little():
    finer, coarser = (find_step(1.0, lambda step, x=x: Trial(x * step**1.4)) for x in (1.01, 0.99))
    assert 1 < coarser / finer < 1.03


def test_a_step_that_loses_codes_fails_whatever_its_kl():
    assert 0.575 < find_step(1.0, lambda step: Trial(step / 10, keeps_codes=step < 0.6)) < 0.6
    bound = Bound({TEXT: [1.0], CODES: [1.0, 3.0]}, cap=10)
    assert [bound.keeps_codes({CODES: [2.0, loss]}) for loss in (2.1, 2.3)] == [True, False]
    assert Bound(bound.turboquant, cap=10, original_code_loss=4.2).keeps_codes({CODES: [2.0, 2.3]})


def test_a_prediction_of_nan_keeps_no_promise():
    reference = torch.tensor([[0.5, 0.5, 0.0]] * 2).log()
    assert divergence(reference, reference) == 0
    assert divergence(reference, torch.stack([reference[0], torch.full((3,), math.nan)])) == math.inf

    def trial_at(step):
        scores = {TEXT: [math.inf if step > 1.2 else step, *[step] * 31]}
        return Trial(Bound({TEXT: [1.0] * 32}, cap=10).strain(scores))

    assert trial_at(2.0).strain == math.inf
    assert find_step(20.0, trial_at) == 1
    assert find_step(1.0, lambda _: Trial(math.inf)) is None
    with pytest.raises(ValueError, match="predicts NaN"):
        Bound({TEXT: [math.inf] * 4}, cap=10)


def test_the_worst_kind_of_reading_counts_and_noisy_scores_must_stay_further_below():
    ones, low = ({kind: [score] * 4 for kind in (TEXT, QUOTATIONS, LONG_TEXT)} for score in (1.0, 0.1))
    bound = Bound(ones, cap=10)
    for kind in ones:
        assert bound.strain(low | {kind: [1.5] * 4}) == pytest.approx(1.5)
    assert bound.strain(low | {TEXT: [0.6, 1.2, 0.7, 1.1]}) == pytest.approx(0.9 + 1.638 * 0.1472, rel=0.01)
    assert bound.strain(low | {LONG_TEXT: [0.6, 1.2, 0.7, 1.1]}) == pytest.approx(0.9 + 0.1)
    assert bound.strain(low | {LONG_TEXT: [0.87, 0.93, 0.88, 0.92]}) == pytest.approx(0.9 + 1.638 * 0.01472, rel=0.001)
    assert Bound(ones, cap=0.45).strain(low | {TEXT: [0.9] * 4}) == pytest.approx(2)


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
    groups = group_layers(layers)
    assert [(x.layers.stop, x.columns.stop, list(x.earlier)) for x in groups] == [
        (1, 5000, []),
        (3, 9000, [0]),
        (5, 13096, [0, 1]),
        (6, 17096, []),
        (7, 17196, [3]),
        (8, 17296, []),
    ]
    assert spans_of(groups) == [range(3), range(3, 5), range(5, 6)]


@pytest.mark.parametrize(("octaves", "learnt"), [(2, (1.1, 2)), (0, (-0.1, 0.1))])
def test_importance_follows_what_predicts_the_cost_and_not_noise(octaves, learnt):
    torch.manual_seed(0)
    survey = torch.randn(32, 200, 5)
    window, position = torch.cartesian_prod(torch.arange(32), torch.arange(1, 200)).T
    costs = 2 ** (octaves * survey[window, position, 2:3]) * torch.randn(len(window), 1).square()
    network = train(Examples(window, position, 199 - position, costs, torch.zeros(32, 200, 3), [survey]), True)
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
