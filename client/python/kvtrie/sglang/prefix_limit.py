"""Has SGLang compute the last tokens of a prompt, whichever of its tiers holds them."""

import weakref
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.req import Req

from kvtrie import _native

_LIMIT = "_compute_max_prefix_len"


def leave_last_tokens(is_wanted: Callable[[], bool]) -> None:
    """From now on, while the method `is_wanted` says so and its object lives."""
    if not callable(plain := getattr(Req, _LIMIT, None)):
        raise ValueError("this SGLang does not let kvtrie end a hit early: upgrade kvtrie")
    asked = weakref.WeakMethod(is_wanted)

    def limit(request: Any, input_len: int) -> int:
        longest: int = plain(request, input_len)
        return min(longest, _native.loadable_tokens(input_len)) if (wanted := asked()) and wanted() else longest

    setattr(Req, _LIMIT, limit)
