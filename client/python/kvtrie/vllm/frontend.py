"""Hooks in vLLM's front end, for what it knows of a request and does not pass on to a connector."""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvtrie.engine.containment import Containment
from kvtrie.engine.wrapping import wrap
from kvtrie.vllm.request_params import MEDIA_ARE_HASHED, opt_out_of

_rendering = threading.local()


def keyable_tokens(request: Any) -> int:
    """How many of a Request's first tokens have KV that its tokens and the identifiers of its media decide."""
    if (request.sampling_params.extra_args or {}).get(MEDIA_ARE_HASHED) is True:
        return sys.maxsize
    return min((feature.mm_position.offset for feature in request.mm_features), default=sys.maxsize)


@functools.cache
def install() -> None:
    """Changes nothing in a server without a KV connector."""
    from vllm.renderers.base import BaseRenderer
    from vllm.v1.engine.input_processor import InputProcessor

    choose_uuids, render_media = BaseRenderer._process_mm_uuids, BaseRenderer._process_multimodal
    initialise, make_request = InputProcessor.__init__, InputProcessor.process_inputs

    @functools.wraps(choose_uuids)
    def note_uuids(*args: Any, **kwargs: Any) -> Any:
        # With its own caches off, vLLM numbers the media itself, and each server from 1.
        uuids = choose_uuids(*args, **kwargs)
        _rendering.is_hashed = all(uuid is None for own in uuids.values() for uuid in own or ())
        return uuids

    @functools.wraps(render_media)
    def mark_prompt(renderer: Any, *args: Any, **kwargs: Any) -> Any:
        _rendering.is_hashed = False
        prompt = render_media(renderer, *args, **kwargs)
        if _rendering.is_hashed and renderer.config.kv_transfer_config is not None:
            prompt[MEDIA_ARE_HASHED] = True
        return prompt

    @functools.wraps(make_request)
    def mark_request(processor: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        _rendering.is_hashed = False  # It renders a raw prompt itself.
        request = make_request(processor, request_id, prompt, *args, **kwargs)
        if request.mm_features and request.sampling_params and processor.vllm_config.kv_transfer_config is not None:
            is_hashed = _rendering.is_hashed or prompt.get(MEDIA_ARE_HASHED) is True
            params = request.sampling_params
            params.extra_args = (params.extra_args or {}) | {MEDIA_ARE_HASHED: is_hashed}
        return request

    @functools.wraps(initialise)
    def exempt_connector(processor: Any, *args: Any, **kwargs: Any) -> None:
        initialise(processor, *args, **kwargs)
        if processor.vllm_config.kv_transfer_config is not None:
            with Containment("kvtrie could not guard vLLM's chat and completion routes"):
                _keep_rendered_prompts()
                _refuse_opt_outs_of_beams()

    BaseRenderer._process_mm_uuids, BaseRenderer._process_multimodal = note_uuids, mark_prompt
    InputProcessor.__init__, InputProcessor.process_inputs = exempt_connector, mark_request


def _keep_rendered_prompts() -> None:
    """From release 0.36, a connector that is not on this list lets a chat client replace its prompt by token ids."""
    from vllm.renderers import online_renderer

    if hasattr(online_renderer, "_OFFLOAD_ONLY_CONNECTORS"):
        online_renderer._OFFLOAD_ONLY_CONNECTORS |= {"KVTrieConnector", "KvtrieLMCacheConnector"}


@functools.cache
def _refuse_opt_outs_of_beams() -> None:
    """vLLM gives its beams none of a request's extra fields, so their KV would be stored."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    @contextmanager
    def checked(request: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        if opt_out_of(request.vllm_xargs or {}, request.kv_transfer_params or {}):
            raise ValueError("kvtrie cannot honour an opt-out beside use_beam_search")
        yield

    for kind in (ChatCompletionRequest, CompletionRequest):
        wrap(kind, "to_beam_search_params", checked)
