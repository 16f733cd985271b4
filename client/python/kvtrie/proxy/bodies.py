"""The body that each stage gets, by vLLM's `kv_transfer_params` convention."""

import json
import math
from typing import Any

Body = dict[str, Any]

_PARAMS = "kv_transfer_params"
_MODE = "kvtrie"
_LIMIT = "max_offload_tokens"
_FOR_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}
# These shape only the output, and would contradict or multiply a prefill's one token.
_OUTPUT_FIELDS = ("max_completion_tokens", "min_tokens", "stream_options", "n", "best_of")


def parse(raw: bytes) -> Body:
    """A client's body, less the transfer parameters that are not its to set. Raises ValueError for a bad one."""
    try:
        body = json.loads(raw, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError("the body must be a JSON object")
    if opt_out := _opt_out_in(body.pop(_PARAMS, None)):
        body[_PARAMS] = opt_out
    if isinstance(extras := body.get("vllm_xargs"), dict):
        extras.pop(_PARAMS, None)  # vLLM merges these with the real ones.
    if body.get("use_beam_search") and (_opts_out(opt_out) or _opts_out(extras)):
        raise ValueError(f"use_beam_search cannot be combined with {_MODE} or {_LIMIT}: vLLM drops both from its beams")
    return body


def _opt_out_in(params: object) -> Body:
    """The transfer parameters that are a client's to set. A bad one is refused, since an engine might ignore it."""
    if params is None:
        return {}
    if not isinstance(params, dict):
        raise ValueError(f"{_PARAMS} must be an object")
    own = {name: params[name] for name in (_MODE, _LIMIT) if params.get(name) is not None}
    if not isinstance(own.get(_MODE, ""), str):
        raise ValueError(f'{_PARAMS}.{_MODE} must be a string, such as "off"')
    if type(limit := own.get(_LIMIT, 0)) is not int or limit < 0:
        raise ValueError(f"{_PARAMS}.{_LIMIT} must be a whole number, 0 or more")
    return own


def _opts_out(fields: object) -> bool:
    return isinstance(fields, dict) and (fields.get(_MODE) not in (None, "on") or _LIMIT in fields)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def can_hand_off(body: Body) -> bool:
    """False where a prefill would be wasted."""
    # A reply describes the hand-off of its first prompt alone.
    batched = any(_is_batch(body.get(name)) for name in ("prompt", "prompt_embeds"))
    # vLLM loads no KV for a prompt that it must score.
    echoed = body.get("echo") and ("messages" in body or body.get("logprobs") is not None)
    scored = echoed or body.get("prompt_logprobs") is not None
    # The room left for the prompt depends on max_tokens, so each stage would keep other tokens.
    fitted = body.get("truncate_prompt_tokens") == -1
    return not (batched or scored or fitted or body.get("use_beam_search"))


def _is_batch(prompt: object) -> bool:
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


def for_prefill(body: Body) -> Body:
    kept = {name: value for name, value in body.items() if name not in _OUTPUT_FIELDS}
    return kept | {"max_tokens": 1, "stream": False, _PARAMS: _FOR_PREFILL | body.get(_PARAMS, {})}


def for_decode(body: Body, prefill_reply: bytes) -> Body:
    """Raises ValueError if the reply describes no hand-off."""
    reply = json.loads(prefill_reply)
    params = reply.get(_PARAMS) if isinstance(reply, dict) else None
    if not params or not isinstance(params, dict):
        raise ValueError(f"its reply has no {_PARAMS}: does it run with --kv-transfer-config?")
    return body | {_PARAMS: params | body.get(_PARAMS, {})}
