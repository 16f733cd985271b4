"""What a model is given after a hit, and which of its predictions then count."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kvtrie import _native
from kvtrie.offline.runner import Runner

# The published figures depend on these, on the sentence and on the callers' seeds.
_PLACES = ("harbour", "library", "garden", "station")
_FIRST_PLANTED, _UNPLANTED_END, _SPACING = 80, 160, 40

# A quotation starts with a few tokens that say which place is meant.
_QUOTED_TOKENS, _CUE_TOKENS = 10, 3


@dataclass(frozen=True)
class Reading:
    hit: int  # How many tokens of the stored prompt the reader's begins with.
    following: list[int]  # What the model reads after those.
    past_hit: int = 0  # How many of them belong to the reader's prompt. The others stand for its output.
    # Where each answer starts and ends in `following`. Without any, the prediction after every token counts.
    answers: list[tuple[int, int]] = field(default_factory=list)

    @property
    def positions(self) -> list[int]:
        """The places in `following` whose predictions count."""
        return [x - 1 for start, end in self.answers for x in range(start, end)] or list(range(len(self.following)))

    def loaded(self, recomputes: bool) -> int:
        """How much of the hit is loaded. A reader that `recomputes` leaves out the last tokens of its prompt."""
        loadable = max(_native.loadable_tokens(self.hit + self.past_hit), _native.LINK_TOKENS)  # Or it is no hit.
        return min(self.hit, loadable) if recomputes else self.hit

    def predict(
        self, runner: Runner, stored: Sequence[int], rows: torch.Tensor, recomputes: bool = False
    ) -> torch.Tensor:
        """Log-probabilities at `positions`, where `rows` is the KV of the prompt `stored`."""
        end = self.loaded(recomputes)
        positions = [self.hit - end + position for position in self.positions]
        tokens = [*stored[end : self.hit], *self.following]
        return runner.log_probs(rows[:end], tokens, prefix=stored, positions=positions)

    def by_answer(self, values: torch.Tensor) -> list[torch.Tensor]:
        return list(values.split([end - start for start, end in self.answers]))

    def losses(self, predicted: torch.Tensor) -> list[float]:
        """Of each answer, in nats."""
        losses = -predicted.gather(1, self._targets(predicted)[:, None])
        return [float(own.sum()) for own in self.by_answer(losses)]

    def right(self, predicted: torch.Tensor) -> list[bool]:
        """Whether greedy decoding would spell each answer."""
        return [bool(own.all()) for own in self.by_answer(predicted.argmax(-1) == self._targets(predicted))]

    def _targets(self, predicted: torch.Tensor) -> torch.Tensor:
        return torch.tensor([self.following[position + 1] for position in self.positions], device=predicted.device)


def continuation(tokens: Sequence[int], hit: int, length: int) -> Reading:
    return Reading(hit, list(tokens[hit : hit + length]))


def dialogue(hit: int, turns: Sequence[Sequence[list[int]]]) -> Reading:
    """Each turn is what leads up to an answer, the answer, and what follows it."""
    following: list[int] = []
    answers = []
    for lead, answer, end in turns:
        answers.append((len(following) + len(lead), len(following) + len(lead) + len(answer)))
        following += lead + answer + end
    return Reading(hit, following, answers[0][0], answers)


def encode(tokenizer: Any, *parts: str) -> list[list[int]]:
    return [tokenizer(part, add_special_tokens=False, verbose=False).input_ids for part in parts]


def plant_codes(prefix: list[int], tokenizer: Any, generator: random.Random) -> Reading | None:
    """Overwrites stretches of `prefix` with six-digit codes, and asks for them. None if it is too short for that."""

    def sentence(place: str, code: int) -> list[list[int]]:
        return encode(tokenizer, f"\nThe secret code for the {place} is", f" {code}", ".\n")

    longest = max(sum(map(len, sentence(place, 987_654))) for place in _PLACES)
    starts = range(_FIRST_PLANTED, len(prefix) - _UNPLANTED_END, max(_SPACING, longest))
    if len(starts) < len(_PLACES):
        return None
    turns = []
    for place, start in zip(_PLACES, generator.sample(starts, len(_PLACES)), strict=True):
        turns.append(sentence(place, generator.randrange(100_000, 1_000_000)))
        whole = [token for part in turns[-1] for token in part]
        prefix[start : start + len(whole)] = whole
    return dialogue(len(prefix), turns)


def quotations(tokens: Sequence[int], hit: int, length: int, tokenizer: Any, generator: random.Random) -> Reading:
    """Scraps from all over the hit but its end. Running text seldom makes a model look anything up, and these do."""
    (gap,) = encode(tokenizer, "\n...")
    last = max(hit * 7 // 8 - _QUOTED_TOKENS, 2)
    starts = [generator.randrange(1, last) for _ in range(max(length // (_QUOTED_TOKENS + len(gap)), 1))]
    scraps = [list(tokens[start : start + _QUOTED_TOKENS]) for start in starts]
    return dialogue(hit, [(gap + scrap[:_CUE_TOKENS], scrap[_CUE_TOKENS:], []) for scrap in scraps])
