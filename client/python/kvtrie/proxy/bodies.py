"""The body that each stage gets, by vLLM's `kv_transfer_params` convention."""

import json
import math
from typing import Any

from kvtrie.proxy import opt_outs

Body = dict[str, Any]

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
_TOKENS_IN = "/inference/v1/generate"
GENERATING_ROUTES = ("/v1/completions", "/v1/chat/completions", RESPONSES, MESSAGES, _TOKENS_IN)

_PARAMS = "kv_transfer_params"
_HINTS = "kv_hints"
_SAMPLING = "sampling_params"  # Of tokens-in alone.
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
    """A client's body, whose transfer parameters are its opt-out and hints alone. Raises ValueError for a bad one."""
    try:
        body = json.loads(raw, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError("the body must be a JSON object")
    if not isinstance(params := body.pop(_PARAMS, None), dict | None):
        raise ValueError(f"{_PARAMS} must be an object")
    places = {_PARAMS: params or {}}
    for name, extras in {
        "vllm_xargs": object_at(body, "vllm_xargs"),
        f"{_SAMPLING}.extra_args": object_at(object_at(body, _SAMPLING), "extra_args"),
    }.items():
        places |= {name: extras, f"{name}.{_PARAMS}": object_at(extras, _PARAMS)}
        extras.pop(_PARAMS, None)  # vLLM takes these for the real ones.
    if opt_out := opt_outs.strictest(places):
        body[_PARAMS] = opt_out  # Only this place is read on every route.
    for name, fields in places.items():
        if name.endswith(_PARAMS) and _HINTS in fields:
            body[_PARAMS] = opt_out | {_HINTS: fields[_HINTS]}
    if body.get("use_beam_search") and opt_out:
        raise ValueError(f"use_beam_search cannot be combined with {' or '.join(opt_out)}: vLLM's beams would lack it")
    return body


def object_at(body: Body, name: str) -> Body:
    """Empty for a field of another type, which is the server's to refuse."""
    return value if isinstance(value := body.get(name), dict) else {}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def can_hand_off(route: str, body: Body) -> bool:
    """False where a prefill would be wasted."""
    if opt_outs.forbid_hand_off(body.get(_PARAMS, {})):
        return False
    # vLLM loads no KV for a prompt that it must score.
    if route == _TOKENS_IN:
        sampling = object_at(body, _SAMPLING)
        scored = any(sampling.get(name) is not None for name in ("prompt_logprobs", "prompt_logprob_token_ids"))
        return not (scored or sampling.get("skip_reading_prefix_cache"))
    echoed = body.get("echo") and ("messages" in body or body.get("logprobs") is not None)
    scored = echoed or body.get("prompt_logprobs") is not None
    # A reply describes the hand-off of its first prompt alone.
    batched = any(_is_batch(body.get(name)) for name in ("prompt", "prompt_embeds"))
    # The room left for the prompt depends on max_tokens, so each stage would keep other tokens.
    fitted = body.get("truncate_prompt_tokens") == -1 or body.get("truncation", "disabled") != "disabled"
    # Only the decode server that stores a response knows its text.
    continued = body.get("previous_response_id") is not None
    return not (scored or batched or fitted or continued or body.get("use_beam_search"))


def _is_batch(prompt: object) -> bool:
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


def for_prefill(route: str, body: Body) -> Body:
    one_token: Body = {"max_tokens": 1}
    if route == RESPONSES:
        one_token = {"max_output_tokens": 1, "store": False, "background": False}
    elif route == _TOKENS_IN:
        one_token = {_SAMPLING: _without_output_fields(object_at(body, _SAMPLING)) | one_token}
    return _without_output_fields(body) | one_token | {"stream": False, _PARAMS: _FOR_PREFILL | body.get(_PARAMS, {})}


def _without_output_fields(body: Body) -> Body:
    return {name: value for name, value in body.items() if name not in _OUTPUT_FIELDS}


def hand_off_in(prefill_reply: bytes) -> Body:
    """Empty if the reply describes none. Raises ValueError if it is not JSON."""
    reply = json.loads(prefill_reply)
    return object_at(reply, _PARAMS) if isinstance(reply, dict) else {}


def for_decode(body: Body, hand_off: Body) -> Body:
    return body | {_PARAMS: hand_off | body.get(_PARAMS, {})}
