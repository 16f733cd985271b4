"""All that decides the KV of one rank of an SGLang server, and which codecs can be trusted with it."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtrie.checkpoint import are_unchanged, files_digest, weight_files
from kvtrie.engine.connection import ModelFacts
from kvtrie.engine.settings import Settings
from kvtrie.engine.stored_model import stored_model

# The loaders whose weights are those of the model's safetensors files.
_FROM_FILES = ("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "layered", "mistral")

# Options that begin so say where weights lie, or how they travel. All others are keyed, so that a new one is too.
_IGNORED_OPTIONS = (
    *("model_path", "revision", "download_dir", "trust_remote_code", "model_checksum", "delete_ckpt_after_loading"),
    *("weight_loader_", "weight_cache_", "remote_instance_", "engine_info_", "checkpoint_engine_", "startup_weight_"),
)


@dataclass(frozen=True)
class Launch:
    """How a server was started."""

    version: str
    options: Mapping[str, Any]  # Those of the model, and any other that changes KV.
    adapters: Mapping[str, str]  # The path of each LoRA adapter that was named at launch.
    began: int  # In nanoseconds, before it read any weights.


def model_facts(settings: Settings, launch: Launch, config: Any, pool: Any) -> ModelFacts:
    """Takes SGLang's HiCacheStorageConfig and host pool. Raises ValueError where the KV could not be told apart."""
    options = launch.options
    if settings.is_predictive:
        _check_predictive(settings, options, config, pool)
    name = options["model_path"]
    from_files = options["load_format"] in _FROM_FILES
    weights = weight_files(name, options["revision"], options["download_dir"]) if from_files else []
    model = stored_model(name, weights, settings.weights_id)
    adapters = {key: _adapter_files(path, settings) for key, path in launch.adapters.items()}
    keyed = {
        "engine": ["sglang", launch.version],
        "config": model.config,
        "options": {key: _by_content(value) for key, value in options.items() if not key.startswith(_IGNORED_OPTIONS)},
        "adapters": {key: files_digest(files) for key, files in adapters.items()},
        "pool": [type(pool).__name__, pool.layout, pool.storage_format_tag, pool.page_size, kv_dtype(config)],
        # Where all ranks hold the same KV, one writes it for all.
        "tensor": [0 if config.is_rank_replicated else config.tp_rank, config.tp_size],
        "pipeline": [config.pp_rank, config.pp_size, pool.start_layer, pool.end_layer],
        "context": [config.attn_cp_rank, config.attn_cp_size, config.dcp_rank, config.dcp_size],
    }
    is_certain = are_unchanged(itertools.chain(weights, *adapters.values()), launch.began)
    return ModelFacts(name, model.checkpoint, json.dumps(keyed, sort_keys=True, default=str), is_certain=is_certain)


def kv_dtype(config: Any) -> str:
    """SGLang tells a backend the KV's own dtype only as the end of the model's name."""
    _, found, dtype = (config.model_name or "").rpartition("dtype_")
    if not found:
        raise ValueError("this release of SGLang does not tell kvtrie the dtype of its KV")
    return dtype


def _by_content(value: Any) -> Any:
    """An option may name a file, such as that of the KV's scales."""
    try:
        return files_digest([Path(value)]) if isinstance(value, str) and Path(value).is_file() else value
    except OSError:  # Such as JSON that is too long for a file's name.
        return value


def _adapter_files(path: str, settings: Settings) -> list[Path]:
    """SGLang's keys have only the name and path of such an adapter. One that is loaded later gets a random id."""
    files = [file for pattern in ("*.safetensors", "*.bin", "adapter_config.json") for file in Path(path).glob(pattern)]
    if not files and not settings.weights_id:
        raise ValueError(f"kvtrie finds no files of the LoRA adapter {path!r}: name its folder, or give a 'weights_id'")
    return files


def _check_predictive(settings: Settings, options: Mapping[str, Any], config: Any, pool: Any) -> None:
    overrides = str(options["json_model_override_args"])
    obstacles = {
        "needs a 'profile' from `kvtrie calibrate`": settings.profile is None,
        "needs every layer and head on one rank": max(config.tp_size, config.pp_size, config.attn_cp_size) > 1,
        "cannot code SGLang's MLA rows, whose order is not the profile's": config.is_mla_model,
        "cannot code KV of 8 bits, whose scales it does not know": pool.dtype.itemsize == 1,
        "takes RoPE from the profile, so it cannot follow an override": "rope" in overrides,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(f"kvtrie's codec predictive {obstacle}: choose the quality exact or the codec turbo")
