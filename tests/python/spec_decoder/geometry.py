"""A model's shape, and where each head lies in a row."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .dtypes import Dtype


@dataclass(frozen=True)
class Rope:
    pairing: int
    gain: float
    frequencies: list[float]

    def pairs(self):
        """The first and the second dimension of each pair."""
        count = len(self.frequencies)
        i = np.arange(count)
        return (2 * i, 2 * i + 1) if self.pairing else (i, count + i)


@dataclass(frozen=True)
class Layer:
    heads: int
    key_dim: int
    value_dim: int
    rope: Rope
    window: int
    key_scale: float = 1.0
    value_scale: float = 1.0


class Part(NamedTuple):
    first_layer: int
    end_layer: int
    first_head: int
    end_head: int


class Head(NamedTuple):
    """One head's keys or its values."""

    layer: int
    index: int
    is_key: bool
    dimension: int


@dataclass(frozen=True)
class Geometry:
    dtype: Dtype
    layers: list[Layer]
    recurrent: bool

    @property
    def whole(self):
        return Part(0, len(self.layers), 0, max(layer.heads for layer in self.layers))

    def heads(self, part):
        """The part's heads in row order."""
        heads = [
            Head(number, index, is_key, layer.key_dim if is_key else layer.value_dim)
            for number, layer in list(enumerate(self.layers))[part.first_layer : part.end_layer]
            for is_key in (True, False)
            for index in range(part.first_head, min(part.end_head, layer.heads))
        ]
        return [head for head in heads if head.dimension > 0]

    def width(self, part):
        return sum(head.dimension for head in self.heads(part))

    def scales(self, part):
        """That of each column in the part's row."""
        heads = self.heads(part)
        scales = [getattr(self.layers[head.layer], "key_scale" if head.is_key else "value_scale") for head in heads]
        return np.repeat(np.array(scales, np.float32), [head.dimension for head in heads])

    def columns(self, part):
        """Where the part's row lies in that of the whole model."""
        heads, own = self.heads(self.whole), self.heads(part)
        return np.flatnonzero(np.repeat([head in own for head in heads], [head.dimension for head in heads]))
