"""Between the caches of transformers and the tensors that the native client takes."""

import copy
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import Cache, DynamicCache, DynamicLayer

from kvtrie import _native
from kvtrie.transformers import streams
from kvtrie.transformers.adapted_cache import AdaptedCache
from kvtrie.transformers.layout import KNOWN_LAYERS, Layer, LayerTensors, Layout, split_rows
from kvtrie.transformers.place import HOST
from kvtrie.transformers.positions import mark_text_only

__all__ = [
    "LayerTensors",
    "allocate",
    "cache_of",
    "check",
    "check_kind",
    "check_like",
    "copy_if_plain",
    "fill",
    "planes_of",
    "provenance_of",
    "remember_provenance",
    "states_of",
    "tensors_of",
]

# An attribute of the cache, so that it stays through `generate`, `crop` and copies.
_PROVENANCE = "kvtrie_provenance"


def check_kind(cache: Any, layout: Layout) -> None:
    if not isinstance(cache, Cache):
        raise TypeError(f"the cache must be a transformers Cache, not {type(cache).__name__}")
    for index, held in enumerate(cache.layers):
        if type(held) not in KNOWN_LAYERS:
            raise ValueError(
                f"layer {index} of the cache is a {type(held).__name__}: only a DynamicCache is supported, "
                "or for fp8 the store's own new_cache()"
            )
    if getattr(cache, "float8", None) != layout.float8:
        raise ValueError("the cache is not of this store's kv_dtype and kv_scales: start from the store's new_cache()")


def check(cache: Any, layout: Layout, layers: int, tokens: int) -> None:
    """Raises unless this is the cache of one sequence of that many tokens, in a model of that many layers."""
    check_kind(cache, layout)
    used = [part.index for parts in (layout.layers, layout.states) for part in parts]
    if not max(used) < len(cache.layers) <= layers:
        raise ValueError(f"the cache has {len(cache.layers)} layers, but the model has {layers}")

    for layer in layout.layers:
        held = cache.layers[layer.index]
        if not isinstance(held, DynamicLayer) or (held.is_sliding and held.sliding_window != layer.window):
            raise ValueError(f"layer {layer.index} of the cache does not have the model's attention window")
        _check_extent(layer.index, held.get_seq_length(), tokens, held.keys)
    for state in layout.states:
        held = cache.layers[state.index]
        if (tensor := _slots(held, state.convolution).get(state.slot)) is None:
            raise ValueError(f"layer {state.index} of the cache lacks its recurrent state")
        _check_extent(state.index, int(held.cumulative_length_linear), tokens, tensor)
    for stream in (*layout.index, *layout.pooled):
        stream.check(cache, tokens)


def check_like(index: int, held: torch.Tensor, wanted: torch.Tensor) -> None:
    if (held.shape, held.dtype) != (wanted.shape, wanted.dtype):
        raise ValueError(
            f"layer {index} of the cache holds {list(held.shape)} of {held.dtype}, "
            f"but the model's has {list(wanted.shape)} of {wanted.dtype}"
        )


def _check_extent(index: int, held_tokens: int, tokens: int, tensor: torch.Tensor) -> None:
    if held_tokens == 0:
        raise ValueError(f"layer {index} of the cache holds no tokens")
    if held_tokens != tokens:
        raise ValueError(f"layer {index} of the cache holds {held_tokens} tokens, but there are {tokens} token ids")
    if len(tensor) != 1:
        raise ValueError(f"the cache holds a batch of {len(tensor)} sequences: store one at a time")


def _slots(held: Any, convolution: bool) -> dict[int, torch.Tensor]:
    return getattr(held, "conv_states" if convolution else "recurrent_states", {})


