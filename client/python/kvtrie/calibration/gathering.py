"""The pass over the calibration text, which can stop and carry on."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from kvtrie.calibration.grouping import Group
from kvtrie.calibration.moments import Moments
from kvtrie.calibration.sensitivity import Sensitivity
from kvtrie.offline.runner import STORED_DTYPE, Runner
from kvtrie.offline.windows import Split, WindowShape
from kvtrie.offline.work import Stage, Work

_SECONDS_BETWEEN_SAVES = 180

_WANTED_CONTINUATIONS = 128
_MOST_ROUNDS = 2

# The tokens that get a row of their own in the predictor.
MOST_FREQUENT = 2048
_LEAST_COUNT = 3

# The probed windows' KV is needed twice. It waits on disk up to this size, and the rest is computed again.
KEPT_BYTES = 8 << 30


class Prefills:
    """The KV of the windows that are fitted on."""

    def __init__(self, runner: Runner, shape: WindowShape, split: Split, work: Work) -> None:
        self._runner, self._windows, self._work = runner, split.fitting, work
        self._kept = min(split.probed, KEPT_BYTES // (shape.tokens * runner.layout.width * STORED_DTYPE.itemsize))

    def __getitem__(self, window: int) -> torch.Tensor:
        tokens = self._windows[window]
        rows = kept_prefill(self._runner, self._work, tokens) if window < self._kept else self._runner.prefill(tokens)
        return rows.to(self._runner.model.device)


def kept_prefill(runner: Runner, work: Work, tokens: list[int]) -> torch.Tensor:
    """On the CPU."""
    return work.stage("kv", tokens).tensors(lambda: {"rows": runner.prefill(tokens).cpu()})["rows"]


def probe_rounds(probed: int) -> int:
    """The ratio follows the number of probes more than the amount of text, so few windows are each probed more."""
    return min(max(_WANTED_CONTINUATIONS // probed, 1), _MOST_ROUNDS)


def embed(runner: Runner, tokens: torch.Tensor) -> torch.Tensor:
    """Normalised, as models do before they use an embedding."""
    rows = runner.model.get_input_embeddings()(tokens.to(runner.model.device)).float()
    return torch.nn.functional.rms_norm(rows, rows.shape[1:], eps=1e-12).to(runner.model.device)


def gather(
    runner: Runner,
    tokenizer: Any,
    groups: Sequence[Group],
    shape: WindowShape,
    split: Split,
    prefills: Prefills,
    stage: Stage,
) -> tuple[Moments, Sensitivity]:
    counts = Counter(token for window in split.fitting for token in window[1:]).most_common(MOST_FREQUENT)
    frequent = torch.tensor([token for token, count in counts if count >= _LEAST_COUNT], dtype=torch.long)
    moments = Moments(groups, runner.model.get_input_embeddings().weight.shape[1], frequent.to(runner.model.device))
    sensitivity = Sensitivity(runner, tokenizer, shape, groups)
    for name, tensor in (stage.read_tensors() or {}).items():
        sums = moments.sums if name in moments.sums else sensitivity.sums
        sums[name] = tensor.to(sums[name].device) if name in sums else tensor

    done, total = moments.count // (shape.tokens - 1), len(split.fitting)
    last_save = time.monotonic()
    for window in tqdm(range(done, total), "Gathering statistics", total, initial=done, unit="window"):
        tokens, rows = split.fitting[window], prefills[window]
        ids = torch.tensor(tokens[1:])
        moments.add(ids, embed(runner, ids), runner.unrotated(rows)[1:])
        if window < split.probed:
            sensitivity.add(window, tokens, rows, probe_rounds(split.probed))
        if window + 1 == total or time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES:
            stage.write_tensors(moments.sums | sensitivity.sums)
            last_save = time.monotonic()
    return moments, sensitivity
