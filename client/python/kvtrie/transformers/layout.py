"""What a model keeps in its cache, found by running the model."""

import copy
import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, cache_utils

from kvtrie import _native
from kvtrie.transformers.adapted_cache import AdaptedCache, Float8
from kvtrie.transformers.releases import COMPRESSED_LAYERS, COUNTS_RECURRENT_TOKENS, EMPTY_LAYERS, with_cache
from kvtrie.transformers.rope import PROBE_POSITION, Rope, candidate_ropes, matching_rope, refuse_unsafe_positions
from kvtrie.transformers.streams import Stream, streams_of

__all__ = ["KNOWN_LAYERS", "Layer", "LayerTensors", "Layout", "Rope", "State", "probe", "refuse_dropout", "split_rows"]

# Each layer's keys and values, as [head, token, dim].
LayerTensors = list[tuple[Any, Any]]

# By exact type, since a subclass may keep more.
KNOWN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    *COMPRESSED_LAYERS,
    *EMPTY_LAYERS,
)

# How far rounding may move a token's values when only the token after it changes.
_CAUSAL_TOLERANCE = 0.02


@dataclass(frozen=True)
class Layer:
    """A layer that keeps a row of keys and values for each token."""

    heads: int
    key_dim: int
    value_dim: int
    rope: Rope
    window: int = 0  # A token attends to this many at most, itself included. Zero for full attention.
    index: int = 0  # Its place in the model's cache.
    swapped: bool = False  # The cache calls the rotated plane `values`, as latent attention does. Here it is the keys.

    @property
    def width(self) -> int:
        return self.heads * (self.key_dim + self.value_dim)

    def needed_rows(self, tokens: int) -> int:
        """How many of the last rows the token after these attends to."""
        return min(tokens, self.window - 1) if self.window else tokens


@dataclass(frozen=True)
class State:
    """A tensor that sums up all tokens so far, so it is valid only at the position where it was taken."""

    index: int  # Its layer's place in the model's cache.
    slot: int
    convolution: bool  # The last inputs of a convolution, rather than the state of a recurrence.
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    layers: tuple[Layer, ...]  # Those with full attention come first. A layer that shares another's KV is left out.
    devices: tuple[torch.device, ...]  # Where the model keeps each layer's KV.
    states: tuple[State, ...] = ()
    stepwise: bool = False  # The model carries on from its states only when it takes one token at a time.
    float8: Float8 | None = None
    index: tuple[Stream, ...] = ()  # The streams with a row for each token, which are stored apart from the KV.
    pooled: tuple[Stream, ...] = ()  # The others, which are stored with the states.

    @property
    def always_has_state(self) -> bool:
        return bool(self.states or self.pooled)

    @property
    def resumes_anywhere(self) -> bool:
        """Whether a hit can end at any link, and not only where its writer left a state or a window."""
        return not self.always_has_state and self.full_layers == len(self.layers)

    @property
    def width(self) -> int:
        return sum(layer.width for layer in self.layers)

    @property
    def full_layers(self) -> int:
        return sum(not layer.window for layer in self.layers)

    def geometry(self, with_scales: bool = False) -> _native.Geometry:
        layers = []
        for x in self.layers:
            scales = self.float8.scales[x.index] if self.float8 and with_scales else (1.0, 1.0)
            rope = x.rope.frequencies, x.rope.neighbours, x.rope.gain
            scales = scales[::-1] if x.swapped else scales
            layers.append(_native.LayerGeometry(x.heads, x.key_dim, x.value_dim, *rope, x.window, *scales))
        return _native.Geometry(str(self.dtype).removeprefix("torch."), layers, recurrent=self.always_has_state)


def split_rows(layers: Sequence[Layer], rows: torch.Tensor) -> LayerTensors:
    """Views of each layer's keys and values in a matrix of [token, width]."""
    shapes = [(layer.heads, dim) for layer in layers for dim in (layer.key_dim, layer.value_dim)]
    pieces = rows.split([heads * dim for heads, dim in shapes], dim=1) if layers else ()
    planes = [piece.unflatten(1, shape).transpose(0, 1) for piece, shape in zip(pieces, shapes, strict=True)]
    return list(zip(planes[::2], planes[1::2], strict=True))


@torch.no_grad()
def probe(model: Any) -> Layout:
    """Raises ValueError for a model whose cache cannot be reused safely."""
    if model.config.is_encoder_decoder:
        raise ValueError("an encoder-decoder model's KV depends on more than its prefix, so it cannot be cached")
    refuse_dropout(model)
    refuse_unsafe_positions(model)
    cache = _empty_cache(model)

    # A lone token attends only to itself, so moving it changes nothing in any layer but the rotation of its keys.
    _feed(model, cache, [[0], [0]], [[0], [PROBE_POSITION]])
    used = [(index, x) for index, x in enumerate(cache.layers) if type(x) not in EMPTY_LAYERS]
    if not used or any(x.get_seq_length() != 1 or getattr(x, "cumulative_length_linear", 1) != 1 for _, x in used):
        raise ValueError("this model does not keep each token once in each layer of a DynamicCache")

    ropes = candidate_ropes(model)
    layers = [_layer(index, x, ropes) for index, x in used if isinstance(x, cache_utils.DynamicLayer)]
    layers.sort(key=lambda layer: layer.window > 0)
    _refuse_looking_ahead(model, layers)
    keys = [cache.layers[layer.index].keys for layer in layers]
    states = tuple(itertools.chain.from_iterable(_states(index, x) for index, x in used))
    dtype = keys[0].dtype if keys else model.dtype
    streams = [stream for index, x in used for stream in streams_of(index, x, cache.groups)]
    index, pooled = (tuple(x for x in streams if x.is_pooled == is_pooled) for is_pooled in (False, True))
    if len({stream.dtype for stream in index}) > 1:
        raise ValueError("this model's layers keep their indexes in different dtypes")
    devices, stepwise = tuple(x.device for x in keys), _needs_steps(model, cache, states)
    return Layout(dtype, tuple(layers), devices, states, stepwise, index=index, pooled=pooled)


