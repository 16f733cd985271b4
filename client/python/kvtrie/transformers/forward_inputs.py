"""Reads the arguments of a forward pass, as a hook gets them."""

import functools
import inspect
from typing import Any

import torch

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_POSITION_NAMES = ("position_ids", "cache_position")

# Any argument that is not listed is taken to have a part in the KV.
_OF_TEXT = frozenset(
    {"input_ids", "attention_mask", *_CACHE_NAMES, *_POSITION_NAMES, "use_cache", "return_dict", "logits_to_keep"}
    | {"output_attentions", "output_hidden_states", "output_router_logits", "labels", "num_items_in_batch"}
)


def inputs_of(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameter_names(type(module).forward), args, strict=False)) | kwargs if args else kwargs


def cache_in(inputs: dict[str, Any]) -> Any:
    return next((inputs[name] for name in _CACHE_NAMES if inputs.get(name) is not None), None)


def has_only_text(inputs: dict[str, Any]) -> bool:
    others = ((name, value) for name, value in inputs.items() if name not in _OF_TEXT)
    return inputs.get("input_ids") is not None and all(_is_absent(name, value) for name, value in others)


def _is_absent(name: str, value: Any) -> bool:
    return value is None or (isinstance(value, dict) and not value) or (name == "mm_token_type_ids" and not value.any())


def plain_tokens(inputs: dict[str, Any], past: int) -> list[int] | None:
    """The ids of one sequence that goes on from `past` tokens, if nothing else in the call decides their KV."""
    if not has_only_text(inputs):
        return None
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    if ids.ndim != 2 or len(ids) != 1:
        return None
    end = past + ids.shape[1]
    if mask is not None and not (isinstance(mask, torch.Tensor) and mask.shape == (1, end) and (mask == 1).all()):
        return None
    for positions in map(inputs.get, _POSITION_NAMES):
        if positions is not None and (positions != torch.arange(past, end, device=positions.device)).any():
            return None
    return ids[0].tolist()  # type: ignore[no-any-return]


@functools.cache
def _parameter_names(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
