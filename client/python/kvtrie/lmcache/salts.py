"""Puts what LMCache's keys lack into the salt of each request of a vLLM."""

import hashlib
import secrets
from dataclasses import replace
from typing import Any

from kvtrie.lmcache.settings import KEYED_SALT, EngineSettings
from kvtrie.vllm import releases
from kvtrie.vllm.adapters import read_adapter
from kvtrie.vllm.admission import Admission
from kvtrie.vllm.identity import Engine, describe_adapters, describe_model, start_of


class Salts:
    def __init__(self, config: Any, settings: EngineSettings, engine: Engine) -> None:
        """Takes a VllmConfig. LMCache moves pages as they lie, so their layout is keyed too."""
        model, media = describe_model(config, settings.weights_id, engine, scales=[])
        parallel, attention = config.parallel_config, config.attention_config
        self._facts = [model.checkpoint, settings.weights_id, model.settings, media, engine.version]
        self._facts += [config.device_config.device_type, config.cache_config.cache_dtype, str(attention.backend)]
        self._facts += [str(config.cache_config.block_size), str(parallel.tensor_parallel_size)]
        self._adapter_settings, self._began = describe_adapters(config), start_of(config)
        self._first_digests: dict[int, str | None] = {}
        self._secret, self._own = secrets.token_hex(), ""
        harmless = replace(settings, harmless_fields=f"lmcache.*,{settings.harmless_fields}")
        self._admission = Admission(harmless, releases.new_request_arguments(), loads_lossy_kv=False)
        if not model.is_certain:
            self.part_with_others()

    def part_with_others(self) -> None:
        """Later requests find only what this server stores from now on."""
        self._own = secrets.token_hex()

    def of(self, request: Any) -> str | None:
        """None for a request whose KV must not be shared. It reads the files of a new adapter."""
        salt, params = request.cache_salt, self._admission.admit(request)
        is_limited = min(params.most_stored, params.most_loaded) < request.num_prompt_tokens + request.max_tokens
        adapter = "" if request.lora_request is None else self._adapter(request.lora_request)
        if not params.stores or is_limited or adapter is None:
            return None
        return KEYED_SALT + hashlib.sha256(ascii((self._facts, self._own, adapter, salt or "")).encode()).hexdigest()

    def _adapter(self, lora: Any) -> str | None:
        files = read_adapter(lora)
        if files is None or self._first_digests.setdefault(lora.lora_int_id, files.digest) != files.digest:
            self._first_digests[lora.lora_int_id] = None
            return None
        if not files.are_older_than(self._began):
            return f"{self._secret} {lora.lora_int_id}"  # vLLM may have read other files than these.
        return f"{files.digest} {self._adapter_settings} {lora.is_3d_lora_weight}"
