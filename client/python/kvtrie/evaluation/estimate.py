"""The time and memory that an evaluation should take."""

import contextlib

from kvtrie import _native
from kvtrie.evaluation import expected_kv
from kvtrie.evaluation.baselines import Kvtc, kvtc
from kvtrie.evaluation.request import EXPECTED_KV, Request
from kvtrie.evaluation.rows import ORIGINAL, NotApplicableError, Row
from kvtrie.evaluation.selection import Selection
from kvtrie.evaluation.trials import MAX_LONG_PROMPTS
from kvtrie.offline.cost import Estimate, ModelSize, seconds_for
from kvtrie.offline.loading import Placement
from kvtrie.offline.promises import CAPS
from kvtrie.offline.windows import WindowShape

# Coding is bound by memory, not by arithmetic. Ours always runs on the CPU, and the baselines on the model's device.
_SECONDS_A_VALUE = {"cpu": 1.2e-8, "cuda": 3e-10}

# A pass over few tokens waits for the weights to be read, which takes as long as multiplying this many tokens.
_TOKENS_A_PASS = {"cpu": 32, "cuda": 256}

_QUESTION_TOKENS = 64
_QUESTIONS_A_PROMPT = 5
_FITTING_PASSES = 150  # Fitting costs about as much as coding this many prompts.
_COPIES_OF_LOGITS = 8
_BYTES_A_VALUE = 24  # The KV, a coded copy, the model's cache, and temporaries in float32.
_FITTED_BYTES_A_CHANNEL = 48 << 10  # Tables, codebooks and the tokens drawn to fit them.


def estimate(
    request: Request, selection: Selection, size: ModelSize, shape: WindowShape, placement: Placement, rate: float
) -> Estimate:
    """For a run from the start, at `rate` floating-point operations a second."""
    device = "cpu" if placement.device.type == "cpu" else "cuda"
    baselines = [baseline for baseline in selection.baselines if baseline is not Kvtc or _kvtc_fits(size, placement)]
    rows = [ORIGINAL, *selection.codecs, *(row for baseline in baselines for row in selection.baselines[baseline])]
    waiting = size.parameters / size.active_parameters * _TOKENS_A_PASS[device]

    def forward(tokens: int, context: int = 0, logits: int = 0) -> float:
        flops = size.forward_flops(tokens, context=context, logits=logits)
        return seconds_for(max(flops, 2 * size.active_parameters * waiting), rate)

    def prompt(length: int, read: int, scored: list[Row], cut: bool = False) -> float:
        passes = sum(((row.quality != "exact") + (cut and row.quality in CAPS)) * (2 - row.ours) for row in scored)
        coding = sum(_SECONDS_A_VALUE["cpu" if row.ours else device] for row in scored if row != ORIGINAL)
        return (
            forward(length)
            + passes * forward(read + _native.RECOMPUTED_TOKENS, length, read)
            + coding * length * size.kv_width
        )

    document = prompt(shape.prefix, shape.continuation, rows, cut=True) + prompt(shape.prefix, _QUESTION_TOKENS, rows)
    if request.kv_dtype:
        document += forward(shape.prefix) + forward(shape.continuation, shape.prefix, shape.continuation)
    seconds = request.documents * document
    if request.questions:
        seconds += request.question_count / _QUESTIONS_A_PROMPT * prompt(shape.prefix, shape.continuation, rows)
    for length in set(selection.lengths) - {shape.prefix}:
        prompts = request.documents if length < shape.prefix else MAX_LONG_PROMPTS
        seconds += prompts * prompt(length, shape.continuation, list(filter(selection.at_other_lengths, rows)))
    if not request.text:
        seconds += shape.tokens // 2 * forward(2 * request.documents, shape.tokens // 4, 2 * request.documents)
    if EXPECTED_KV in request.baselines:
        seconds += min(request.documents, expected_kv.PROMPTS) * 2 * forward(shape.tokens)

    memory = _COPIES_OF_LOGITS * 4 * shape.continuation * size.vocabulary
    memory += _BYTES_A_VALUE * max([shape.tokens, *selection.lengths]) * size.kv_width
    memory += 3 * request.profile.stat().st_size if request.profile else 0
    if selection.needs_fitting:
        seconds += request.baseline_tokens / shape.tokens * forward(shape.tokens)
        seconds += _FITTING_PASSES * shape.prefix * size.kv_width * _SECONDS_A_VALUE[device]
        memory += _FITTED_BYTES_A_CHANNEL * size.kv_width
    if Kvtc in baselines:
        features = size.kv_width // 2
        products = request.baseline_tokens + 10 * features + 16 * request.documents * shape.prefix
        seconds += seconds_for(2 * features**2 * products, rate)  # Covariances, their eigenvectors, and transforms.
        memory += kvtc.fitting_bytes(features)
    return Estimate(seconds, size.weight_bytes(placement), memory)


def _kvtc_fits(size: ModelSize, placement: Placement) -> bool:
    with contextlib.suppress(NotApplicableError):
        kvtc.require_room(size.kv_width // 2, placement.device)
        return True
    return False
