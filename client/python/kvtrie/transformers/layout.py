"""Finds the shape of a model's KV cache, and how its keys are rotated, by running the model."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from kvtrie import _native

# These change their frequencies as a sequence grows, so a prefix's keys depend on what followed it.
_LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")

_PROBE_POSITION = 11

# What a rotation may leave unexplained of the keys' energy. bfloat16 leaves under 1%, and a wrong one over 10%.
_PROBE_TOLERANCE = 0.04


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = ()
    neighbours: bool = False
    gain: float = 1.0

    def turn(self, keys: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Rotates float32 keys [..., token, dim] by `positions`. Negative positions undo a rotation."""
        pairs = len(self.frequencies)
        angles = positions.to(keys)[:, None] * keys.new_tensor(self.frequencies)
        first = slice(0, 2 * pairs, 2) if self.neighbours else slice(0, pairs)
        second = slice(1, 2 * pairs, 2) if self.neighbours else slice(pairs, 2 * pairs)
        cosines, sines = angles.cos(), angles.sin()
        turned = keys.clone()
        turned[..., first] = keys[..., first] * cosines - keys[..., second] * sines
        turned[..., second] = keys[..., second] * cosines + keys[..., first] * sines
        return turned


@dataclass(frozen=True)
class Layer:
    heads: int
    key_dim: int
    value_dim: int
    rope: Rope

    @property
    def width(self) -> int:
        return self.heads * (self.key_dim + self.value_dim)


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    layers: tuple[Layer, ...]
    devices: tuple[torch.device, ...]  # Where the model keeps each layer's KV.

    @property
    def width(self) -> int:
        return sum(layer.width for layer in self.layers)

    def geometry(self) -> _native.Geometry:
        layers = [
            _native.LayerGeometry(x.heads, x.key_dim, x.value_dim, x.rope.frequencies, x.rope.neighbours, x.rope.gain)
            for x in self.layers
        ]
        return _native.Geometry(str(self.dtype).removeprefix("torch."), layers)


def probe(model: Any) -> Layout:
    """Raises ValueError for a model whose KV cannot be reused safely."""
    if model.config.is_encoder_decoder:
        raise ValueError("an encoder-decoder model's KV depends on more than its prefix, so it cannot be cached")
    if model.training and any("drop" in name and value for name, value in model.config.to_dict().items()):
        raise ValueError("this model is in training mode, where dropout makes its KV random: call model.eval()")
    _refuse_unsafe_positions(model)
    cache = DynamicCache(config=model.config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is not DynamicLayer:
            raise ValueError(
                f"layer {index} of this model keeps a {type(layer).__name__}, and only full attention is supported"
            )

    # A lone token attends only to itself, so moving it changes nothing in any layer but the rotation of its keys.
    token = model.get_input_embeddings().weight.shape[0] // 2
    tokens = torch.full((2, 1), token, device=model.device)
    positions = torch.tensor([[0], [_PROBE_POSITION]], device=model.device)
    with torch.no_grad():
        model.base_model(input_ids=tokens, position_ids=positions, cache=cache, use_cache=True)
    if not cache.layers or any(layer.get_seq_length() != 1 for layer in cache.layers):
        raise ValueError("this model does not keep one row of keys and values for each token in each layer")

    ropes = _candidate_ropes(model)
    layers = tuple(
        Layer(x.keys.shape[1], x.keys.shape[3], x.values.shape[3], _matching_rope(x.keys, ropes)) for x in cache.layers
    )
    return Layout(cache.layers[0].keys.dtype, layers, tuple(layer.keys.device for layer in cache.layers))


def _refuse_unsafe_positions(model: Any) -> None:
    for module in model.modules():
        named = getattr(module, "rope_type", ())
        for rope_type in named.values() if isinstance(named, dict) else [named]:
            if any(unsafe in rope_type for unsafe in _LENGTH_DEPENDENT_ROPE):
                raise ValueError(
                    f"this model's position scheme, {rope_type} RoPE, changes with the length of the sequence, "
                    "so the KV of a prefix is unsafe to reuse"
                )


def _candidate_ropes(model: Any) -> list[Rope]:
    ropes = []
    for module in model.modules():
        for name, table in module.named_buffers(recurse=False):
            if name.endswith("inv_freq") and "original" not in name:
                gain = getattr(module, name.replace("inv_freq", "attention_scaling"), 1.0)
                rope = Rope(tuple(table.float().tolist()), False, float(gain))
                ropes += [rope, replace(rope, neighbours=True)]
    return ropes


def _matching_rope(keys: torch.Tensor, ropes: list[Rope]) -> Rope:
    """Missing a rotation costs the predictive codec bytes, never correctness: it applies whatever it undid."""
    at_zero, moved = keys.float()

    def unexplained(rope: Rope) -> float:
        return float((rope.turn(at_zero, torch.tensor([_PROBE_POSITION])) - moved).square().sum())

    best = min([Rope(), *(rope for rope in ropes if 2 * len(rope.frequencies) <= keys.shape[-1])], key=unexplained)
    return best if unexplained(best) <= _PROBE_TOLERANCE * float(moved.square().sum()) else Rope()
