"""`kvtrie lookup` by HTTP."""

import asyncio
import contextlib
import ipaddress
from http import HTTPStatus
from typing import Any

from aiohttp import web

from kvtrie.prompts.query import parse_json
from kvtrie.prompts.service import MOST_BODY_BYTES, MOST_CALLS, RefusalError, Service

_BODY_SECONDS = 10.0


def application(service: Service) -> web.Application:
    places = asyncio.Semaphore(MOST_CALLS)

    async def look_up(request: web.Request) -> web.Response:
        try:
            token = await _admit(service, request)
            if places.locked():
                raise RefusalError(HTTPStatus.TOO_MANY_REQUESTS, f"{MOST_CALLS} lookups are under way")
            async with places:
                return web.json_response(await service.look_up(token, await _body_of(request)))
        except RefusalError as refusal:
            return web.json_response({"error": {"message": str(refusal)}}, status=refusal.status)

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    app = web.Application(client_max_size=MOST_BODY_BYTES)
    app.add_routes([web.post("/v1/lookup", look_up), web.get("/health", health)])
    return app


async def _admit(service: Service, request: web.Request) -> str:
    # A web page runs as the user too, and may have its own name resolve to loopback.
    if service.is_for_own_user and ("Origin" in request.headers or not _names_loopback(request)):
        raise RefusalError(
            HTTPStatus.FORBIDDEN, "without TLS it answers no web page, and only as localhost or by address"
        )
    peer, own = (request.get_extra_info(name) for name in ("peername", "sockname"))
    if peer is None or own is None:
        raise RefusalError(HTTPStatus.BAD_REQUEST, "the connection has closed")
    return await service.admit(request.headers.get("Authorization", ""), peer[:2], own[:2])


def _names_loopback(request: web.Request) -> bool:
    with contextlib.suppress(ValueError):
        return request.url.host == "localhost" or ipaddress.ip_address(request.url.host or "").is_loopback
    return False


async def _body_of(request: web.Request) -> Any:
    try:
        return parse_json(await asyncio.wait_for(request.read(), _BODY_SECONDS), "the body")
    except web.HTTPRequestEntityTooLarge:
        raise RefusalError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a body may have {MOST_BODY_BYTES} bytes") from None
    except TimeoutError:
        raise RefusalError(HTTPStatus.REQUEST_TIMEOUT, f"the body has not come within {_BODY_SECONDS:g} s") from None
    except ValueError as error:
        raise RefusalError(HTTPStatus.BAD_REQUEST, error) from None
