"""What one request asks for, in fields that anyone who sends a request may write."""

import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeGuard

from kvtrie.vllm.hints import HINTS, Hints, read_hints, shown

# In a rendered prompt, and then in the request's `extra_args`.
MEDIA_ARE_HASHED = "kvtrie_media_are_hashed"

_UNLIMITED = sys.maxsize
_WISHES = ("on", "read_only", "measure", "off")
_LIMITS = ("max_offload_tokens", "max_load_tokens")
_SHIFT = "mrope_position_delta"

# Of `kv_transfer_params` and `vllm_xargs`: ours, vLLM's own, and what routers pass between its other connectors.
_KNOWN_FIELDS = frozenset(
    {"kvtrie", "kvtrie_tokens", "kvtrie_quality", "kvtrie_loaded_tokens", MEDIA_ARE_HASHED, *_LIMITS, _SHIFT}
    | {"kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode", "prompt_token_ids", "prompt_features"}
    | {"do_remote_decode", "do_remote_prefill", "transfer_id", "transfer_mode", "kv_request_id", "is_request_leader"}
    | {"tp_size", "pp_size", "dcp_size", "disagg_spec", "cache_hit_threshold", "session_id", "kv_load_tiers"}
    | {"kvtrie_model", "kvtrie_local_tokens", "kvtrie_found_tokens", "kvtrie_cause", "kvtrie_error"}
    | {"kv_checksums", "kvtrie_warnings", HINTS}
)
_KNOWN_PREFIX = "remote_"  # These say where another server has the KV.


@dataclass(frozen=True)
class RequestParams:
    loads: bool = True
    stores: bool = True
    measures: bool = False  # It takes the cluster's hit whatever that costs, and none of vLLM's own.
    hands_off: bool = False
    is_decode: bool = False  # A router says that some connector has its KV from a prefill server.
    awaited_tokens: int | None = None  # What that server has promised, if it has said.
    most_stored: int = _UNLIMITED
    most_loaded: int = _UNLIMITED
    position_shift: int = 0
    opt_out: Mapping[str, Any] = field(default_factory=dict)  # What the decode server must hear too.
    hints: Hints = field(default_factory=Hints)
    unknown_wishes: tuple[str, ...] = ()  # Each with what is done in its place.

    @classmethod
    def of(cls, request: Any) -> Self:
        if request.sampling_params is None:  # A pooling request, which only the mode `off` meets.
            return cls()
        params, extras = _fields_of(request)
        opt_out = opt_out_of(params, extras)
        mode = opt_out.get("kvtrie", "on")
        stored, loaded = (opt_out.get(name, _UNLIMITED) for name in _LIMITS)
        shift = params.get(_SHIFT)
        hints, hands_off = read_hints(request, params, extras), params.get("do_remote_decode") is True
        if hints.invalidates_request and hands_off:
            hints.ignored.append("the hint to invalidate the request is ignored: a hand-off has to be stored")
        # What would be dropped as the request ends is never stored. As in vLLM, a lease keeps it all the same.
        is_discarded = hints.invalidates_request and not hands_off and not hints.retains
        return cls(
            loads=mode in ("on", "read_only", "measure"),
            stores=mode == "on" and not is_discarded,
            measures=mode == "measure",
            hands_off=hands_off,
            is_decode=params.get("do_remote_prefill") is True,
            awaited_tokens=_count(params["kvtrie_tokens"]) if "kvtrie_tokens" in params else None,
            most_stored=stored,
            most_loaded=0 if request.sampling_params.skip_reading_prefix_cache else loaded,
            # With its media, a request has the positions that they give it.
            position_shift=int(shift) if _is_whole(shift) and not request.mm_features else 0,
            opt_out=opt_out,
            hints=hints,
            unknown_wishes=_unknown_wishes(params, extras),
        )


def opt_out_of(*places: Mapping[str, Any]) -> dict[str, Any]:
    """Empty if there is none. Of two values the stricter holds, and a mode that is not known counts as `off`."""
    modes = {str(own["kvtrie"]).lower() for own in places if "kvtrie" in own} - {"on"}
    opt_out: dict[str, Any] = {"kvtrie": modes.pop() if len(modes) == 1 else "off"} if modes else {}
    for name in _LIMITS:
        most = min((_count(own[name]) for own in places if own.get(name) is not None), default=_UNLIMITED)
        if most < _UNLIMITED:
            opt_out[name] = most
    return opt_out


def unknown_fields(request: Any, new_arguments: Mapping[str, Any]) -> dict[str, str]:
    """Those that the request sets, which may change its KV. `new_arguments` are of a later vLLM, with defaults."""
    params, extras = _fields_of(request)
    unknown = {
        str(name): ascii((params.get(name), extras.get(name)))
        for name, value in (*params.items(), *extras.items())
        if value is not None and name not in _KNOWN_FIELDS and not str(name).startswith(_KNOWN_PREFIX)
    }
    for name, default in new_arguments.items():
        value = getattr(request, name)
        if value is not default and not (isinstance(value, list | dict | tuple) and not value):
            unknown[name] = secrets.token_hex()  # It may be a tensor, whose text leaves values out.
    return unknown


def _unknown_wishes(*places: Mapping[str, Any]) -> tuple[str, ...]:
    unknown = [
        f"the wish {shown(own['kvtrie'])} is none of {', '.join(_WISHES)}, so the request neither loads nor stores"
        for own in places
        if "kvtrie" in own and str(own["kvtrie"]).lower() not in _WISHES
    ]
    unknown += [
        f"{name} is {shown(own[name])}, which is not a count of tokens, so it is taken for 0"
        for own in places
        for name in _LIMITS
        if own.get(name) is not None and not (_is_whole(own[name]) and own[name] >= 0)
    ]
    return tuple(dict.fromkeys(unknown))


def _fields_of(request: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}, request.sampling_params.extra_args or {}


def _is_whole(value: Any) -> TypeGuard[float]:
    """A protobuf Struct makes a float of every number."""
    return type(value) is int or (type(value) is float and value.is_integer())


def _count(value: Any) -> int:
    return max(int(value), 0) if _is_whole(value) else 0
