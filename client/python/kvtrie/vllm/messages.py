"""What the scheduler and its workers tell each other in each step. It is pickled on the way."""

from array import array
from dataclasses import dataclass, field, replace
from typing import Self

from kvtrie import _native
from kvtrie.vllm.kv_layout import KVCacheLayout

# For each group its blocks by position, with NO_PAGE for those that a transfer leaves out.
Tables = tuple[list[int], ...]


@dataclass(frozen=True)
class Adapter:
    number: int  # vLLM keeps an adapter's weights under this.
    files: str
    settings: str


@dataclass(frozen=True)
class Weights:
    """The base weights, as the scheduler knows them."""

    updates: int = 0
    version: str = ""  # Empty for those of the start.


@dataclass(frozen=True)
class Prompt:
    tokens: "array[int]"
    salt: str
    media: list[tuple[int, int, bytes]]
    adapter: Adapter | None = None
    weights: Weights = Weights()
    salt_tag: int = _native.UNKNOWN_SALT

    def first(self, count: int) -> Self:
        return replace(self, tokens=self.tokens[:count])

    def native(self) -> _native.Prompt:
        adapter = f"{self.adapter.files} {self.adapter.settings}" if self.adapter else ""
        changes = f"{self.weights.version}/{adapter}" if self.weights.version else adapter
        return _native.Prompt(self.tokens, self.salt, self.media, changes, self.salt_tag)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Load:
    job: int
    request_id: str
    prompt: Prompt
    tables: Tables  # The last block of a recurrent group takes its state.
    seconds: float
    awaits_hand_off: bool


@dataclass(frozen=True)
class Save:
    job: int
    prompt: Prompt
    tables: Tables
    decoded_tokens: int
    hands_off: bool
    awaits_step: bool  # Its KV is whole only after the step that carries it.


@dataclass(frozen=True)
class StateSave:
    job: int
    prompt: Prompt
    blocks: dict[int, int]  # For each recurrent group, the one that has the state once the step is computed.


@dataclass
class Step:
    number: int = 0
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    state_saves: list[StateSave] = field(default_factory=list)
    has_team_work: bool = False  # Of this step or an earlier one. All ranks then meet, which stalls them.
    weights: Weights = Weights()
    heard: int = 0  # The last step on which every worker has reported.
    checks_weights: bool = False
    unordered_loads: list[str] = field(default_factory=list)  # Requests for which vLLM waits, but that have no job.


@dataclass(frozen=True)
class Result:
    """Of one job on one worker, or of all of them together."""

    job: int
    tokens: int
    bytes: int
    seconds: float
    reason: str

    def joined(self, other: Self) -> Self:
        shorter = min(self, other, key=lambda result: result.tokens)
        return replace(shorter, bytes=self.bytes + other.bytes, seconds=max(self.seconds, other.seconds))


@dataclass
class Report:
    steps: dict[int, int] = field(default_factory=dict)  # The last that each worker has begun.
    results: list[Result] = field(default_factory=list)
    kv_layout: KVCacheLayout | None = None  # In each worker's first.
    rises: tuple[dict[str, float], ...] = ()  # Of the clients' counters.
    versions: dict[int, str] = field(default_factory=dict)  # Of the workers whose weights or adapters have changed.
    is_off: bool = False

    def aggregate(self, other: "Report") -> "Report":
        """`other` is of other workers, or later."""
        return Report(
            self.steps | other.steps,
            self.results + other.results,
            self.kv_layout or other.kv_layout,
            self.rises + other.rises,
            self.versions | other.versions,
            self.is_off or other.is_off,
        )