def _in_order(layer: Layer, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (values, keys) if layer.swapped else (keys, values)


def planes_of(cache: Any, layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
    held = cache.layers[layer.index]
    return _in_order(layer, held.keys.detach()[0], held.values.detach()[0])


def tensors_of(cache: Any, layout: Layout) -> LayerTensors:
    """Views of the rows that the cache holds. A windowed layer may have only its last ones."""
    return [planes_of(cache, layer) for layer in layout.layers]


def states_of(cache: Any, layout: Layout) -> list[torch.Tensor]:
    """The recurrent states, and then the tensors of the pooled streams."""
    tensors = []
    for state in layout.states:
        tensor = _slots(cache.layers[state.index], state.convolution)[state.slot].detach()[0]
        if state.convolution:  # A cache that records its past holds an input for each token, however many or few.
            tensor = torch.nn.functional.pad(tensor, (state.shape[-1] - tensor.shape[-1], 0))
        tensors.append(tensor)
    return tensors + streams.tensors_of(cache, layout.pooled)


def allocate(layout: Layout, tokens: int, device: torch.device = HOST) -> LayerTensors:
    def empty(rows: int, columns: int) -> torch.Tensor:
        if device != HOST:
            return torch.empty(rows, columns, dtype=layout.dtype, device=device)
        # NumPy asks for huge pages: faulting in small ones takes as long as decoding.
        memory = torch.from_numpy(np.empty(rows * columns * layout.dtype.itemsize, np.uint8))
        return memory.view(layout.dtype).view(rows, columns)

    tensors: LayerTensors = []
    if full := layout.layers[: layout.full_layers]:
        # Each plane is one run of memory, laid out as the model would have it. One view each is quickest.
        memory, offset, planes = empty(sum(layer.width for layer in full), tokens), 0, []
        for heads, dim in ((layer.heads, dim) for layer in full for dim in (layer.key_dim, layer.value_dim)):
            planes.append(memory.as_strided((heads, tokens, dim), (tokens * dim, dim, 1), offset))
            offset += heads * tokens * dim
        tensors += zip(planes[::2], planes[1::2], strict=True)
    # Only the last rows of a windowed layer are loaded. Token by token, the others fill pages that are never touched.
    for layer in layout.layers[len(full) :]:
        tensors += split_rows([layer], empty(tokens, layer.width))
    return tensors


def cache_of(
    config: Any,
    layout: Layout,
    tensors: LayerTensors,
    tokens: int,
    states: Sequence[torch.Tensor] = (),
    index: Sequence[torch.Tensor] = (),
) -> Any:
    adapted = layout.float8 or layout.stepwise
    cache = AdaptedCache(config, layout.float8, layout.stepwise) if adapted else DynamicCache(config=config)
    mark_text_only(cache)
    return fill(cache, layout, tensors, tokens, states, index)


def copy_if_plain(empty: Any) -> Any:
    """Far quicker than reading the configuration again. None for a cache whose layers hold more than plain values."""
    if type(empty) is not DynamicCache or any(type(layer) is not DynamicLayer for layer in empty.layers):
        return None
    cache = copy.copy(empty)
    cache.layers = list(map(copy.copy, empty.layers))
    return cache


def fill(
    cache: Any,
    layout: Layout,
    tensors: LayerTensors,
    tokens: int,
    states: Sequence[torch.Tensor] = (),
    index: Sequence[torch.Tensor] = (),
) -> Any:
    """Gives an empty cache the first `tokens` rows. On their own device it shares the memory of `tensors` alone.

    The tensors of a windowed layer may instead hold just the rows that it needs.
    """
    if tokens == 0:
        return cache
    for layer, device, planes in zip(layout.layers, layout.devices, tensors, strict=True):
        end = min(tokens, planes[0].shape[1])
        needed = layer.needed_rows(tokens)
        kept = planes if needed == planes[0].shape[1] else (x.narrow(1, end - needed, needed) for x in planes)
        rows = _in_order(layer, *(x.unsqueeze(0).to(device) for x in kept))
        held = cache.layers[layer.index]
        held.lazy_initialization(*rows)
        held.keys, held.values = rows
        if layer.window:
            held.cumulative_length = tokens
    for state, tensor in zip(layout.states, states[: len(layout.states)], strict=True):
        held = cache.layers[state.index]
        update = held.update_conv_state if state.convolution else held.update_recurrent_state
        update(tensor[None].to(state.device), state.slot)
        held.has_previous_state[state.slot] = True
        held.cumulative_length_linear.fill_(tokens)
    of_streams = itertools.chain(states[len(layout.states) :], index)
    for stream in (*layout.pooled, *layout.index):
        stream.fill(cache, tokens, of_streams)
    return cache


def remember_provenance(cache: Any, provenance: _native.Provenance, tokens: list[int]) -> None:
    setattr(cache, _PROVENANCE, (provenance.quality, tuple(tokens[: provenance.decoded_tokens]), provenance.turbo))


def provenance_of(cache: Any, tokens: list[int]) -> _native.Provenance:
    quality, decoded, turbo = getattr(cache, _PROVENANCE, ("exact", (), None))
    # Where the tokens part from those of the hit, the cache has been cropped and computed afresh.
    return _native.Provenance(quality, sum(itertools.takewhile(bool, map(operator.eq, decoded, tokens))), turbo)
