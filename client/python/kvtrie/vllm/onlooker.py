"""Finds and holds a server's prompts by the connector's own keys, and leaves no mark on hit rates."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from kvtrie import _native
from kvtrie.vllm.keys import keyed
from kvtrie.vllm.kv_layout import KVCacheLayout, Section
from kvtrie.vllm.lookups import Lookups
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.tracked import Found, Tracked

_NO_TOKEN = 2**32 - 1


class ClusterError(OSError):
    """`reason` is that of an outcome, such as `unavailable` or `denied`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(f"{reason}: {message}")
        self.reason = reason


def check(reason: str, message: str) -> None:
    if reason not in ("ok", "not_found"):
        raise ClusterError(reason, message)


def trouble_of(found: Found) -> str | None:
    """The reason for which the cluster may have more than was found."""
    reasons = (one.reason for one in found.leases if isinstance(one, _native.Outcome))
    return next((reason for reason in reasons if reason not in ("ok", "not_found")), None)


def hold_name(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8])


@dataclass(frozen=True, kw_only=True)
class _Peeking(ConnectorSettings):
    @property
    def peeks(self) -> bool:
        return True


class Onlooker:
    """Any thread may call, and each call waits for the nodes."""

    def __init__(self, settings: ConnectorSettings, kv_layout: KVCacheLayout) -> None:
        self._lookups = Lookups(_Peeking(**asdict(settings)), kv_layout)
        self._kv_layout, self._timeout = kv_layout, settings.timeout

    def find(self, tracked: Tracked) -> Found:
        found = self._lookups.start(tracked).result()
        if not tracked.is_keyed:
            raise ValueError("the prompt cannot be keyed, and the log says why")
        return found

    def hold(self, tracked: Tracked, name: int, seconds: float = 0, before: Found | None = None) -> int:
        """Returns the hit that it keeps, for `seconds` or else by a pin. What `before` lacked is the holder's own."""
        found = self.find(tracked)
        for section, prompt in self._keyed(tracked, found):
            own_from = _NO_TOKEN
            if before is not None and section.path != "states":
                own_from = before.rows // section.tokens * section.rows
            elif before is not None and found.tokens > before.tokens:
                own_from = 0
            client = self._lookups.clients[section.path]
            held, (reason, message) = _native.hold(client, prompt, name, seconds, own_from, self._timeout)
            check(reason, message)
            if reason != "ok":
                raise ClusterError(reason, f"all but {held} rows of it went meanwhile")
        if reason_of_lookup := trouble_of(found):
            raise ClusterError(reason_of_lookup, f"only {found.tokens} tokens are kept, and the cluster may have more")
        return found.tokens

    def end_hold(self, name: int, end: _native.HoldEnd) -> None:
        check(*_native.end_hold(self._lookups.client, name, end, self._timeout))

    def explain(self, tracked: Tracked, length: int) -> tuple[Section, _native.Explanation]:
        """Of the section whose stored prefix is the shortest. Rows come before states."""
        prompt, clients = tracked.prompt(length), self._lookups.clients
        sections = self._kv_layout.paged or self._kv_layout.sections
        explained = [(one, _native.explain(clients[one.path], keyed(one, prompt), self._timeout)) for one in sections]
        return min(explained, key=lambda pair: pair[1].tokens // pair[0].rows * pair[0].tokens)

    def close(self) -> None:
        self._lookups.close()

    def _keyed(self, tracked: Tracked, found: Found) -> Iterator[tuple[Section, _native.Prompt]]:
        for section in self._kv_layout.sections:
            if length := found.tokens if section.path == "states" else found.rows:
                yield section, keyed(section, replace(tracked.prompt(length), trimmed_blocks=found.trimmed_blocks))
