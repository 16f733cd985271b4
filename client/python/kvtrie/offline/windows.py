"""Cuts text into windows of tokens, and decides what each is used for."""

import heapq
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from kvtrie import _native
from kvtrie.offline.fingerprint import fingerprint
from kvtrie.rope_switch import switch_of

_PREFIX = 1024
_CONTINUATION = 128

_MIN_WINDOWS = 12
_MIN_HELD_OUT = 4
_MAX_HELD_OUT = 24
_MAX_PROBED = 160


@dataclass(frozen=True)
class WindowShape:
    """A prefix whose KV is coded, and a continuation on which the model then shows what that did."""

    prefix: int
    continuation: int

    @property
    def tokens(self) -> int:
        return self.prefix + self.continuation

    @classmethod
    def for_model(cls, config: Any) -> "WindowShape":
        positions = context_of(config) or _PREFIX + _CONTINUATION
        if positions < 4 * _native.LINK_TOKENS:
            raise ValueError(f"the model takes only {positions} tokens, which is too few to calibrate on")
        continuation = min(_CONTINUATION, positions // 4)
        return cls(min(_PREFIX, (positions - continuation) // _native.LINK_TOKENS * _native.LINK_TOKENS), continuation)

    def cut(self, generator: random.Random) -> int:
        """Where a reader's prompt parts from the prefix."""
        return generator.randrange(self.prefix // 4, self.prefix)

    def require(self, windows: int, what: str) -> None:
        if windows < _MIN_WINDOWS:
            raise ValueError(
                f"too little calibration text: {what} fills {windows} windows of {self.tokens} tokens, and at least "
                f"{_MIN_WINDOWS} are needed ({_MIN_WINDOWS * self.tokens} tokens)"
            )


def context_of(config: Any) -> int | None:
    """The longest sequence that a profile serves, which under LongRoPE is the longest that has the short table."""
    rope = getattr(config, "rope_parameters", None) or {}
    switches = [switch_of(x.get("rope_type", "default"), x) for x in (rope, *rope.values()) if isinstance(x, dict)]
    return min(filter(None, [getattr(config, "max_position_embeddings", None), *switches]), default=None)


def tokenise(pieces: Iterable[str], tokenizer: Any) -> Iterator[list[int]]:
    return (tokenizer(piece, add_special_tokens=False, verbose=False).input_ids for piece in pieces)


def opening_of(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any prompt."""
    bos = tokenizer.bos_token_id
    return [bos] if tokenizer("a").input_ids[:1] == [bos] else []


def cut_windows(documents: Iterable[list[int]], tokenizer: Any, shape: WindowShape) -> Iterator[list[int]]:
    """A window lies inside one document where it can. What is left over is joined into further windows."""
    opening = opening_of(tokenizer)
    size = shape.tokens - len(opening)
    left_over: list[int] = []
    for tokens in documents:
        whole = len(tokens) // size * size
        yield from (opening + tokens[start : start + size] for start in range(0, whole, size))
        left_over += tokens[whole:]
        if len(left_over) >= size:
            yield opening + left_over[:size]
            del left_over[:size]


def joined(windows: Iterable[list[int]], tokenizer: Any, length: int) -> list[list[int]]:
    """Prompts of windows end to end, as many as they fill."""
    prompts: list[list[int]] = [[]]
    for window in windows:
        prompts[-1] += window[len(opening_of(tokenizer)) :] if prompts[-1] else window
        if len(prompts[-1]) >= length:
            prompts[-1:] = prompts[-1][:length], []
    return prompts[:-1]


@dataclass(frozen=True)
class Split:
    fitting: list[list[int]]  # The first `probed` of these also measure the model's sensitivity.
    probed: int
    held_out: list[list[int]]  # No matrix sees these.


def draw_split(windows: Iterable[list[int]], shape: WindowShape, max_tokens: int) -> Split:
    """Draws up to `max_tokens` evenly from text of any length, in one pass. A smaller draw is part of a larger one."""
    drawn = heapq.nsmallest(max_tokens // shape.tokens, windows, key=fingerprint)
    shape.require(len(drawn), "the text")
    _, probed, held_out = split_sizes(len(drawn))
    return Split(drawn[held_out:], probed, drawn[:held_out])


def split_sizes(windows: int) -> tuple[int, int, int]:
    """How many are fitted on, how many of those are probed, and how many are held out."""
    held_out = min(max(windows // 6, _MIN_HELD_OUT), _MAX_HELD_OUT)
    return windows - held_out, min(windows - held_out, _MAX_PROBED), held_out
