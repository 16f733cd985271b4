"""Reads questions about passages, and buries each passage among others."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtrie import _native
from kvtrie.offline.readings import Reading, dialogue, encode
from kvtrie.offline.text import checked_text, field_of, read_records
from kvtrie.offline.windows import opening_of

# A passage is asked about only if this share of the hit follows it.
_FOLLOWING_SHARE = 1 / 8

# A hit that is cut short ends after this share of the stored prompt.
_CUT_SHARE = 3 / 4


@dataclass(frozen=True)
class Question:
    passage: str  # With its title.
    question: str
    answer: str


@dataclass(frozen=True)
class Quiz:
    """A stored prompt of passages, and the questions that a reader asks in turn after a hit."""

    prompt: list[int]
    reading: Reading

    @property
    def is_cut(self) -> bool:
        return self.reading.hit < len(self.prompt)


def read_quizzes(path: Path, tokenizer: Any, length: int, count: int) -> list[Quiz]:
    """Prompts of `length` tokens with up to `count` questions in all, in the file's order. Every other hit is cut."""
    questions = (question for _, question in read_records(path, _question_of))
    quizzes: list[Quiz] = []
    while count > 0:
        cut = int(length * _CUT_SHARE) // _native.LINK_TOKENS * _native.LINK_TOKENS
        hit = cut if len(quizzes) % 2 else length
        prompt, turns = _fill(questions, tokenizer, length, int(hit * (1 - _FOLLOWING_SHARE)))
        if len(prompt) < length:
            break
        if turns := turns[:count]:
            quizzes.append(Quiz(prompt, dialogue(hit, turns)))
            count -= len(turns)
    if not quizzes:
        raise ValueError(f"{path} has too few passages to fill {length:,} tokens, or only passages that are too long")
    return quizzes


def _fill(
    questions: Iterator[Question], tokenizer: Any, length: int, asked_until: int
) -> tuple[list[int], list[list[list[int]]]]:
    prompt, turns = opening_of(tokenizer), []
    for each in questions:
        passage, *turn = encode(
            tokenizer, f"{each.passage}\n\n", f"\n\nQuestion: {each.question}\nAnswer:", f" {each.answer}"
        )
        prompt += passage
        if len(prompt) <= asked_until:
            turns.append([*turn, []])
        if len(prompt) >= length:
            break
    # In an order of their own, or the place of one answer would give away that of the next.
    return prompt[:length], list(itertools.chain(turns[1::2], turns[::2]))


def _question_of(record: object) -> Question:
    question, passage, title, answers = (field_of(record, x) for x in ("question", "passage", "title", "answers"))
    answers = [answers] if isinstance(answers, str) else answers
    if not (isinstance(answers, list) and answers and all(_is_text(x) for x in (question, passage, *answers))):
        raise ValueError('it needs a "question", a "passage", and a list of "answers", all of them text')
    if not isinstance(title, str | None):
        raise ValueError('its "title" must be text')
    # A model copies the passage's spelling.
    found = (re.search(re.escape(answer.strip()), passage, re.IGNORECASE) for answer in answers)
    answer = next((match[0] for match in found if match), answers[0].strip())
    return Question(*map(checked_text, (f"{title or ''}\n{passage}".strip(), question.strip(), answer)))


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
