"""All that decides the KV of one rank of an SGLang server, and which codecs can be trusted with it."""

import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from kvtrie.checkpoint import are_unchanged, files_digest, weight_files
from kvtrie.engine.connection import ModelFacts
from kvtrie.engine.settings import Settings
from kvtrie.engine.stored_model import stored_model
from kvtrie.sglang.host_pool import DRAFT_ROWS, ROWS, HostPool, differs_by_rank, holds_state, is_plain
from kvtrie.sglang.launch import Launch

# The loaders whose weights are those of the model's safetensors files.
_FROM_FILES = ("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "layered", "mistral")

# Options that begin so say where weights lie, or how they travel. All others are keyed, so that a new one is too.
_IGNORED_OPTIONS = (
    *("model_path", "revision", "download_dir", "trust_remote_code", "model_checksum", "delete_ckpt_after_loading"),
    *("weight_loader_", "weight_cache_", "remote_instance_", "engine_info_", "checkpoint_engine_", "startup_weight_"),
)

# Likewise for what cannot change the bytes of a draft's KV, or of a packed page.
_IGNORED_SPECULATION = (
    *("speculative_draft_model_path", "speculative_draft_model_revision", "speculative_accept_", "speculative_ngram_"),
    "spec_trace_dir",
)
_IGNORED_KERNELS = (
    *("sampling_backend", "grammar_backend", "disable_flashinfer_autotune", "flashinfer_autotune_"),
    *("mamba_max_states_per_path", "mamba_track_interval", "int8_mamba_ckpt_size"),
)

# Variables choose formats too, such as SGLANG_DSV4_KV_LAYOUT. One with any of these words is about a process or a host.
_VARIABLES = ("SGLANG_", "SGL_", "AITER_")
_IGNORED_WORDS = frozenset(
    {"RUN", "RANK", "IP", "PORT", "ADDR", "SERVICE", "DIR", "LOG", "LOGGING", "TIMEOUT", "HICACHE", "DISAGGREGATION"}
)

# These attention backends read a window's pool at the full pool's slots, which differ after a load from the host.
_MISREAD_WINDOWS = ("torch_native",)

ANCHOR = "kv"  # The pool that numbers a prompt's pages.


def is_draft(name: str) -> bool:
    return name.startswith("draft")


class Identity:
    """Its methods raise ValueError where KV could not be told apart."""

    def __init__(self, settings: Settings, launch: Launch, config: Any, pools: Mapping[str, Any]) -> None:
        """Takes SGLang's HiCacheStorageConfig, and the host pools of the model itself by name."""
        options, anchor = launch.options, pools[ANCHOR]
        if settings.is_predictive:
            _check_predictive(options, config, pools)
        _check_windows(launch.kernels, pools)
        self.dtype = kv_dtype(config)
        self._settings, self._launch, self._config, self._anchor = settings, launch, config, anchor
        self._is_plain = all(map(is_plain, pools.values()))
        self._name = options["model_path"]
        from_files = options["load_format"] in _FROM_FILES
        weights = weight_files(self._name, options["revision"], options["download_dir"]) if from_files else []
        self._model = stored_model(self._name, weights, settings.weights_id)
        _check_rope(self._model.config, options)
        adapters = {key: _adapter_files(path, settings) for key, path in launch.adapters.items()}
        self._keyed = {
            "engine": ["sglang", launch.version],
            "config": self._model.config,
            "options": _keyed_options(options, _IGNORED_OPTIONS),
            "adapters": {key: files_digest(files) for key, files in adapters.items()},
            "pool": [*_kind(anchor), self.dtype],
            "pipeline": [config.pp_rank, config.pp_size, anchor.start_layer, anchor.end_layer],
            "context": [config.attn_cp_rank, config.attn_cp_size, config.dcp_rank, config.dcp_size],
        }
        self._is_certain = are_unchanged(itertools.chain(weights, *adapters.values()), launch.began)

    def facts(self, name: str, pool: Any, part: str, view: HostPool) -> ModelFacts:
        """Of one part of a pool. The model's own rows have the same keys with any draft, and with none."""
        config, settings, is_certain = self._config, self._settings, self._is_certain
        # Where all ranks hold the same KV, one writes it for all.
        is_shared = config.is_rank_replicated and not differs_by_rank(pool)
        keyed = self._keyed | {"tensor": [0 if is_shared else config.tp_rank, config.tp_size]}
        is_first = (name, part) == (ANCHOR, ROWS)
        if not is_first:
            if not holds_state(pool) and pool.page_size != self._anchor.page_size:
                raise ValueError(f"kvtrie needs pages of one length, and those of the pool '{name}' have another")
            keyed["part"] = [name, part, *_kind(pool), view.page_tokens]
            # What is computed on top of a lossy hit is lossy, however it is stored.
            keyed["quality"] = [settings.quality, settings.codec == "turbo", settings.key_bits, settings.value_bits]
        if not self._is_plain or (view.is_opaque and not is_first):
            keyed |= {"kernels": _keyed_options(self._launch.kernels, _IGNORED_KERNELS), "variables": self._variables}
        # SGLang may pack a draft's layers into any pool, and only plain ones tell which they are.
        is_speculative = self._launch.speculation["speculative_algorithm"] not in (None, "NGRAM")
        if is_draft(name) or part == DRAFT_ROWS or (is_speculative and part != ROWS):
            keyed["draft"], is_draft_certain = self._draft
            is_certain &= is_draft_certain
        text = json.dumps(keyed, sort_keys=True, default=str)
        return ModelFacts(self._name, self._model.checkpoint, text, is_certain=is_certain)

    @cached_property
    def _variables(self) -> dict[str, str]:
        """By digests, since the nodes see an identity and a variable may hold a secret."""
        keyed = {
            name: hashlib.sha256(os.fsencode(value)).hexdigest()
            for name, value in self._launch.environment.items()
            if name.startswith(_VARIABLES) and _IGNORED_WORDS.isdisjoint(name.split("_"))
        }
        logging.getLogger("kvtrie").info(
            "kvtrie shares opaque pages only among servers with the same kernels, and the same variables: %s",
            ", ".join(sorted(keyed)) or "none is set",
        )
        return keyed

    @cached_property
    def _draft(self) -> tuple[list[Any], bool]:
        """What decides the draft's KV, and whether SGLang has certainly read those files."""
        options, speculation = self._launch.options, self._launch.speculation
        name, revision = speculation["speculative_draft_model_path"], speculation["speculative_draft_model_revision"]
        if name is None:  # An MTP head lies in the model's own checkpoint.
            name, revision = self._name, options["revision"]
        from_files = (speculation["speculative_draft_load_format"] or options["load_format"]) in (*_FROM_FILES, "pt")
        files = _draft_files(name, revision, options["download_dir"]) if from_files else []
        draft = stored_model(name, files, self._settings.weights_id)
        keyed = [draft.checkpoint, draft.config, _keyed_options(speculation, _IGNORED_SPECULATION)]
        return keyed, are_unchanged(files, self._launch.began)


def kv_dtype(config: Any) -> str:
    """SGLang tells a backend the KV's own dtype only as the end of the model's name."""
    _, found, dtype = (config.model_name or "").rpartition("dtype_")
    if not found:
        raise ValueError("this release of SGLang does not tell kvtrie the dtype of its KV")
    return dtype


def _kind(pool: Any) -> list[Any]:
    return [type(pool).__name__, pool.layout, pool.storage_format_tag, pool.page_size]


def _keyed_options(options: Mapping[str, Any], ignored: tuple[str, ...]) -> dict[str, Any]:
    return {key: _by_content(value) for key, value in options.items() if not key.startswith(ignored)}


def _by_content(value: Any) -> Any:
    """An option may name a file, such as that of the KV's scales."""
    try:
        return files_digest([Path(value)]) if isinstance(value, str) and Path(value).is_file() else value
    except OSError:  # Such as JSON that is too long for a file's name.
        return value


def _draft_files(name: str, revision: str | None, cache: str | None) -> list[Path]:
    """Many EAGLE heads are published only as PyTorch's pickles."""
    kinds = (weight_files(name, revision, cache, pattern=pattern) for pattern in ("*.safetensors", "*.bin", "*.pt"))
    return next(filter(None, kinds), [])


def _check_rope(config: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """SGLang gives a whole batch LongRoPE's long table, if any of its sequences is past the switch."""
    text = f"{json.dumps(config)} {options['json_model_override_args']}"
    if re.search(r'"(longrope|su)"', text):
        switch = min(map(int, re.findall(r'"original_max_position_embeddings"\s*:\s*(\d+)', text)), default=0)
        if not 0 < (options["context_length"] or 0) <= switch:
            raise ValueError(
                f"with LongRoPE, a prompt's KV depends on the others in its batch: set --context-length to {switch} "
                "or less, where SGLang keeps to the short table"
            )


def _check_windows(kernels: Mapping[str, Any], pools: Mapping[str, Any]) -> None:
    for option, backend in kernels.items():
        if "swa" in pools and option.endswith("attention_backend") and backend in _MISREAD_WINDOWS:
            raise ValueError(
                f"SGLang's attention backend {backend} reads the wrong rows of a sliding window after a hit: "
                f"choose another --{option.replace('_', '-')}"
            )


def _adapter_files(path: str, settings: Settings) -> list[Path]:
    """SGLang's keys have only the name and path of such an adapter. One that is loaded later gets a random id."""
    files = [file for pattern in ("*.safetensors", "*.bin", "adapter_config.json") for file in Path(path).glob(pattern)]
    if not files and not settings.weights_id:
        raise ValueError(f"kvtrie finds no files of the LoRA adapter {path!r}: name its folder, or give a 'weights_id'")
    return files


def _check_predictive(options: Mapping[str, Any], config: Any, pools: Mapping[str, Any]) -> None:
    overrides = str(options["json_model_override_args"])
    obstacles = {
        "needs every layer and head on one rank": max(config.tp_size, config.pp_size, config.attn_cp_size) > 1,
        "cannot code SGLang's MLA rows, whose order is not the profile's": config.is_mla_model,
        "cannot code KV of 8 bits, whose scales it does not know": pools[ANCHOR].dtype.itemsize == 1,
        "needs every layer of the model in one host pool": not all(name == ANCHOR or is_draft(name) for name in pools),
        "takes RoPE from the profile, so it cannot follow an override": "rope" in overrides,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(f"kvtrie's codec predictive {obstacle}: choose the quality exact or the codec turbo")
