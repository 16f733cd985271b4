"""Follows the published profile for an engine that needs its own copy of one."""

import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from kvtrie import _native
from kvtrie.engine.containment import Containment


class ProfileCopier:
    """The client must have a `published_checkpoint`. `copy` raises ValueError for a profile that it cannot use."""

    def __init__(self, client: _native.ClientBase, copy: Callable[[Path], Path]) -> None:
        self._client, self._copy = client, copy
        self._thread = threading.Thread()
        self._guard = Containment("kvtrie does not take up the published profile")

    def poll(self) -> None:
        """It never waits, since a copy takes seconds."""
        if not self._thread.is_alive() and (published := self._client.take_published()) is not None:
            self._thread = threading.Thread(target=self._use, args=[published], name="kvtrie-profile")
            self._thread.start()

    def _use(self, published: bytes) -> None:
        with self._guard, tempfile.NamedTemporaryFile(suffix=".kvprofile") as file:
            file.write(published)
            file.flush()
            self._client.use_profile(self._copy(Path(file.name)) if published else None)
