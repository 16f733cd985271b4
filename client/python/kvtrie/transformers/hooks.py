"""Finds code that was attached inside a model. What it does to the KV cannot be put into a key."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.nn.modules import module as torch_module
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# Their hooks and replacements of `forward` move, shard, record or speed up, and compute the same.
_KNOWN_PACKAGES = ("transformers", "accelerate", "torch", "kernels", "liger_kernel", "kvtrie")

GLOBAL_HOOKS = torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks


def unknown_hooks(root: Any) -> list[tuple[str, Any]]:
    """Each with the place that it is attached to."""
    return [(place, function) for place, function, owner in _attached(root) if not _is_known(function, owner)]


def _attached(root: Any) -> Iterator[tuple[str, Any, Any]]:
    for hooks in GLOBAL_HOOKS:
        yield from (("every module", hook, root) for hook in hooks.values())
    for path, module in root.named_modules():
        yield path or "the model", module.forward, module
        if module is not root:  # Its own hooks see only a pass's inputs and outputs.
            yield from (
                (path, x, module) for x in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
            )
    if attention := ALL_ATTENTION_FUNCTIONS.get(root.config.get_text_config(decoder=True)._attn_implementation):
        yield "its attention", attention, root


def _is_known(function: Any, owner: Any) -> bool:
    """It and all that it wraps were defined in a known package, or in the file of the owner's class."""
    homes = {kind.__module__ for kind in type(owner).__mro__}
    while function is not None:
        while isinstance(function, functools.partial):
            function = function.func
        # By where it was defined, since `functools.wraps` copies `__module__`.
        defined_in = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        if defined_in not in homes and defined_in.partition(".")[0] not in _KNOWN_PACKAGES:
            return False
        function = getattr(function, "__wrapped__", None)
    return True
