"""What the scheduler and its workers tell each other in each step. It is pickled on the way."""

from array import array
from dataclasses import dataclass, field, replace
from typing import Any, Self

from kvtrie import _native
from kvtrie.vllm.events import BlockHashes
from kvtrie.vllm.kv_layout import KVCacheLayout

# For each group its blocks by position, with NO_PAGE for those that a transfer leaves out.
Tables = tuple[list[int], ...]
Media = list[tuple[int, int, bytes]]  # The first token of each, the one after its last, and its digest.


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
    label: str = ""  # What `kvtrie drop --model` knows a later version by.


@dataclass(frozen=True)
class Prompt:
    tokens: "array[int]"
    salt: str
    media: Media
    adapter: Adapter | None = None
    weights: Weights = Weights()
    salt_tag: int = _native.UNKNOWN_SALT
    following: "array[int]" = field(default_factory=lambda: array("I"))  # The next tokens, which a draft reads.
    trimmed_blocks: int = 0  # A state lacks so many at the start of a draft's window.

    def first(self, count: int) -> Self:
        following = (self.tokens[count : count + len(self.following)] + self.following)[: len(self.following)]
        return replace(self, tokens=self.tokens[:count], following=following)

    def native(self, tokens: Any, media: Media, prefix: str = "") -> _native.Prompt:
        """With these tokens and media in place of its own, after a `prefix` that has no rows."""
        adapter = f"{self.adapter.files} {self.adapter.settings}" if self.adapter else ""
        changes = f"{self.weights.version}/{adapter}" if self.weights.version else adapter
        return _native.Prompt(tokens, self.salt, media, prefix + changes, self.salt_tag, self.weights.label)


@dataclass(frozen=True)
class Load:
    job: int
    request_id: str
    prompt: Prompt
    tables: Tables  # The last blocks of a group take its state.
    seconds: float
    awaits_hand_off: bool
    is_layerwise: bool = False  # The step that carries it computes on top of it.


@dataclass(frozen=True)
class Save:
    job: int
    prompt: Prompt
    tables: Tables
    decoded_tokens: int
    hands_off: bool
    awaits_step: bool  # Its KV is whole only after the step that carries it.
    block_hashes: BlockHashes | None = None


@dataclass(frozen=True)
class StateSave:
    job: int
    prompt: Prompt
    blocks: dict[int, list[int]]  # For each group, those that have the state once the step is computed.
    hands_off: bool


@dataclass(frozen=True)
class Comparison:
    """For an audit, of the rows from `begin` to the prompt's end. The step that carries it computes them."""

    job: int
    prompt: Prompt
    tables: Tables
    begin: int

    hands_off = False


Order = Load | Save | StateSave | Comparison


@dataclass
class Step:
    number: int = 0
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    state_saves: list[StateSave] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    has_team_work: bool = False  # Of this step or an earlier one. All ranks then meet, which stalls them.
    weights: Weights = Weights()
    heard: int = 0  # The last step on which every worker has reported.
    checks_weights: bool = False
    unordered_loads: list[str] = field(default_factory=list)  # Requests for which vLLM waits, but that have no job.
    unordered_blocks: list[int] = field(default_factory=list)  # Likewise, of those that it runs in this step.


@dataclass(frozen=True)
class Result:
    """Of one job on one worker, or of all of them together."""

    job: int
    tokens: int
    bytes: int
    seconds: float
    reason: str
    error: float | None = None  # That a comparison has found.
    # For spans, as `time.time` gives them. Zero for a job that has moved no pages.
    began_at: float = 0.0
    first_frame_at: float = 0.0
    last_frame_at: float = 0.0

    @property
    def ended_at(self) -> float:
        return self.began_at and max(self.began_at + self.seconds, self.last_frame_at)

    def joined(self, other: Self) -> Self:
        shorter = min(self, other, key=lambda result: result.tokens)
        error = max((one.error for one in (self, other) if one.error is not None), default=None)
        return replace(
            shorter,
            bytes=self.bytes + other.bytes,
            seconds=max(self.seconds, other.seconds),
            error=error,
            began_at=max(self.began_at, other.began_at),
            first_frame_at=max(self.first_frame_at, other.first_frame_at),
            last_frame_at=max(self.last_frame_at, other.last_frame_at),
        )


@dataclass
class Report:
    steps: dict[int, int] = field(default_factory=dict)  # The last that each worker has begun.
    results: list[Result] = field(default_factory=list)
    kv_layout: KVCacheLayout | None = None  # In each worker's first.
    rises: tuple[dict[str, float], ...] = ()  # Of the clients' counters.
    versions: dict[int, str] = field(default_factory=dict)  # Of the workers whose weights or adapters have changed.
    trainer_version: str = ""  # The trainer's name for those weights, if it has given one.
    is_off: bool = False

    def aggregate(self, other: "Report") -> "Report":
        """`other` is of other workers, or later."""
        return Report(
            self.steps | other.steps,
            self.results + other.results,
            self.kv_layout or other.kv_layout,
            self.rises + other.rises,
            self.versions | other.versions,
            (other if other.versions else self).trainer_version,
            self.is_off or other.is_off,
        )
