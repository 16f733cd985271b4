"""What a module holds beside its weights, in a form that any process writes alike."""

import hashlib
from typing import Any

import torch

from kvtrie.transformers.longrope import tables_in_use
from kvtrie.transformers.positions import POSITION_OFFSET

# None of these decides the KV, unless by dropout, which is refused.
_IGNORED = ("training", "gradient_checkpointing", "config", "forward", POSITION_OFFSET)


def plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Its class, its public attributes, and the buffers that no checkpoint holds."""
    public = {name: x for name, x in vars(module).items() if not name.startswith("_") and name not in _IGNORED}
    unsaved = sorted(module._non_persistent_buffers_set.difference(tables_in_use(module)))
    buffers = {name: module._buffers.get(name) for name in unsaved}
    return {name: _plain(value) for name, value in {"__class__": type(module), **public, **buffers}.items()}


def tensor_digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if not tensor.is_meta:
        digest.update(tensor.detach().to("cpu", copy=True).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, torch.Tensor):
        return tensor_digest(value)
    if isinstance(value, dict):
        return {str(name): _plain(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return getattr(value, "__qualname__", type(value).__qualname__)
