"""Reads a request's KV hints, in the form that vLLM's `v1/kv_hints` and `v1/kv_offload/cpu/hints.py` give them."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

HINTS = "kv_hints"

# As in vLLM's own CPU tier.
_PROTOCOL, _MAJOR_VERSION = "0.1", "1"
_USUAL_SECONDS, _MOST_SECONDS = 300.0, 3600.0
_LONGEST_LEASE_ID = 256

_MOST_ACTIONS = 16
_TYPES = [f"{tier}.{verb}" for tier in ("cpu", "kvtrie") for verb in ("retain", "release", "invalidate")]


@dataclass
class Hints:
    message_id: str = ""
    retains: dict[str, float] = field(default_factory=dict)  # The seconds of each lease, from the request's end.
    ends: dict[str, Literal["release", "invalidate"]] = field(default_factory=dict)  # Of leases, as it arrives.
    invalidates_request: bool = False
    ignored: list[str] = field(default_factory=list)  # What is not followed, and why.


def read_hints(request: Any, *places: Mapping[str, Any]) -> Hints:
    """vLLM's HTTP routes have no field for an envelope, so it may also lie in `places`, as an object or as JSON."""
    given = [getattr(request, HINTS, None), *(place.get(HINTS) for place in places)]
    envelopes, hints = [one for one in given if one is not None], Hints()
    if not envelopes:
        return hints
    if any(other != envelopes[0] for other in envelopes[1:]):
        hints.ignored.append(f"a second {HINTS} is ignored")
    try:
        hints.message_id, actions = _open(envelopes[0])
    except ValueError as error:
        hints.ignored.append(f"{HINTS} is ignored: {error}")
        return hints
    session_ids = getattr(request, "session_id", None), *(place.get("session_id") for place in places)
    seen: set[str] = set()
    for action in actions:
        try:
            if not isinstance(action_id := _member(action, "action_id"), str) or action_id in seen:
                raise ValueError("its action_id must be a string that no earlier action has")
            seen.add(action_id)
            _add(hints, action, next(filter(None, session_ids), None))
        except ValueError as error:
            hints.ignored.append(f"the hint {shown(_member(action, 'action_type'))} is ignored: {error}")
    return hints


def shown(value: object) -> str:
    """A client's text, fit for a log. JSON may nest too deeply to be printed."""
    return type(value).__name__ if isinstance(value, list | dict) else f"{value!a:.60}"


def _member(owner: Any, name: str) -> Any:
    return owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)


def _open(envelope: Any) -> tuple[str, list[Any]]:
    if isinstance(envelope, str):
        try:
            envelope = json.loads(envelope)
        except (ValueError, RecursionError):
            raise ValueError("it is not JSON") from None
    actions = _member(envelope, "actions")
    if not isinstance(actions, list) or len(actions) > _MOST_ACTIONS:
        raise ValueError(f"it must be an object with a list of at most {_MOST_ACTIONS} actions")
    if (version := _member(envelope, "protocol_version")) != _PROTOCOL:
        raise ValueError(f"its protocol_version is {shown(version)}, and not {_PROTOCOL!r}")
    if not isinstance(message_id := _member(envelope, "message_id"), str):
        raise ValueError("its message_id must be a string")
    return message_id, actions


def _add(hints: Hints, action: Any, session_id: object) -> None:
    kind, version, payload = (_member(action, name) for name in ("action_type", "action_version", "payload"))
    if kind not in _TYPES:
        raise ValueError(f"kvtrie knows {', '.join(_TYPES)}")
    if not isinstance(version, str) or version.partition(".")[0] != _MAJOR_VERSION:
        raise ValueError(f"its action_version is {shown(version)}, and not {_MAJOR_VERSION!r}")
    if not isinstance(payload, dict):
        raise ValueError("its payload is not an object")
    verb = kind.partition(".")[2]
    known = {"retain": {"lease_id", "ttl_s"}, "release": {"lease_id"}, "invalidate": {"lease_id", "scope"}}[verb]
    hints.ignored += [f"the field {shown(name)} of {kind} is ignored" for name in payload if name not in known][:1]
    if verb == "invalidate" and "scope" in payload:
        if payload["scope"] != "request" or "lease_id" in payload:
            raise ValueError("its scope must be 'request', with no lease_id")
        hints.invalidates_request = True
        return
    lease = payload.get("lease_id")
    if lease is None and verb != "invalidate":
        lease = session_id
    if not isinstance(lease, str) or not 0 < len(lease) <= _LONGEST_LEASE_ID:
        raise ValueError(f"it needs a lease_id of 1 to {_LONGEST_LEASE_ID} characters")
    if verb == "retain":
        seconds = _USUAL_SECONDS if payload.get("ttl_s") is None else payload["ttl_s"]
        if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
            raise ValueError("its ttl_s must be a number above zero")
        hints.retains[lease] = max(min(seconds, _MOST_SECONDS), hints.retains.get(lease, 0))
    else:
        hints.retains.pop(lease, None)
        hints.ends[lease] = "invalidate" if "invalidate" in (verb, hints.ends.get(lease)) else "release"
