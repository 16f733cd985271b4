"""LongRoPE, which has a short table of frequencies and a long one.

A pass uses the long table for all of its tokens if any lies past the *switch*, and that changes the KV of every layer.
"""

from collections.abc import Iterator
from typing import Any

import torch

from kvtrie.rope_switch import switch_of


def switches_of(model: Any) -> set[int]:
    """The most tokens that a sequence may have under a short table. Empty for a model with one table."""
    found = (switch_of(scheme, parameters) for module in model.modules() for _, scheme, parameters in _schemes(module))
    return set(filter(None, found))


def tables_in_use(module: torch.nn.Module) -> list[str]:
    """The buffers into which each pass first copies one table or the other. They say nothing about the model."""
    return [f"{prefix}inv_freq" for prefix, scheme, _ in _schemes(module) if scheme == "longrope"]


def long_tables(model: Any) -> list[torch.Tensor]:
    """Of a model that has made a pass."""
    return [x for module in model.modules() for name, x in vars(module).items() if name.endswith("long_inv_freq")]


def _schemes(module: torch.nn.Module) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Of a rotary module, for each kind of layer: the prefix of its buffers, its scheme and its parameters."""
    if (named := vars(module).get("rope_type")) is None:
        return
    parameters = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
    if isinstance(named, dict):
        yield from ((f"{kind}_", scheme, parameters.get(kind) or {}) for kind, scheme in named.items())
    else:
        yield "", named, parameters
