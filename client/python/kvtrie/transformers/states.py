"""Packs what windowed, recurrent and pooled layers hold into the opaque state that the native client stores."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kvtrie.transformers.layout import LayerTensors, Layout

_VERSION = 1
_ALIGNMENT = 16

# What the native client takes.
MAX_BYTES = 4 << 30


def format_of(layout: Layout) -> str:
    """Names the packing. The root already holds the shapes of the windowed layers."""
    states = [f"{x.index} {x.slot} {int(x.convolution)} {list(x.shape)} {x.dtype}" for x in layout.states]
    pooled = [f"{x.index} {x.name} {x.group} {x.dim} {x.dtype} {x.tail}" for x in layout.pooled]
    return "; ".join([f"transformers {_VERSION}", *states, *pooled])


def is_needed(layout: Layout, tensors: LayerTensors, tokens: int) -> bool:
    return layout.always_has_state or any(keys.shape[1] < tokens for keys, _ in tensors[layout.full_layers :])


def pack(layout: Layout, tensors: LayerTensors, states: Sequence[torch.Tensor], tokens: int) -> Any:
    tails = [
        plane[:, max(0, plane.shape[1] - layer.needed_rows(tokens)) :]
        for layer, planes in zip(layout.layers, tensors, strict=True)
        if layer.window
        for plane in planes
    ]
    packed = torch.zeros(size(layout, tokens), dtype=torch.uint8)
    for place, tensor in zip(_places(layout, packed, tokens), [*tails, *states], strict=True):
        if (tensor.shape, tensor.dtype) != (place.shape, place.dtype):
            raise ValueError(
                f"a windowed, recurrent or pooled layer of the cache holds {list(tensor.shape)} of {tensor.dtype}, "
                f"but the model's needs {list(place.shape)} of {place.dtype}"
            )
        place.copy_(tensor)
    return packed.numpy()


def unpack(layout: Layout, packed: Any, tokens: int) -> tuple[LayerTensors, list[torch.Tensor]] | None:
    """Views of the windowed layers' last rows, and of the states. None for bytes that `pack` did not make."""
    if len(packed) != size(layout, tokens):
        return None
    places = _places(layout, torch.from_numpy(packed), tokens)
    planes = 2 * (len(layout.layers) - layout.full_layers)
    return list(zip(places[:planes:2], places[1:planes:2], strict=True)), places[planes:]


def _contents(layout: Layout, tokens: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
    tails = [
        ((layer.heads, layer.needed_rows(tokens), dim), layout.dtype)
        for layer in layout.layers[layout.full_layers :]
        for dim in (layer.key_dim, layer.value_dim)
    ]
    pooled = [shape for stream in layout.pooled for shape in stream.shapes(tokens)]
    return [*tails, *((state.shape, state.dtype) for state in layout.states), *pooled]


def _padded_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return (math.prod(shape) * dtype.itemsize + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def size(layout: Layout, tokens: int) -> int:
    return sum(_padded_bytes(shape, dtype) for shape, dtype in _contents(layout, tokens))


def _places(layout: Layout, packed: torch.Tensor, tokens: int) -> list[torch.Tensor]:
    contents = _contents(layout, tokens)
    pieces = packed.split([_padded_bytes(shape, dtype) for shape, dtype in contents])
    return [x.view(dtype)[: math.prod(shape)].view(shape) for x, (shape, dtype) in zip(pieces, contents, strict=True)]
