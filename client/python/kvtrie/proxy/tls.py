"""TLS to clients, and to servers."""

import asyncio
import logging
import ssl
from pathlib import Path

_log = logging.getLogger(__name__)


def for_servers(authority: Path | None) -> ssl.SSLContext:
    """Trusts `authority` alone, or without one the system's. Raises ValueError for a bad file."""
    try:
        return ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise ValueError(f"--server-ca {authority} is no readable PEM certificate: {error.strerror}") from None


class Certificate:
    """The proxy's own. Raises ValueError for bad files."""

    def __init__(self, chain: Path, key: Path) -> None:
        self._chain, self._key = chain, key
        self._seen = self._contents()
        self._newest = self._load()
        self.context = self._load()
        self.context.sni_callback = lambda connection, *_: setattr(connection, "context", self._newest)

    async def follow_renewals(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            if (contents := await asyncio.to_thread(self._contents)) != self._seen:
                self._seen = contents
                try:
                    self._newest = self._load()
                    _log.info("took up the renewed certificate")
                except ValueError as error:
                    _log.warning("the old certificate stays in use: %s", error)

    def _contents(self) -> tuple[bytes, bytes] | None:
        try:
            return self._chain.read_bytes(), self._key.read_bytes()
        except OSError:
            return None

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self._chain, self._key, password="")  # Without one, OpenSSL would ask the terminal.
        except OSError as error:
            raise ValueError(
                f"--tls-cert {self._chain} and --tls-key {self._key} must be a PEM certificate "
                f"and its unencrypted key: {error.strerror}"
            ) from None
        return context
