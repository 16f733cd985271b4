"""The whole model's KV, as every process of an engine must agree on it."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

from kvtrie import _native
from kvtrie.engine.connection import ModelFacts, Rank, connect
from kvtrie.engine.settings import Settings


@dataclass(frozen=True)
class Group:
    """Layers that share a table of blocks."""

    block_tokens: int
    window: int = 0  # Unless it is zero, vLLM frees the blocks that have left it.
    recurrent: bool = False


@dataclass(frozen=True)
class Layer:
    """One that keeps a row for each token."""

    name: str
    group: int
    heads: int  # Of the whole model.
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class KVCacheLayout:
    model: ModelFacts
    dtype: str
    groups: tuple[Group, ...]
    layers: tuple[Layer, ...]  # Those of full attention first, as profiles have them.
    state_shares: tuple[str, ...]  # Names the recurrent state of each worker, or is empty for one that has none.
    tensor_width: int
    shares_engine: bool  # With other connectors.
    adapter_settings: str = ""  # What decides, beside an adapter's files, how it changes the KV.
    media_settings: str = ""  # Likewise for an image, beside its contents.

    @property
    def workers(self) -> int:
        return len(self.state_shares)

    @cached_property
    def recurrent_groups(self) -> list[int]:
        return [index for index, group in enumerate(self.groups) if group.recurrent]

    @cached_property
    def windowed_groups(self) -> list[int]:
        return [index for index, group in enumerate(self.groups) if group.window]

    @property
    def resumes_loads(self) -> bool:
        """Whether vLLM can keep the first blocks of a load that fell short."""
        return len(self.groups) == 1 and not self.windowed_groups and not self.recurrent_groups

    def connect_rows(self, settings: Settings, rank: Rank | None = None) -> _native.PagedClient:
        """vLLM does not tell a connector its RoPE, so the codecs take the profile's."""
        layers = [
            _native.LayerGeometry(
                layer.heads, layer.key_dim, layer.value_dim, [], False, 1.0, self.groups[layer.group].window
            )
            for layer in self.layers
        ]
        return connect(settings, self.model, _native.Geometry(self.dtype, layers), rank)

    def connect_states(self, settings: Settings, share: str) -> _native.PagedClient:
        """A state is opaque, so each worker's is stored as that of a model of its own."""
        codec = f"{settings.key_bits}/{settings.value_bits}" if settings.codec == "turbo" else "calibrated"
        model = replace(self.model, state_format=hashlib.sha256(f"{share} {codec}".encode()).hexdigest())
        opaque = replace(settings, codec="raw", profile=None, key_bits=None, value_bits=None)
        return connect(opaque, model, _native.Geometry(self.dtype, [], recurrent=True))
