"""vLLM stores a response on the server that made it. Its id names that server, so any replica of the proxy finds it."""

import hashlib
import uuid

from kvtrie.proxy.bodies import Body
from kvtrie.proxy.pool import Engine, Pool


def with_id(body: Body, engine: Engine) -> Body:
    """vLLM makes `request_id` the response's id. A client's own is kept."""
    if "request_id" in body or body.get("store") is False:
        return body
    return body | {"request_id": f"resp_{uuid.uuid4().hex}{_suffix(engine)}"}


def holders(response_id: str, pool: Pool) -> list[Engine]:
    """The server that the id names, or else all, since any may have it."""
    return [engine for engine in pool.engines if response_id.endswith(_suffix(engine))] or pool.engines


def _suffix(engine: Engine) -> str:
    return "_" + hashlib.sha256(engine.url.encode()).hexdigest()[:12]
