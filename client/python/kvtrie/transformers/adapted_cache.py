"""What a plain DynamicCache cannot do: hold fp8 under fixed scales, and carry on from any recurrent state."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import DynamicCache

# One scale for everything, or those of the keys and of the values for each layer.
Scales = float | Sequence[tuple[float, float]]

_FLOAT8_TYPES = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class Float8:
    """An element stands for itself times its scale. Scales are fixed, or a prefix's KV would depend on what follows."""

    dtype: torch.dtype
    scales: tuple[tuple[float, float], ...]  # Of the keys and of the values, for each layer of the model.

    @classmethod
    def parse(cls, dtype: str | torch.dtype, scales: Scales, layers: int) -> Self:
        if (name := str(dtype).removeprefix("torch.")) not in _FLOAT8_TYPES:
            raise ValueError(
                f"kv_dtype is float8_e4m3fn or float8_e5m2, not {name}: any other KV has the model's dtype"
            )
        pairs = [(scales, scales)] * layers if isinstance(scales, int | float) else scales
        try:
            checked = tuple((float(keys), float(values)) for keys, values in pairs)
        except (TypeError, ValueError):
            raise TypeError("kv_scales is one number, or a pair of numbers for each layer") from None
        if len(checked) != layers:
            raise ValueError(f"kv_scales has {len(checked)} pairs, but the model has {layers} layers")
        if not all(0 < scale < math.inf for pair in checked for scale in pair):
            raise ValueError("each of kv_scales must be positive and finite")
        return cls(_FLOAT8_TYPES[name], checked)

    def narrow(self, states: torch.Tensor, scale: float) -> torch.Tensor:
        largest = torch.finfo(self.dtype).max
        return (states.float() / scale).clamp(-largest, largest).to(self.dtype)


class AdaptedCache(DynamicCache):  # type: ignore[misc]
    def __init__(self, config: Any, float8: Float8 | None = None, stepwise: bool = False) -> None:
        super().__init__(config=config)
        self.float8 = float8
        self.stepwise = stepwise

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self.float8 is None:
            return super().update(keys, values, layer_idx, *args, **kwargs)
        scales = self.float8.scales[layer_idx]
        held = super().update(*map(self.float8.narrow, (keys, values), scales), layer_idx, *args, **kwargs)
        return tuple((plane.float() * scale).to(keys.dtype) for plane, scale in zip(held, scales, strict=True))

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> Any:
        # The parallel scan of Mamba 1 always starts from zero. Asked for every token's state, the layer takes one
        # token at a time instead, and that does start from the cache.
        if self.stepwise and layer_idx is not None and self.layers[layer_idx].is_recurrent_states_initialized[0]:
            return sys.maxsize
        return super().get_recurrent_states_to_keep(layer_idx)
