"""Hears of an engine's calls for which it has no hook."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., AbstractContextManager[None]]) -> None:
    """From now on, each call of that attribute runs inside `around`, which is given the same arguments."""
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with around(*args, **kwargs):
            return plain(*args, **kwargs)

    setattr(owner, name, wrapped)
