"""Sends a request to a prefill server, and to a decode server."""

import io
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

import aiohttp
from multidict import CIMultiDict

from kvtrie.proxy import bodies, response_ids
from kvtrie.proxy.metrics import Metrics
from kvtrie.proxy.pool import UPSTREAM_ERRORS, Engine, Pool, reason_of
from kvtrie.proxy.settings import Settings

_log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
_DECODE_ATTEMPTS = 3  # A request that crashes its server must not crash the whole pool.
_NO_CONNECTOR = "its reply has no kv_transfer_params, so its connector is missing or off"


class NoDecoderError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Call:
    method: str
    route: str
    path: str  # With its query.
    headers: CIMultiDict[str]
    body: bodies.Body | None
    conversation: bytes | None
    stored_response: str | None  # The id of one that the decode server must have.


class Stages:
    """Cancelling a caller closes its connection to the server, which makes vLLM abort the request."""

    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self.prefillers, self.decoders = Pool("prefill"), Pool("decode")
        self.metrics = Metrics(self.prefillers, self.decoders)
        self._session = session
        self._trial_interval = settings.trial_interval
        self._prefill_timeout = aiohttp.ClientTimeout(total=settings.prefill_timeout, connect=_CONNECT_SECONDS)
        self._decode_timeout = aiohttp.ClientTimeout(sock_read=settings.decode_timeout, connect=_CONNECT_SECONDS)

    async def prefill(self, call: Call) -> Call:
        """The call for decode: with the hand-off, or unchanged if there is none."""
        outcomes = self.metrics.prefills
        if call.body is None or not bodies.can_hand_off(call.route, call.body) or not self.decoders.healthy():
            outcomes["skipped"].inc()
            return call
        healthy = self.prefillers.healthy()
        if not (able := [engine for engine in healthy if engine.takes_prefill]):
            outcomes["paused" if healthy else "no_server"].inc()
            return call
        engine, start = self.prefillers.choose(able, call.conversation), time.monotonic()
        try:
            shortened = replace(call, body=bodies.for_prefill(call.route, call.body))
            async with self._send(engine, shortened, self._prefill_timeout) as reply:
                contents = await reply.read()
            if 400 <= reply.status < 500:
                # Decode judges the request as the client wrote it.
                _log.info("%s refused a request with status %d", engine, reply.status)
                outcomes["refused"].inc()
                return call
            engine.next_trial = time.monotonic() + self._trial_interval
            if reply.status != 200:
                raise ValueError(f"status {reply.status}")
            if not (hand_off := bodies.hand_off_in(contents)):
                engine.count_hand_off(_NO_CONNECTOR)
                raise ValueError(_NO_CONNECTOR)
        except (*UPSTREAM_ERRORS, ValueError) as error:
            _log.warning("%s failed, so decode serves the request alone: %s", engine, reason_of(error))
            outcomes["timeout" if isinstance(error, TimeoutError) else "failed"].inc()
            return call
        if fault := hand_off.get("kvtrie_error"):
            engine.count_hand_off(str(fault))
            outcomes["not_stored"].inc()
        elif hand_off.get("kvtrie_tokens") == 0:  # For a reason of the request's own, which says nothing of the server.
            outcomes["not_stored"].inc()
        else:
            engine.count_hand_off(None)
            outcomes["done"].inc()
            self.metrics.prefill_seconds.observe(time.monotonic() - start)
        return replace(call, body=bodies.for_decode(call.body, hand_off))

    @asynccontextmanager
    async def decode(self, call: Call) -> AsyncIterator[tuple[aiohttp.ClientResponse, bytes]]:
        """A reply with its first bytes. vLLM sends a stream's headers before any work, so those prove nothing."""
        seeks = call.stored_response
        left = list(response_ids.holders(seeks, self.decoders) if seeks else self.decoders.engines)
        failures = 0
        failure = NoDecoderError(503, f"no decode server {'that may have that response ' if seeks else ''}is healthy")

        def able() -> list[Engine]:
            return [engine for engine in left if engine.healthy and failures < _DECODE_ATTEMPTS]

        while among := able():
            self.metrics.retries.inc(1 if failures else 0)
            left.remove(engine := self.decoders.choose(among, call.conversation))
            async with AsyncExitStack() as held:
                try:
                    reply = await held.enter_async_context(self._send_to_decoder(engine, call))
                    first = await reply.content.readany()
                except UPSTREAM_ERRORS as error:
                    _log.warning("%s failed: %s", engine, reason_of(error))
                    late, failures = isinstance(error, TimeoutError), failures + 1
                    failure = NoDecoderError(504 if late else 502, f"decode {'timed out' if late else 'failed'}")
                    continue
                if seeks and reply.status == 404 and (failures or able()):
                    continue  # Another server may have it, or one that has failed.
                failures += 1
                if not seeks and reply.status >= 500 and able():
                    _log.warning("%s failed: status %d", engine, reply.status)
                    continue
                yield reply, first
                return
        raise failure

    def _send_to_decoder(self, engine: Engine, call: Call) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        if call.route == bodies.RESPONSES and call.body is not None:
            call = replace(call, body=response_ids.with_id(call.body, engine))
        return self._send(engine, call, self._decode_timeout)

    @asynccontextmanager
    async def _send(
        self, engine: Engine, call: Call, limits: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        # As a file, so that a large body is written in pieces.
        data = None if call.body is None else io.BytesIO(json.dumps(call.body).encode())
        request = engine.request(self._session, call.method, call.path, call.headers, data=data, timeout=limits)
        with engine.serving():
            async with request as reply:
                yield reply
