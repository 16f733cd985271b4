"""The routes that clients see."""

import asyncio
import logging
import time
import uuid

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from kvtrie.proxy import bodies, headers
from kvtrie.proxy.api_keys import ApiKeys
from kvtrie.proxy.pool import UPSTREAM_ERRORS, reason_of
from kvtrie.proxy.stages import Call, NoDecoderError, Stages

_log = logging.getLogger(__name__)

_COMPLETIONS = ("/v1/completions", "/v1/chat/completions")
# Named one by one, since vLLM also has routes that load adapters, replace weights and reset caches.
_DECODE_GETS = ("/v1/models", "/version")
_DECODE_POSTS = (
    "/tokenize",
    "/detokenize",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
)
_REQUEST_ID = "X-Request-Id"


def application(stages: Stages, keys: ApiKeys, max_body_bytes: int) -> web.Application:
    front = _Front(stages, keys)
    app = web.Application(client_max_size=max_body_bytes, middlewares=[_explain_routing])
    app.add_routes([web.get("/health", front.health), web.get("/metrics", front.metrics)])
    app.add_routes(web.get(path, front.forward, allow_head=False) for path in _DECODE_GETS)
    app.add_routes(web.post(path, front.forward) for path in _COMPLETIONS + _DECODE_POSTS)
    return app


def _error(status: int, message: str) -> web.Response:
    """In the form that OpenAI's clients read."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": f"kvtrie proxy: {message}", "type": kind, "param": None, "code": status}
    return web.json_response({"error": error}, status=status)


@web.middleware
async def _explain_routing(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound:
        return _error(404, f"{request.path} is not served; completions are at {' and '.join(_COMPLETIONS)}")
    except web.HTTPMethodNotAllowed as refusal:
        response = _error(405, f"{request.path} takes {refusal.headers['Allow']}, not {request.method}")
        response.headers["Allow"] = refusal.headers["Allow"]
        return response


class _Front:
    def __init__(self, stages: Stages, keys: ApiKeys) -> None:
        self._stages = stages
        self._keys = keys
        self._metrics = stages.metrics

    async def health(self, _: web.Request) -> web.Response:
        pools = (self._stages.prefillers, self._stages.decoders)
        counts = {pool.role: {"healthy": len(pool.healthy()), "servers": len(pool.engines)} for pool in pools}
        return web.json_response(counts, status=200 if self._stages.decoders.healthy() else 503)

    async def metrics(self, _: web.Request) -> web.Response:
        series = generate_latest(self._metrics.registry)
        return web.Response(body=series, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def forward(self, request: web.Request) -> web.StreamResponse:
        try:
            response = await self._respond(request)
        except _BrokenReplyError:
            self._metrics.requests["broken"].inc()
            # A clean end would pass a part of the text off as the whole.
            if request.transport:
                request.transport.close()
            raise asyncio.CancelledError from None
        except (asyncio.CancelledError, ConnectionError):
            self._metrics.requests["cancelled"].inc()
            raise asyncio.CancelledError from None
        self._metrics.requests["5xx" if response.status >= 500 else "4xx" if response.status >= 400 else "2xx"].inc()
        return response

    async def _respond(self, request: web.Request) -> web.StreamResponse:
        if not self._keys.admit(request.headers.get("Authorization", "")):
            refusal = _error(401, "the API key is missing or wrong: send it as Authorization: Bearer KEY")
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        try:
            body = bodies.parse(await request.read()) if request.method == "POST" else None
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"the body is past the limit of {request.client_max_size:,} bytes (--max-body-mib)")
        except web.RequestPayloadError:
            return _error(400, "the body does not match its Content-Encoding or Transfer-Encoding")
        except ValueError as error:
            return _error(400, str(error))
        call = Call(request.method, str(request.rel_url), headers.for_engine(request.headers), body)
        if not (body and "request_id" in body):  # In vLLM the header would override it.
            call.headers.setdefault(_REQUEST_ID, uuid.uuid4().hex)
        try:
            return await self._relay(request, call)
        except NoDecoderError as error:
            return _error(error.status, str(error))

    async def _relay(self, request: web.Request, call: Call) -> web.StreamResponse:
        start = time.monotonic()
        if completion := request.path in _COMPLETIONS:
            call = await self._stages.prefill(call)
        async with self._stages.decode(call) as (reply, chunk):
            if completion and reply.ok:
                self._metrics.first_byte_seconds.observe(time.monotonic() - start)
            response = web.StreamResponse(status=reply.status, headers=headers.for_client(reply.headers))
            if _REQUEST_ID in call.headers:
                response.headers.setdefault(_REQUEST_ID, call.headers[_REQUEST_ID])
            await response.prepare(request)
            while chunk:
                await response.write(chunk)  # Waits for a slow client, and so holds the server back.
                try:
                    chunk = await reply.content.readany()
                except UPSTREAM_ERRORS as error:
                    _log.warning("the reply of decode server %s broke off: %s", reply.url.origin(), reason_of(error))
                    raise _BrokenReplyError from None
        return response


class _BrokenReplyError(Exception):
    """The server failed after the client had got a part of its reply."""
