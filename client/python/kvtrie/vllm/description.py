"""How a server keys its prompts, as it tells the cluster. With that, a program needs no weights to find them."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from kvtrie import _native
from kvtrie.engine.connection import ModelFacts
from kvtrie.vllm.kv_layout import Frontend, Group, KVCacheLayout, Layer, Section
from kvtrie.vllm.messages import Adapter, Weights
from kvtrie.vllm.settings import ConnectorSettings

_FORMAT = 1

# Those that decide a key, or what is loaded. No path, address or credential is among them.
_SETTINGS = ("quality", "codec", "key_bits", "value_bits", "weights_id", "mode", "harmless_fields")


@dataclass(frozen=True)
class Description:
    settings: ConnectorSettings
    kv_layout: KVCacheLayout
    weights: Weights
    adapter: Adapter | None = None

    def text(self) -> str:
        """Servers that are alike give the same, so a fleet of them stores one."""
        described = {
            "format": _FORMAT,
            "settings": {name: getattr(self.settings, name) for name in _SETTINGS},
            "kv_layout": asdict(self.kv_layout),
            "weights": asdict(replace(self.weights, updates=0)),
            "adapter": self.adapter and asdict(replace(self.adapter, number=0)),
        }
        return json.dumps(described, sort_keys=True)

    @classmethod
    def parse(cls, text: bytes, own: ConnectorSettings) -> Self:
        """`own` gives the address and the credentials. Raises ValueError."""
        try:
            described = json.loads(text)
            if described["format"] != _FORMAT:
                raise ValueError(f"it is of the format {described['format']!a}")
            settings = asdict(own) | {name: described["settings"][name] for name in _SETTINGS}
            adapter = described["adapter"] and _made(Adapter, described["adapter"])
            kv_layout = _layout_of(described["kv_layout"])
            return cls(ConnectorSettings.parse(settings), kv_layout, _made(Weights, described["weights"]), adapter)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"this release of kvtrie cannot read a server's description: {error!r:.200}") from None

    def facts(self) -> dict[str, str]:
        """Servers share KV if all of these are the same."""
        settings, model, sections = self.settings, self.kv_layout.model, self.kv_layout.sections
        others = [(one.path, one.model.settings) for one in sections if one.path != "rows"]
        bits = "".join(f" {name}={width}" for name in ("key_bits", "value_bits") if (width := getattr(settings, name)))
        return {
            "weights": "/".join(filter(None, (model.checkpoint[:12], settings.weights_id, self.weights.version[:12]))),
            "settings": _digest(model.settings, others),
            "dtype": sections[0].dtype,
            "adapter": _digest(self.adapter.files, self.adapter.settings) if self.adapter else "none",
            "quality": settings.quality,
            "codec": f"turbo{bits}" if settings.codec == "turbo" else "default",  # The others share their keys.
        }


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def _made(kind: type[Any], given: dict[str, Any], **members: Any) -> Any:
    """Fields of a later release are passed over. One that changes the keys needs another format."""
    values = {one.name: given[one.name] for one in fields(kind) if one.name in given} | members
    for one in fields(kind):
        if one.type in (int, str, bool) and type(values.get(one.name, one.default)) is not one.type:
            raise ValueError(f"its {one.name} is of the wrong type")
    return kind(**values)


def _layout_of(given: dict[str, Any]) -> KVCacheLayout:
    sections = tuple(
        _made(
            Section,
            section,
            model=_made(ModelFacts, section["model"]),
            layers=tuple(_made(Layer, layer, scales=tuple(layer["scales"])) for layer in section["layers"]),
        )
        for section in given["sections"]
    )
    groups = tuple(_made(Group, group) for group in given["groups"])
    members = {"model": _made(ModelFacts, given["model"]), "frontend": _made(Frontend, given["frontend"])}
    kv_layout: KVCacheLayout = _made(KVCacheLayout, given, sections=sections, groups=groups, **members)
    sizes = [kv_layout.checkpoint_tokens, *(one.block_tokens for one in groups), *(one.tokens for one in sections)]
    if min(sizes) < 1 or not sections or not all(0 < one.rows <= _native.BLOCK_TOKENS for one in sections):
        raise ValueError("a size in it is out of range")
    return kv_layout
