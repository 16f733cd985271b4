"""An L2 adapter for LMCache's server, and a connector for the vLLMs in front of it. docs/lmcache.md describes both.

Only their own modules import LMCache.
"""

import importlib
from typing import Any

_MODULES = {"KvtrieAdapter": "adapter", "KvtrieLMCacheConnector": "connector"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
