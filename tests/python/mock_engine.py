"""Stands in for a vLLM server behind the proxy. A test replaces `answer` to make it misbehave."""

import asyncio
import json
import threading
from dataclasses import dataclass

from aiohttp import web

HAND_OFF = {"do_remote_prefill": True, "kvtrie_tokens": 7, "kvtrie_quality": "exact"}
PIECES = ["one", " two", " three"]


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict | None
    cancelled: bool = False


def reply_with(text, **more):
    choice = {"index": 0, "text": text, "delta": {"content": text}, "message": {"role": "assistant", "content": text}}
    return {"id": "x", "choices": [choice], **more}


def event(text):
    return f"data: {json.dumps(reply_with(text))}\n\n".encode()


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


async def answer_well(request, body):
    if request.method == "OPTIONS":
        return web.Response(headers={"Access-Control-Allow-Origin": "http://page"})
    if request.path == "/v1/models":
        return web.json_response({"data": [{"id": "m"}]})
    if body.get("kv_transfer_params", {}).get("do_remote_decode"):
        return web.json_response(reply_with(PIECES[0], kv_transfer_params=HAND_OFF))
    if not body.get("stream"):
        return web.json_response(reply_with("".join(PIECES)))
    response = await open_stream(request)
    for piece in PIECES:
        await response.write(event(piece))
    await response.write(b"data: [DONE]\n\n")
    return response


class MockEngine:
    def __init__(self, host="127.0.0.1", port=0, tls=None):
        self.reset()
        self._host, self.port, self._tls = host, port, tls
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"

    def reset(self):
        self.seen = []
        self.answer = answer_well
        self.health = 200

    def start(self):
        async def listen():
            app = web.Application(client_max_size=1 << 24)
            app.add_routes([web.get("/health", self._health), web.route("*", "/{path:.*}", self._handle)])
            self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
            await self._runner.setup()
            await web.TCPSite(self._runner, self._host, self.port, ssl_context=self._tls).start()
            self.port = self._runner.addresses[0][1]

        asyncio.run_coroutine_threadsafe(listen(), self._loop).result()

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _health(self, _):
        return web.Response(status=self.health)

    async def _handle(self, request):
        body = await request.json() if request.can_read_body else None
        seen = Seen(request.path_qs, {name.lower(): value for name, value in request.headers.items()}, body)
        self.seen.append(seen)
        try:
            return await self.answer(request, body)
        except (asyncio.CancelledError, ConnectionError):
            seen.cancelled = True
            raise
