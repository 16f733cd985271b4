"""What the operator sets for the engine."""

from dataclasses import dataclass
from typing import Literal

from kvtrie.engine.settings import Parsed, Settings


@dataclass(frozen=True, kw_only=True)
class RequestSettings(Parsed):
    """Which requests may share KV although kvtrie cannot tell that it is the same."""

    trust_media_uuids: bool = False
    harmless_fields: str = ""


@dataclass(frozen=True, kw_only=True)
class ConnectorSettings(Settings, RequestSettings):
    mode: Literal["off", "shadow", "read_only", "on"] = "on"
    hand_off_ttl: float | None = None
    trace: str | None = None
    share_lossy_kv: bool = False
    layerwise: bool = False
    hints: bool = True

    def ttl_of(self, hands_off: bool) -> float:
        """Zero leaves it to the nodes."""
        return (self.hand_off_ttl if hands_off else None) or self.ttl or 0.0

    @property
    def loads(self) -> bool:
        return self.mode in ("read_only", "on")

    @property
    def loads_lossy_kv(self) -> bool:
        return self.loads and self.quality != "exact"

    @property
    def stores(self) -> bool:
        return self.mode in ("shadow", "on")
