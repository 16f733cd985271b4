"""Brings a client's series to Prometheus."""

import re
import socket
import threading
import weakref
from collections.abc import Callable, Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from kvtrie import _native


class CounterTap:
    """For an engine that gathers the counters of its processes on a page of its own."""

    def __init__(self, clients: Iterable[_native.ClientBase | None]) -> None:
        self._clients = [client for client in clients if client is not None]
        self._seen: dict[str, float] = {}

    def take(self) -> dict[str, float]:
        """How much each has risen, by its name and labels as on a page. The first time, that is all of them."""
        totals: dict[str, float] = {}
        for client in self._clients:
            for series, value in re.findall(r"^(\w+_total\S*) (\S+)$", client.metrics(), re.MULTILINE):
                totals[series] = totals.get(series, 0.0) + float(value)
        seen, self._seen = self._seen, totals
        return {series: total - seen.get(series, 0.0) for series, total in totals.items() if total != seen.get(series)}


def serve(series: Callable[[], str], address: str, owner: object) -> None:
    """At http://ADDRESS/metrics, for as long as `owner` lives."""
    parts = re.fullmatch(r"\[?(.+?)]?:(\d{1,5})", address)
    if parts is None or int(parts[2]) > 65535:
        raise ValueError(f"metrics_listen must be HOST:PORT, not {address!r}")

    class Page(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if self.path != "/metrics":
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(series().encode())
            return None

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if address.startswith("[") else socket.AF_INET

    try:
        server = Server((parts[1], int(parts[2])), Page)
    except OSError as error:
        raise ValueError(f"cannot serve metrics on {address}: {error.strerror}") from None

    def stop() -> None:
        server.shutdown()
        server.server_close()

    threading.Thread(target=server.serve_forever, args=[0.1], name="kvtrie-metrics", daemon=True).start()
    weakref.finalize(owner, stop).atexit = False
