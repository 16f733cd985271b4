"""What a user writes in an engine's configuration."""

import difflib
import math
import types
import typing
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Literal, Self


@dataclass(frozen=True, kw_only=True)
class Parsed:
    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Raises ValueError, naming the setting."""
        kinds = typing.get_type_hints(cls)
        for name in given.keys() - kinds.keys():
            near = difflib.get_close_matches(name.lower(), kinds, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(kinds)}"
            raise ValueError(f"kvtrie has no setting {name!r}: {hint}")
        for field in fields(cls):
            if field.default is MISSING and field.name not in given:
                raise ValueError(f"kvtrie needs the setting {field.name!r}")
        return cls(**{name: _checked(name, value, kinds[name]) for name, value in given.items()})


@dataclass(frozen=True, kw_only=True)
class Settings(Parsed):
    """As the arguments of `kvtrie.transformers.connect`. Every number must be positive."""

    address: str
    quality: Literal["exact", "high", "medium", "low"] = "exact"
    codec: Literal["exact", "raw", "predictive", "turbo"] | None = None
    key_bits: int | None = None
    value_bits: int | None = None
    profile: str | None = None
    transport: Literal["auto", "tcp", "ucx", "grpc"] = "auto"
    near_duplicates: bool = False
    timeout: float = 30.0
    ttl: float | None = None
    weights_id: str | None = None
    threads: int | None = None
    gpu_memory: int = 2 << 30
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_server_name: str | None = None
    token_file: str | None = None

    @property
    def is_predictive(self) -> bool:
        return self.quality != "exact" and self.codec in (None, "predictive")

    @property
    def peeks(self) -> bool:
        """Whether lookups leave hit rates and eviction as they are. An engine's do not."""
        return False

    def without_loss(self) -> Self:
        """For what no lossy codec may touch. The quality stays, as what a read accepts."""
        codec: Literal["raw", "exact"] = "raw" if self.codec == "raw" else "exact"
        return replace(self, codec=codec, profile=None, key_bits=None, value_bits=None, near_duplicates=False)


def _checked(name: str, value: Any, kind: Any) -> Any:
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return None if value is None else _checked(name, value, typing.get_args(kind)[0])
    if choices := typing.get_args(kind):
        value = value.lower() if isinstance(value, str) else value
        fits, wanted = value in choices, f"one of {', '.join(choices)}"
    elif kind in (int, float):
        fits = type(value) in (int, kind) and 0 < value < (2**63 if kind is int else math.inf)
        wanted = "a positive whole number" if kind is int else "a positive number"
    else:
        fits, wanted = isinstance(value, kind), "true or false" if kind is bool else "a string"
    if not fits:
        raise ValueError(f"kvtrie's setting {name!r} must be {wanted}, not {value!r}")
    return value
