"""Reads LongRoPE's switch from a model's configuration, without torch."""

from collections.abc import Mapping
from typing import Any


def switch_of(scheme: str, parameters: Mapping[str, Any]) -> int | None:
    """The most tokens that a sequence may have under the short table, or None for a scheme with one table."""
    # PhiMoE switches its gain there under any scaled scheme.
    switches = scheme == "longrope" or (scheme != "default" and "long_mscale" in parameters)
    return int(parameters["original_max_position_embeddings"]) if switches else None
