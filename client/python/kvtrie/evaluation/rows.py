"""A row of the report is one codec at one setting. A source codes KV for a family of rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kvtrie.offline.runner import Sample

# A baseline has each figure of quality twice: as published, and under this prefix with the last tokens recomputed.
RECOMPUTED = "recomputed_"


class NotApplicableError(Exception):
    """A row cannot be measured here. The report gives the reason in its place."""


@dataclass(frozen=True)
class Row:
    name: str
    curve: str  # The rows of one curve differ only in how hard they compress.
    settings: Any = None  # For its source.
    quality: str | None = None  # The one that it promises.
    ours: bool = False


@dataclass(frozen=True)
class Coded:
    kv: torch.Tensor  # As the reader gets it.
    bytes: float
    counters: dict[str, float] = field(default_factory=dict)


class Source(ABC):
    def inputs(self, row: Row) -> Any:
        """What the row's figures depend on, beside the model, the text and the row itself."""
        return None

    @abstractmethod
    def code(self, sample: Sample, rows: Sequence[Row]) -> Iterator[Coded]:
        """One result for each of `rows`, in order, so that they can share work."""


ORIGINAL = Row("original", "original")


class Original(Source):
    def __init__(self, element_bytes: int) -> None:
        self._element_bytes = element_bytes

    def code(self, sample: Sample, rows: Sequence[Row]) -> Iterator[Coded]:
        yield Coded(sample.rows, sample.rows.numel() * self._element_bytes)
