"""How a figure or a user's text is shown."""

from collections.abc import Mapping
from typing import Any

from kvtrie.evaluation.intervals import Interval


def cache_name(report: Mapping[str, Any]) -> str:
    """What the report's ratios are against."""
    return "fp8" if report["float8"] else "bf16"


def printable(text: str) -> str:
    """A user's text on one line, with nothing that a terminal or XML would act on."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def with_margin(interval: Interval | None, decimals: int, scale: float = 1.0) -> str:
    """The margin is the wider side of the interval."""
    if interval is None:
        return ""
    value, low, high = interval["value"], interval["low"], interval["high"]
    shown = f"{value * scale:,.{decimals}f}"
    if low is None or high is None or (margin := max(value - low, high - value)) <= 1e-9 * abs(value):
        return shown
    return f"{shown} ±{margin * scale:,.{decimals}f}"
