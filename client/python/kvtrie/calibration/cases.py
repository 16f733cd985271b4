"""The prompts on which calibration tries a step, and what the model is asked after each."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvtrie import _native
from kvtrie.offline.questions import Quiz
from kvtrie.offline.readings import Reading, continuation, plant_codes, quotations
from kvtrie.offline.runner import Sample
from kvtrie.offline.windows import WindowShape, joined

# The kinds of reading. Each has a bound of its own.
TEXT, CUT_TEXT, QUOTATIONS, CODES, QUESTIONS = "text", "text after a cut hit", "quotations", "codes", "questions"
LONG_TEXT, LONG_QUOTATIONS = LONG = "text after a long hit", "quotations from a long hit"
CONTINUATIONS = (TEXT, CUT_TEXT)

LONG_TOKENS = 4096
_MOST_LONG_PROMPTS = 6


@dataclass(frozen=True)
class Case:
    sample: Sample
    readings: list[tuple[str, Reading]]


@dataclass(frozen=True)
class CaseMaker:
    tokenizer: Any
    shape: WindowShape
    recomputes: bool
    prefill: Callable[[list[int]], torch.Tensor]

    def of_windows(self, windows: Iterable[list[int]]) -> list[Case]:
        """Every other one has codes planted in it."""
        generator, shape, cases = random.Random(0), self.shape, []
        for index, window in enumerate(windows):
            prefix = window[: shape.prefix]
            codes = plant_codes(prefix, self.tokenizer, generator) if index % 2 else None
            tokens = prefix + window[shape.prefix :]
            # A reader that recomputes loses nothing by a cut, so its two kinds of hit are one.
            readings = [
                (TEXT, continuation(tokens, shape.prefix, shape.continuation)),
                (TEXT if self.recomputes else CUT_TEXT, continuation(tokens, shape.cut(generator), shape.continuation)),
                (QUOTATIONS, self._quotations(tokens, shape.cut(generator) if index % 2 else shape.prefix, generator)),
            ]
            cases.append(Case(Sample(tokens, self.prefill(prefix)), readings + ([(CODES, codes)] if codes else [])))
        return cases

    def of_long_prompts(self, windows: Sequence[list[int]], context: int | None) -> list[Case]:
        """Windows joined end to end, each time from another. There are none if the model's context holds too few."""
        generator, following = random.Random(1), self.shape.continuation
        length = min(LONG_TOKENS, (context or LONG_TOKENS + following) - following)
        length = min(length, len(windows) * (self.shape.tokens - 1) - following)
        length -= length % _native.LINK_TOKENS
        if length < 2 * self.shape.prefix:
            return []
        cases = []
        count = min(_MOST_LONG_PROMPTS, len(windows) // 2)
        for first in (index * len(windows) // count for index in range(count)):
            tokens = joined([*windows[first:], *windows[:first]], self.tokenizer, length + following)[0]
            hits = (length, length * 7 // 8, length * 3 // 4)
            readings = [(LONG_TEXT, continuation(tokens, hit, following)) for hit in hits]
            readings += [(LONG_QUOTATIONS, self._quotations(tokens, hit, generator)) for hit in hits[:2]]
            cases.append(Case(Sample(tokens, self.prefill(tokens[:length])), readings))
        return cases

    def of_quizzes(self, quizzes: Sequence[Quiz]) -> list[Case]:
        return [Case(Sample(x.prompt, self.prefill(x.prompt)), [(QUESTIONS, x.reading)]) for x in quizzes]

    def _quotations(self, tokens: list[int], hit: int, generator: random.Random) -> Reading:
        return quotations(tokens, hit, self.shape.continuation, self.tokenizer, generator)
