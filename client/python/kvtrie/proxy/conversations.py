"""Names a request's conversation by what all its turns share, so that replicas of the proxy need no shared state."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

from kvtrie.proxy.bodies import Body, object_at

# How much of a prompt without messages is its conversation's start. A shorter one is cheap to load on any server.
_FIRST_TOKENS = 1024
_FIRST_CHARACTERS = 4 * _FIRST_TOKENS
_BILLING_PREFIX = "x-anthropic-billing-header"  # Of a part that changes with each request, and that vLLM drops.


def key_of(body: Body, headers: Mapping[str, str]) -> bytes | None:
    session = body.get("session_id") or headers.get("X-Session-ID") or object_at(body, "vllm_xargs").get("session_id")
    if not (start := session or _first_turn(body) or _first_of_prompt(body)):
        return None
    return hashlib.sha256(json.dumps([body.get("model"), body.get("cache_salt"), start]).encode()).digest()


def _first_turn(body: Body) -> list[Any]:
    """All that comes before the model's first answer to the user, since many conversations share a system prompt."""
    messages = body.get("messages") or body.get("input")
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list):
        return []
    parts, has_user_spoken = _parts(body.get("system") or body.get("instructions")), False
    for message in itertools.takewhile(lambda each: isinstance(each, dict), messages):
        if has_user_spoken and message.get("role") not in ("user", "system", "developer"):
            break
        has_user_spoken |= message.get("role") == "user"
        parts += _parts(message.get("content"))
    return parts


def _parts(content: object) -> list[Any]:
    """Clients move `cache_control` from turn to turn, and write a text as a part only while it has that mark."""
    parts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            part = part.get("text") or {name: part[name] for name in sorted(part) if name != "cache_control"}
        if part and not (isinstance(part, str) and part.startswith(_BILLING_PREFIX)):
            parts.append(part)
    return parts


def _first_of_prompt(body: Body) -> object:
    prompt = body.get("token_ids") or body.get("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        prompt = prompt[0]
    length = _FIRST_CHARACTERS if isinstance(prompt, str) else _FIRST_TOKENS
    return prompt[:length] if isinstance(prompt, str | list) and len(prompt) >= length else None
