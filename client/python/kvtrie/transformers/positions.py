"""Keeps the position offset that an image leaves on a model away from other requests' text.

Models with multimodal RoPE add the last image's offset to the positions on top of any cache that is not empty.
"""

from typing import Any

import torch

from kvtrie.transformers.forward_inputs import cache_in, has_only_text, inputs_of

POSITION_OFFSET = "rope_deltas"

# An attribute of a cache, so that it stays through copies.
_TEXT_ONLY = "kvtrie_text_only"


def guard_offsets(model: Any) -> bool:
    """Whether the model keeps such an offset. The hook stays, since a cache may outlive its store."""
    holders = [module for module in model.modules() if POSITION_OFFSET in vars(module)]
    for module in holders:
        if _undo_offset not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_undo_offset, prepend=True, with_kwargs=True)
    return bool(holders)


def mark_text_only(cache: Any) -> None:
    setattr(cache, _TEXT_ONLY, True)


def _undo_offset(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    inputs = inputs_of(module, args, kwargs)
    cache, offsets = cache_in(inputs), getattr(module, POSITION_OFFSET)
    if not getattr(cache, _TEXT_ONLY, False):
        return None
    if not has_only_text(inputs):
        setattr(cache, _TEXT_ONLY, False)
        return None
    if offsets is None or not (past := int(cache.get_seq_length())):
        return None
    ids, given = inputs["input_ids"], inputs.get("position_ids")
    positions = torch.arange(past, past + ids.shape[1], device=ids.device).expand_as(ids)
    # `generate` has added the offset already. Any other positions are the caller's own.
    if given is None or torch.isin(given - positions, offsets.to(ids.device)).all():
        return (), inputs | {"position_ids": positions}
    return None
