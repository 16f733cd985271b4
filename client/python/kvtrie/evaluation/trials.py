"""Turns documents into what the model is asked: to read on after a hit, and to recall planted codes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvtrie import _native
from kvtrie.evaluation.documents import Document
from kvtrie.evaluation.rows import NotApplicableError
from kvtrie.offline.readings import Reading, plant_codes
from kvtrie.offline.windows import WindowShape, joined

MAX_LONG_PROMPTS = 3


@dataclass(frozen=True)
class Planted:
    prefix: list[int]
    codes: Reading


@dataclass(frozen=True)
class Trial:
    tokens: list[int]
    prefix: int  # How many of them go through the codec.
    cut: int | None = None  # Where a second hit ends early.
    planted: Planted | None = None


def document_trials(documents: Sequence[Document], tokenizer: Any, shape: WindowShape) -> list[Trial]:
    """The codes lie in a second copy of each prefix."""
    codes, cuts = random.Random(0), random.Random(1)
    return [
        Trial(x.tokens, shape.prefix, _cut(shape.prefix, cuts), _planted(x.tokens[: shape.prefix], tokenizer, codes))
        for x in documents
    ]


def length_trials(
    documents: Sequence[Document], long_ones: Sequence[Document], tokenizer: Any, shape: WindowShape, length: int
) -> list[Trial]:
    """The start of every document. For a longer length, a few `long_ones` or else documents joined end to end.

    A long prompt is dear to prefill, so its codes lie in the prompt itself.
    """
    needed = length + shape.continuation
    if needed <= shape.tokens:
        return [Trial(document.tokens[:needed], length) for document in documents]
    prompts = [x.tokens for x in long_ones] or joined((x.tokens for x in documents), tokenizer, needed)
    if not prompts:
        held = sum(len(document.tokens) for document in documents)
        raise NotApplicableError(f"the documents hold {held:,} tokens in all, and it needs {needed:,}")
    generator, trials = random.Random(2), []
    for tokens in prompts[:MAX_LONG_PROMPTS]:
        planted = _planted(tokens[:length], tokenizer, generator)
        prefix = planted.prefix if planted else tokens[:length]
        trials.append(Trial(prefix + tokens[length:], length, _cut(length, generator), planted))
    return trials


def _cut(prefix: int, generator: random.Random) -> int:
    """At a link. Where there is room, it leaves a lossy reader something to load."""
    links = prefix // _native.LINK_TOKENS
    least = min(_native.RECOMPUTED_TOKENS // _native.LINK_TOKENS + 1, links - 1)
    return generator.randrange(least, links) * _native.LINK_TOKENS


def _planted(prefix: list[int], tokenizer: Any, generator: random.Random) -> Planted | None:
    codes = plant_codes(prefix, tokenizer, generator)
    return Planted(prefix, codes) if codes else None
