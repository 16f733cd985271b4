"""The whole model's KV, as every process of an engine must agree on it."""

import math
import pathlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from kvtrie import _native
from kvtrie.engine.connection import ModelFacts, Rank, connect
from kvtrie.engine.profile_copier import ProfileCopier
from kvtrie.engine.settings import Settings

# docs/models.md describes each.
Path = Literal["rows", "draft rows", "opaque pages", "states"]

# Beside rows, each other section on a GPU gets this share of `gpu_memory`, since it needs no room for a profile.
_EXACT_SHARE = 8


def with_neighbours(profile: pathlib.Path, layers: list[int]) -> pathlib.Path:
    from kvtrie.calibration import pairing  # Late, since a lookup from outside an engine needs no PyTorch.

    return pairing.with_neighbours(profile, layers)


@dataclass(frozen=True)
class Frontend:
    """What the engine knows of how requests reach it. It has no part in the keys."""

    role: str = ""
    tokenizer: str = ""
    tokenizer_revision: str = ""
    tokenizer_mode: str = ""


@dataclass(frozen=True)
class Group:
    """Layers that share a table of blocks."""

    block_tokens: int  # Under decode context parallelism, those of all ranks.
    window: int = 0  # Unless it is zero, vLLM frees the blocks that have left it.
    recurrent: bool = False
    is_cached: bool = True  # If not, vLLM rebuilds what it holds after a hit.
    is_chunked: bool = False  # The window starts anew at each multiple of its size.
    is_lazy: bool = False  # A draft's, which has blocks only near the end of its prompt.

    @property
    def state_blocks(self) -> int:
        """How many the token after a block's end depends on, in a window or a recurrent group."""
        return max(-(-(self.window - 1) // self.block_tokens), 1)

    def state_positions(self, length: int) -> range:
        """Of the blocks that hold the state after `length` tokens."""
        end = length // self.block_tokens
        return range(max(end - self.state_blocks, 0), end)


@dataclass(frozen=True)
class Layer:
    """As the codecs see it."""

    name: str
    group: int
    heads: int  # Of the whole model.
    key_dim: int
    value_dim: int
    window: int = 0
    scales: tuple[float, float] = (1.0, 1.0)
    pairs_neighbours: bool = False  # In a latent's RoPE, where transformers pairs halves.


@dataclass(frozen=True)
class Section:
    """The layers that take one path. They are stored as a model of their own, and a hit needs every section."""

    path: Path
    model: ModelFacts
    dtype: str
    layers: tuple[Layer, ...]  # Those of full attention first, as profiles have them.
    lookahead: int = 0  # A draft's KV depends on this many tokens after its own.
    tokens: int = 1  # Opaque pages: so many tokens are stored as `rows` rows.
    rows: int = 1  # States: each is stored as so many.

    @cached_property
    def groups(self) -> list[int]:
        return sorted({layer.group for layer in self.layers})

    @cached_property
    def neighbours(self) -> list[int]:
        """The layers for which a profile has to be put into another order."""
        return [number for number, layer in enumerate(self.layers) if layer.pairs_neighbours]

    def copier_for(self, client: _native.PagedClient) -> ProfileCopier:
        return ProfileCopier(client, lambda profile: with_neighbours(profile, self.neighbours))

    def connect(self, settings: Settings, rank: Rank | None = None, follows: bool = True) -> _native.PagedClient:
        """vLLM does not tell a connector its RoPE, so the codecs take the profile's."""
        if self.path != "rows":
            settings = settings.without_loss()
        if settings.profile is not None and self.neighbours:
            settings = replace(settings, profile=str(with_neighbours(pathlib.Path(settings.profile), self.neighbours)))
        layers = [
            _native.LayerGeometry(
                *(layer.heads, layer.key_dim, layer.value_dim, [], False, 1.0, layer.window),
                *(layer.scales if settings.is_predictive else (1.0, 1.0)),
            )
            for layer in self.layers
        ]
        geometry = _native.Geometry(self.dtype, layers)
        if not (follows and self.model.is_certain):
            return connect(settings, self.model, geometry, rank, "ignored")
        return connect(settings, self.model, geometry, rank, "copied" if self.neighbours else "used")


@dataclass(frozen=True)
class KVCacheLayout:
    model: ModelFacts
    groups: tuple[Group, ...]
    sections: tuple[Section, ...]
    workers: int
    shares_engine: bool  # With other connectors.
    checkpoint_tokens: int = _native.LINK_TOKENS  # vLLM offers recurrent states at multiples of this.
    adapter_settings: str = ""  # What decides, beside an adapter's files, how it changes the KV.
    media_settings: str = ""  # Likewise for an image, beside its contents.
    copies_states_late: bool = False  # A pipeline that verifies drafts may never copy the state of a last step.
    frontend: Frontend = Frontend()

    @cached_property
    def paged(self) -> list[Section]:
        """The sections that have something for every token."""
        return [section for section in self.sections if section.path != "states"]

    @cached_property
    def states(self) -> Section | None:
        return next((section for section in self.sections if section.path == "states"), None)

    @cached_property
    def paged_groups(self) -> list[int]:
        return sorted({group for section in self.paged for group in section.groups})

    @cached_property
    def windowed_groups(self) -> list[int]:
        """Those whose rows are stored."""
        return [index for index in self.paged_groups if self.groups[index].window]

    @cached_property
    def state_groups(self) -> list[int]:
        return self.states.groups if self.states else []

    @cached_property
    def recurrent_groups(self) -> list[int]:
        return [index for index in self.state_groups if self.groups[index].recurrent]

    @cached_property
    def lookahead(self) -> int:
        """A prefix is stored and loaded only if so many tokens follow it."""
        return max(section.lookahead for section in self.sections)

    @cached_property
    def hit_tokens(self) -> int:
        """Every hit is a multiple of this. Opaque blocks move whole, and vLLM rebuilds groups after whole ones."""
        whole = {group for section in self.sections if section.path == "opaque pages" for group in section.groups}
        whole |= set(self.state_groups) - set(self.recurrent_groups)
        if not all(group.is_cached for group in self.groups):
            whole |= {index for index, group in enumerate(self.groups) if group.is_cached}
        return math.lcm(_native.LINK_TOKENS, *(self.groups[index].block_tokens for index in whole)) if whole else 1

    @cached_property
    def link_tokens(self) -> int:
        """A prefix that longer prompts are to hit is a multiple of this."""
        return math.lcm(self.hit_tokens, _native.LINK_TOKENS)

    @cached_property
    def state_tokens(self) -> int:
        """Every state ends on a multiple of this."""
        return math.lcm(self.link_tokens, self.checkpoint_tokens if self.recurrent_groups else 1)

    @cached_property
    def boundary_tokens(self) -> int:
        """At a multiple of this, a block ends in every group of the state."""
        return math.lcm(self.link_tokens, *(self.groups[index].block_tokens for index in self.state_groups))

    @property
    def resumes_loads(self) -> bool:
        """Whether vLLM can keep the first blocks of a load that fell short."""
        return len(self.groups) == 1 and self.resumes_anywhere

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a hit can end at any link, and not only where its writer left a state or a window."""
        return not self.windowed_groups and not self.states

    def leaves_last_tokens(self, settings: Settings) -> bool:
        """A profile counts on that unless the model itself has windows or a state. A draft's may then cost the hit."""
        has_windows = any(layer.window for one in self.sections if one.path == "rows" for layer in one.layers)
        return self.resumes_anywhere or (settings.is_predictive and not has_windows and not self.recurrent_groups)

    def longest(self, tokens: int, known: int, step: int = 1) -> int:
        """The longest prefix of `tokens` that can be keyed once `known` are known, as a multiple of `step`."""
        most = max(min(tokens, known - self.lookahead), 0)
        return most - most % math.lcm(self.hit_tokens, step)

    def hand_off_tokens(self, prompt_tokens: int) -> int:
        """What a prefill server sends of a prompt, at least."""
        return self.longest(prompt_tokens - 1, prompt_tokens, self.boundary_tokens if self.states else 1)

    def trimmable_blocks(self, length: int, prompt_tokens: int) -> int:
        """How many blocks a state may lack at the start of a draft's window, which is read from a prompt's end on."""
        lazy = [self.groups[index] for index in self.state_groups if self.groups[index].is_lazy]
        reach = min(prompt_tokens, length + self.boundary_tokens + self.lookahead)  # Bounds a lookup's keys.
        unread = [
            max(reach - one.window + 1, 0) // one.block_tokens - one.state_positions(length).start for one in lazy
        ]
        return max(min(unread, default=0), 0)

    def first_rewritten(self, group: int, stored: int) -> int:
        """A save that extends `stored` tokens reads the group from here on, since ranks send whole blocks of rows."""
        sizes = [_native.BLOCK_TOKENS // one.rows * one.tokens for one in self.paged if group in one.groups]
        return min(stored - stored % size for size in sizes)

    def gpu_memory_of(self, section: Section, total: int) -> int:
        others = sum(one.path != "rows" for one in self.paged)
        if others == len(self.paged):
            return total // others
        return total - others * (total // _EXACT_SHARE) if section.path == "rows" else total // _EXACT_SHARE
