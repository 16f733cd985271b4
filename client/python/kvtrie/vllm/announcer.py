"""Keeps a server's description in the cluster, under its served name and those of its adapters."""

import logging
import threading
from collections.abc import Callable

from kvtrie import _native
from kvtrie.engine.containment import Containment
from kvtrie.vllm.description import Description
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.messages import Adapter, Weights
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.tracked import Tracked

# A description goes unless it is renewed, and a renewal also brings back one that the nodes have lost.
LIFE_SECONDS, RENEWAL_SECONDS = 30.0, 10.0

_RETRY_SECONDS = 2.0
_MOST_ADAPTERS = 64


class Announcer:
    """It has a thread, since an idle engine takes no step. `weights` gives None once the connector is off."""

    def __init__(
        self,
        settings: ConnectorSettings,
        kv_layout: KVCacheLayout,
        client: _native.ClientBase,
        weights: Callable[[], Weights | None],
    ) -> None:
        self._settings, self._kv_layout, self._client, self._weights = settings, kv_layout, client, weights
        self._adapters: dict[str, Adapter] = {}  # The most recently used comes last. It is replaced, and not changed.
        self._is_due, self._is_closed, self._trouble = threading.Event(), False, "ok"
        self._guard = Containment("kvtrie cannot describe this server to the cluster")
        self._thread = threading.Thread(target=self._run, name="kvtrie-announcer", daemon=True)
        self._thread.start()

    def renew(self) -> None:
        self._is_due.set()

    def note_adapter(self, tracked: Tracked) -> None:
        """A scheduler learns of an adapter only from a request."""
        if tracked.adapter is not None:
            name, known = tracked.request.lora_request.lora_name, self._adapters
            others = [item for item in known.items() if item[0] != name]
            self._adapters = dict([*others[1 - _MOST_ADAPTERS :], (name, tracked.adapter)])
            if known.get(name) != tracked.adapter:
                self.renew()

    def close(self) -> None:
        self._is_closed = True
        self.renew()
        self._thread.join()

    def _run(self) -> None:
        while not self._is_closed and (weights := self._weights()) is not None:
            with self._guard:
                self._announce(weights)
            if self._trouble == "denied" and not self._settings.stores:  # Each try would count as a refused caller.
                return
            self._is_due.wait(RENEWAL_SECONDS if self._trouble in ("ok", "denied") else _RETRY_SECONDS)
            self._is_due.clear()

    def _announce(self, weights: Weights) -> None:
        for name, adapter in [(self._kv_layout.model.name, None), *self._adapters.items()]:
            text = Description(self._settings, self._kv_layout, weights, adapter).text()
            reason, message = _native.put_description(self._client, name, text, LIFE_SECONDS, _RETRY_SECONDS)
            if reason not in ("ok", self._trouble):
                logging.getLogger("vllm.kvtrie").info(
                    "kvtrie lookup, pin and explain cannot find this server for now (%s): %s", reason, message
                )
            self._trouble = reason
            if reason != "ok" or self._is_closed:
                return
