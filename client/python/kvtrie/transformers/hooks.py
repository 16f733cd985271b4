"""Finds code that was attached inside a model. What it does to the KV cannot be put into a key."""

import functools
from typing import Any

# Their hooks and replacements of `forward` move, shard, record or speed up, and compute the same.
_KNOWN_PACKAGES = ("transformers", "accelerate", "torch", "kernels", "liger_kernel", "kvtrie")


def unknown_hooks(root: Any) -> list[tuple[str, Any]]:
    """Each with the path of its module. Those of `root` itself see only a pass's inputs and outputs."""
    return [
        (path, function)
        for path, module in root.named_modules()
        if module is not root
        for function in (*module._forward_pre_hooks.values(), *module._forward_hooks.values(), module.forward)
        if not _is_known(function, module)
    ]


def _is_known(function: Any, module: Any) -> bool:
    if getattr(function, "__func__", None) is type(module).forward:
        return True
    while isinstance(function, functools.partial):
        function = function.func
    # By where it was defined, since `functools.wraps` copies `__module__`.
    defined_in = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return defined_in.partition(".")[0] in _KNOWN_PACKAGES
