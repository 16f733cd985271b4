"""What a client may ask of the connector."""

from typing import Any

_MODE = "kvtrie"
_MODES = ("on", "off", "read_only", "measure")
_LIMITS = ("max_offload_tokens", "max_load_tokens")


def strictest(places: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Of a request's objects, by name. Raises ValueError for a bad value, which an engine would take for another."""
    opt_out: dict[str, Any] = {}
    for place, fields in places.items():
        if (mode := fields.get(_MODE)) is not None:
            if not isinstance(mode, str) or mode.lower() not in _MODES:
                known = ", ".join(f'"{each}"' for each in _MODES)
                raise ValueError(f"{place}.{_MODE} must be a string, and one of {known}, not {mode!r:.40}")
            if (mode := mode.lower()) != "on":
                opt_out[_MODE] = mode if opt_out.get(_MODE, mode) == mode else "off"
        for name in _LIMITS:
            if (limit := fields.get(name)) is not None:
                if type(limit) not in (int, float) or limit < 0 or limit % 1:
                    raise ValueError(f"{place}.{name} must be a whole number, 0 or more")
                opt_out[name] = min(int(limit), opt_out.get(name, int(limit)))
    return opt_out


def forbid_hand_off(opt_out: dict[str, Any]) -> bool:
    return _MODE in opt_out or any(opt_out.get(name) == 0 for name in _LIMITS)
