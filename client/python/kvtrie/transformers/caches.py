"""Between the caches of transformers and the tensors that the native client takes."""

import itertools
import operator
from typing import Any

import numpy as np
import torch
from transformers import Cache, DynamicCache, DynamicLayer

from kvtrie import _native
from kvtrie.transformers.layout import Layout

# Each layer's keys and values, as [head, token, dim].
LayerTensors = list[tuple[Any, Any]]

# An attribute of the cache, so that it stays through `generate`, `crop` and copies.
_PROVENANCE = "kvtrie_provenance"


def tensors_of(cache: Any) -> LayerTensors:
    """Views of a cache that is on the CPU, and copies of any other."""
    if not isinstance(cache, Cache):
        raise TypeError(f"the cache must be a transformers Cache, not {type(cache).__name__}")
    tensors = []
    for index, layer in enumerate(cache.layers):
        if type(layer) is not DynamicLayer:
            raise ValueError(
                f"layer {index} of the cache is a {type(layer).__name__}: only a DynamicCache is supported"
            )
        if layer.get_seq_length() == 0:
            raise ValueError(f"layer {index} of the cache holds no tokens")
        if layer.keys.shape[0] != 1:
            raise ValueError(f"the cache holds a batch of {layer.keys.shape[0]} sequences: store one at a time")
        tensors.append((layer.keys.detach()[0].cpu(), layer.values.detach()[0].cpu()))
    return tensors


def allocate(layout: Layout, tokens: int) -> LayerTensors:
    # One NumPy allocation, because NumPy asks for huge pages: faulting in small ones takes as long as decoding.
    memory = torch.from_numpy(np.empty(tokens * layout.width * layout.dtype.itemsize, np.uint8)).view(layout.dtype)
    shapes = [(layer.heads, tokens, dim) for layer in layout.layers for dim in (layer.key_dim, layer.value_dim)]
    pieces = memory.split([heads * rows * dim for heads, rows, dim in shapes])
    planes = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    return list(zip(planes[::2], planes[1::2], strict=True))


def cache_of(config: Any, layout: Layout, tensors: LayerTensors, tokens: int) -> Any:
    """A DynamicCache of the first `tokens` rows. On the CPU it shares their memory."""
    cache = DynamicCache(config=config)
    if tokens > 0:
        for layer, device, (keys, values) in zip(cache.layers, layout.devices, tensors, strict=True):
            rows = keys[None, :, :tokens].to(device), values[None, :, :tokens].to(device)
            layer.lazy_initialization(*rows)
            layer.keys, layer.values = rows
    return cache


def remember_provenance(cache: Any, provenance: _native.Provenance, tokens: list[int]) -> None:
    setattr(cache, _PROVENANCE, (provenance.quality, tuple(tokens[: provenance.decoded_tokens])))


def provenance_of(cache: Any, tokens: list[int]) -> _native.Provenance:
    quality, decoded = getattr(cache, _PROVENANCE, ("exact", ()))
    # Where the tokens part from those of the hit, the cache has been cropped and computed afresh.
    return _native.Provenance(quality, sum(itertools.takewhile(bool, map(operator.eq, decoded, tokens))))
