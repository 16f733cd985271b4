"""Decides what may be loaded and stored for a new request, and keeps KV that is not like others' apart from theirs."""

import fnmatch
import hashlib
import logging
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvtrie.vllm.frontend import keyable_tokens
from kvtrie.vllm.request_params import RequestParams, unknown_fields
from kvtrie.vllm.settings import RequestSettings

logger = logging.getLogger("vllm.kvtrie")

_MOST_WARNINGS = 32


class Admission:
    def __init__(self, settings: RequestSettings, new_arguments: Mapping[str, Any], loads_lossy_kv: bool) -> None:
        self._settings, self._new_arguments, self._loads_lossy_kv = settings, new_arguments, loads_lossy_kv
        self._harmless = [pattern.strip() for pattern in settings.harmless_fields.split(",")]
        self._warned: set[str] = set()
        self._first_numbers: dict[str, int] = {}  # Of each adapter's name.
        self._secret = secrets.token_hex()  # So that no client can choose a marked salt.

    def admit(self, request: Any) -> RequestParams:
        """It may change the request's `cache_salt`, since vLLM's prefix cache would pass its KV on."""
        params = RequestParams.of(request)
        unknown = unknown_fields(request, self._new_arguments)
        for name in {name for pattern in self._harmless for name in fnmatch.filter(unknown, pattern)}:
            del unknown[name]
        self._warn_of(set(unknown))
        if marks := self._marks(request, params, unknown):
            request.cache_salt = hashlib.sha256(ascii((self._secret, request.cache_salt, marks)).encode()).hexdigest()
            request.block_hashes.clear()
            request.update_block_hashes()
        # Embeddings have no ids, and a streaming session rewrites its last token.
        if unknown or params.position_shift or request.prompt_embeds is not None or request.resumable:
            return replace(params, loads=False, stores=False)
        if self._settings.trust_media_uuids:
            return params
        most = keyable_tokens(request)
        return replace(params, most_stored=min(params.most_stored, most), most_loaded=min(params.most_loaded, most))

    def _marks(self, request: Any, params: RequestParams, unknown: dict[str, str]) -> list[object]:
        """Only requests with the same marks may share blocks."""
        if params.measures:
            return [secrets.token_hex()]
        marks: list[object] = [*sorted(unknown.items())]
        if params.position_shift:
            marks.append(("shift", params.position_shift))
        if self._loads_lossy_kv and not (params.loads and params.most_loaded):
            marks.append("exact")
        # vLLM keeps an adapter's weights by its number, and its KV by its name.
        lora = request.lora_request
        if lora is not None and self._first_numbers.setdefault(lora.lora_name, lora.lora_int_id) != lora.lora_int_id:
            marks.append(("adapter", lora.lora_int_id))
        return marks

    def _warn_of(self, unknown: set[str]) -> None:
        for name in unknown - self._warned:
            if len(self._warned) < _MOST_WARNINGS:
                self._warned.add(name)
                logger.warning(
                    "kvtrie leaves out requests with the field %.80r, which it does not know. "
                    "If that has no part in their KV, name it in the setting harmless_fields",
                    name,
                )
