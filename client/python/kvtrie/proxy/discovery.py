"""Keeps a pool's servers, and their health, up to date."""

import asyncio
import logging
import socket
from urllib.parse import urlsplit

import aiohttp

from kvtrie.proxy.pool import Engine, Pool
from kvtrie.proxy.settings import BY_DNS

_log = logging.getLogger(__name__)

_NO_ADDRESS = (socket.EAI_NONAME, socket.EAI_NODATA)


class Source:
    """One URL of the flags: a server, or a name with an address for each server."""

    def __init__(self, url: str, pool: Pool, session: aiohttp.ClientSession, interval: float) -> None:
        self._url, self._pool, self._session, self._interval = url, pool, session, interval
        self._watches: dict[str, tuple[Engine, asyncio.Task[None]]] = {}
        self._error: str | None = None

    async def refresh(self) -> None:
        """Returns once the new servers have had their first check. One that leaves ends its open requests."""
        if (urls := await self._resolve()) is None:
            return
        for url in self._watches.keys() - urls:
            engine, watch = self._watches.pop(url)
            watch.cancel()
            self._pool.engines.remove(engine)
            _log.info("%s has left %s", engine, self._url)
        name = urlsplit(self._url).netloc if self._url.startswith(BY_DNS) else None
        known = {engine.url for engine in self._pool.engines}
        new = [Engine(self._pool.role, url, name) for url in sorted(urls - known)]
        self._pool.engines += new
        for engine in new:
            self._watches[engine.url] = engine, asyncio.create_task(engine.watch(self._session, self._interval))
        await asyncio.gather(*(engine.check(self._session) for engine in new))

    async def follow(self) -> None:
        try:
            while True:
                await asyncio.sleep(self._interval)
                await self.refresh()
        finally:
            for _, watch in self._watches.values():
                watch.cancel()

    async def _resolve(self) -> set[str] | None:
        """None while DNS fails, which says nothing of the servers."""
        if not self._url.startswith(BY_DNS):
            return {self._url}
        url = urlsplit(self._url.removeprefix(BY_DNS))
        try:
            found = await asyncio.get_running_loop().getaddrinfo(url.hostname, None, type=socket.SOCK_STREAM)
        except OSError as error:
            if str(error) != self._error:
                _log.warning("cannot resolve %s: %s", self._url, error)
            self._error = str(error)
            return set() if error.errno in _NO_ADDRESS else None
        self._error = None
        # With both families, each server would count twice.
        hosts = {str(address[0]) for family, *_, address in found if family == socket.AF_INET}
        hosts = hosts or {f"[{address[0]}]" for *_, address in found}
        port = f":{url.port}" if url.port else ""
        return {f"{url.scheme}://{host}{port}{url.path}" for host in hosts}
