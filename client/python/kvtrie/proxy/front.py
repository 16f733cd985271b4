"""The routes that clients see."""

import asyncio
import logging
import time
import uuid

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from kvtrie.proxy import bodies, conversations, headers
from kvtrie.proxy.api_keys import ApiKeys
from kvtrie.proxy.pool import UPSTREAM_ERRORS, reason_of
from kvtrie.proxy.stages import Call, NoDecoderError, Stages
from kvtrie.proxy.stream_end import StreamEnd

_log = logging.getLogger(__name__)

# Named one by one, since vLLM also has routes that load adapters, replace weights and reset caches.
_STORED = bodies.RESPONSES + "/{id:[A-Za-z0-9_-][A-Za-z0-9_.:-]*}"  # No id may lead to another route.
_CANCEL = f"{_STORED}/cancel"
_DECODE_GETS = ("/v1/models", "/version", _STORED)
_DECODE_POSTS = ("/tokenize", "/detokenize", "/v1/embeddings", "/v1/messages/count_tokens", _CANCEL)
_REQUEST_ID = "X-Request-Id"


def application(stages: Stages, keys: ApiKeys, max_body_bytes: int) -> web.Application:
    front = _Front(stages, keys)
    app = web.Application(client_max_size=max_body_bytes, middlewares=[front.handle_unrouted])
    app.add_routes([web.get("/health", front.health), web.get("/metrics", front.metrics)])
    app.add_routes(web.get(path, front.forward, allow_head=False) for path in _DECODE_GETS)
    app.add_routes(web.post(path, front.forward) for path in bodies.GENERATING_ROUTES + _DECODE_POSTS)
    return app


def _error(request: web.Request, status: int, message: str) -> web.Response:
    """In the form that the route's clients read. It holds nothing private, so any web page may read it too."""
    is_anthropic = request.path.startswith(bodies.MESSAGES)
    kind = "invalid_request_error" if status < 500 else "api_error" if is_anthropic else "server_error"
    error = {"message": f"kvtrie proxy: {message}", "type": kind, "param": None, "code": status}
    body = {"type": "error", "error": error} if is_anthropic else {"error": error}
    return web.json_response(body, status=status, headers={"Access-Control-Allow-Origin": "*"})


def _is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def _call_of(request: web.Request, body: bodies.Body | None) -> Call:
    stored, conversation = request.match_info.get("id"), None
    if body is not None and request.path in bodies.GENERATING_ROUTES:
        conversation = conversations.key_of(body, request.headers)
        if request.path == bodies.RESPONSES and isinstance(previous := body.get("previous_response_id"), str):
            stored = previous
    sent = headers.for_engine(request.headers)
    if not (body and "request_id" in body):  # In vLLM the header would override it.
        sent.setdefault(_REQUEST_ID, uuid.uuid4().hex)
    return Call(request.method, request.path, str(request.rel_url), sent, body, conversation, stored)


class _Front:
    def __init__(self, stages: Stages, keys: ApiKeys) -> None:
        self._stages = stages
        self._keys = keys
        self._metrics = stages.metrics

    @web.middleware
    async def handle_unrouted(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPNotFound:
            routes = ", ".join(bodies.GENERATING_ROUTES)
            return _error(request, 404, f"{request.path} is not served; completions are at {routes}")
        except web.HTTPMethodNotAllowed as refusal:
            allowed = refusal.headers["Allow"]
        if _is_preflight(request):  # A server answers it, by its own --allowed-origins.
            return await self.forward(request)
        response = _error(request, 405, f"{request.path} takes {allowed}, not {request.method}")
        response.headers["Allow"] = allowed
        return response

    async def health(self, _: web.Request) -> web.Response:
        prefillers, decoders = self._stages.prefillers, self._stages.decoders
        state: dict[str, dict[str, object]] = {
            pool.role: {"healthy": len(pool.healthy()), "servers": len(pool.engines)} for pool in (prefillers, decoders)
        }
        if paused := {engine.url: engine.hand_off_error for engine in prefillers.engines if engine.hand_off_error}:
            state[prefillers.role]["paused"] = paused
        return web.json_response(state, status=200 if decoders.healthy() else 503)

    async def metrics(self, _: web.Request) -> web.Response:
        series = generate_latest(self._metrics.registry)
        return web.Response(body=series, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def forward(self, request: web.Request) -> web.StreamResponse:
        end = StreamEnd()
        try:
            response = await self._respond(request, end)
        except RecursionError:  # Writing JSON takes a deeper stack than reading it did.
            response = _error(request, 400, "the body is nested too deeply")
        except _BrokenReplyError:
            self._metrics.requests["broken"].inc()
            # A clean end would pass a part of the text off as the whole.
            if request.transport:
                request.transport.close()
            raise asyncio.CancelledError from None
        except (asyncio.CancelledError, ConnectionError):
            self._metrics.requests[_outcome(end.status) if end.is_reached else "cancelled"].inc()
            raise asyncio.CancelledError from None
        self._metrics.requests[_outcome(response.status)].inc()
        return response

    async def _respond(self, request: web.Request, end: StreamEnd) -> web.StreamResponse:
        # A browser sends no key with a preflight.
        if not _is_preflight(request) and not self._keys.admit(request.headers.get("Authorization", "")):
            refusal = _error(request, 401, "the API key is missing or wrong: send it as Authorization: Bearer KEY")
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        has_body = request.method == "POST" and "id" not in request.match_info
        try:
            call = _call_of(request, bodies.parse(await request.read()) if has_body else None)
        except web.HTTPRequestEntityTooLarge:
            limit = f"{request.client_max_size:,} bytes (--max-body-mib)"
            return _error(request, 413, f"the body is past the limit of {limit}")
        except web.RequestPayloadError:
            return _error(request, 400, "the body does not match its Content-Encoding or Transfer-Encoding")
        except ValueError as error:
            return _error(request, 400, str(error))
        try:
            return await self._relay(request, call, end)
        except NoDecoderError as error:
            return _error(request, error.status, str(error))

    async def _relay(self, request: web.Request, call: Call, end: StreamEnd) -> web.StreamResponse:
        start = time.monotonic()
        if completion := call.method == "POST" and call.route in bodies.GENERATING_ROUTES:
            call = await self._stages.prefill(call)
        async with self._stages.decode(call) as (reply, chunk):
            if completion and reply.ok:
                self._metrics.first_byte_seconds.observe(time.monotonic() - start)
            end.status = reply.status
            response = web.StreamResponse(status=reply.status, headers=headers.for_client(reply.headers))
            if _REQUEST_ID in call.headers:
                response.headers.setdefault(_REQUEST_ID, call.headers[_REQUEST_ID])
            await response.prepare(request)
            while chunk:
                end.follow(chunk, is_last=reply.content.at_eof())
                await response.write(chunk)  # Waits for a slow client, and so holds the server back.
                try:
                    chunk = await reply.content.readany()
                except UPSTREAM_ERRORS as error:
                    _log.warning("the reply of decode server %s broke off: %s", reply.url.origin(), reason_of(error))
                    raise _BrokenReplyError from None
        return response


def _outcome(status: int) -> str:
    return "5xx" if status >= 500 else "4xx" if status >= 400 else "2xx"


class _BrokenReplyError(Exception):
    """The server failed after the client had got a part of its reply."""