def refuse_dropout(model: Any) -> None:
    training = [module for module in model.base_model.modules() if module.training]
    configs = (model.config, model.config.get_text_config(decoder=True)) if training else ()
    if any(isinstance(module, torch.nn.Dropout) and module.p for module in training) or any(
        "drop" in name and value for config in configs for name, value in config.to_dict().items()
    ):
        raise ValueError("this model is in training mode, where dropout makes its KV random: call model.eval()")


class _ProbeCache(AdaptedCache):
    """Notes how many tokens each stream pools into a row, which a cache is told and does not keep."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.groups: dict[tuple[int, str], int] = {}

    def update_compressed_states(self, *args: Any, **kwargs: Any) -> Any:
        update = super().update_compressed_states
        call = inspect.signature(update).bind(*args, **kwargs)
        call.apply_defaults()
        self.groups[call.arguments["layer_idx"], call.arguments["name"]] = call.arguments["group_size"]
        return update(*args, **kwargs)


def _empty_cache(model: Any) -> _ProbeCache:
    if not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
        raise ValueError("this model keeps its state in a cache of its own, and only a DynamicCache is supported")
    try:
        cache = _ProbeCache(model.config)
    except KeyError as kind:
        raise ValueError(f"this model has layers of the kind {kind}, which a DynamicCache cannot hold") from None
    for index, layer in enumerate(cache.layers):
        if type(layer) not in KNOWN_LAYERS:
            raise ValueError(
                f"layer {index} of this model keeps a {type(layer).__name__}: only full, sliding-window and chunked "
                "attention, convolutions and recurrences are supported, and sparse attention from transformers 5.27"
            )
        if isinstance(layer, cache_utils.LinearAttentionLayer) and not COUNTS_RECURRENT_TOKENS:
            raise ValueError(f"layer {index} of this model is recurrent, which needs transformers 5.25 or later")
    return cache


def _feed(model: Any, cache: DynamicCache, tokens: list[list[int]], positions: list[list[int]]) -> None:
    """`tokens` count from the middle of the vocabulary, away from the special ones."""
    ids = torch.tensor(tokens, device=model.device) + model.get_input_embeddings().weight.shape[0] // 2
    model.base_model(input_ids=ids, position_ids=ids.new_tensor(positions), **with_cache(cache))


def _refuse_looking_ahead(model: Any, layers: Sequence[Layer]) -> None:
    # The first layer sees only embeddings, and in deep ones rounding may have sent a token to another expert.
    if index := min((layer.index for layer in layers if layer.index > 0), default=0):
        cache = AdaptedCache(model.config)
        _feed(model, cache, [[0, 1], [0, 2]], [[0, 1], [0, 1]])
        held = cache.layers[index]  # A latent without RoPE has no values.
        one, other = (held.values if held.values.numel() else held.keys)[:, :, 0].float()
        if (one - other).norm() > _CAUSAL_TOLERANCE * one.norm():
            raise ValueError("this model's attention is not causal, so the KV of a prefix depends on what follows it")


def _layer(index: int, held: Any, ropes: list[Rope]) -> Layer:
    if held.keys.shape[1] != held.values.shape[1]:
        raise ValueError(f"layer {index} of this model has other heads for its keys than for its values")
    key_rope, value_rope = matching_rope(held.keys, ropes), matching_rope(held.values, ropes)
    swapped = bool(value_rope.frequencies) and not key_rope.frequencies
    keys, values, rope = (held.values, held.keys, value_rope) if swapped else (held.keys, held.values, key_rope)
    window = held.sliding_window if held.is_sliding else 0
    return Layer(keys.shape[1], keys.shape[3], values.shape[3], rope, window, index, swapped)


def _states(index: int, held: Any) -> list[State]:
    return [
        State(index, slot, name == "conv_states", tuple(tensor.shape[1:]), tensor.dtype, tensor.device)
        for name in ("conv_states", "recurrent_states")
        for slot, tensor in getattr(held, name, {}).items()
        if tensor is not None
    ]


def _needs_steps(model: Any, cache: AdaptedCache, states: Sequence[State]) -> bool:
    """Some layers ignore their state when they are given several tokens, which would make a hit quietly wrong."""
    state = next((state for state in states if not state.convolution), None)
    if state is None:
        return False

    def carried_on(stepwise: bool, start: float) -> torch.Tensor:
        trial = copy.deepcopy(cache)
        trial.stepwise = stepwise
        slots: dict[int, torch.Tensor] = trial.layers[state.index].recurrent_states
        slots[state.slot].fill_(start)
        _feed(model, trial, [[0, 0], [0, 0]], [[1, 2], [1, 2]])
        return slots[state.slot]

    for stepwise in (False, True):
        if not torch.allclose(carried_on(stepwise, 0), carried_on(stepwise, 16)):
            return stepwise
    raise ValueError(f"layer {state.index} of this model cannot carry on from a cached state, so a hit would be wrong")
