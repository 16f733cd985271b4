"""Names the model that a vLLM serves by what decides its KV."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtrie.checkpoint import IGNORED_SETTINGS, are_unchanged, files_digest, has_changed, weight_files
from kvtrie.engine.connection import ModelFacts
from kvtrie.engine.settings import Settings
from kvtrie.vllm.caches import Summary
from kvtrie.vllm.kv_layout import Group, KVCacheLayout
from kvtrie.vllm.support import UnsupportedError

# These read the safetensors files of the model's own folder.
_PLAIN_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral")
_UNREAD = "unread"

_MODEL_OPTIONS = ("dtype", "quantization", "quantization_config", "disable_sliding_window", "model_class_overrides")
_LORA_OPTIONS = (
    "lora_dtype",
    "target_modules",
    "enable_embedding_modules",
    "enable_tower_connector_lora",
    "enable_mixed_moe_lora_format",
    "enable_moe_shared_loras",
)
_MEDIA_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")


@dataclass(frozen=True)
class Engine:
    """What a VllmConfig does not say."""

    version: str
    is_tested: bool = True
    is_batch_invariant: bool = False
    has_other_connectors: bool = False


def make_kv_layout(
    config: Any,
    settings: Settings,
    groups: Sequence[Group],
    summaries: Sequence[Summary],
    state_shares: Sequence[str],
    engine: Engine,
) -> KVCacheLayout:
    """`summaries` has the layers of all pipeline stages."""
    summaries = sorted(summaries, key=lambda summary: summary.order)
    dtypes = {summary.dtype for summary in summaries} or {"float32"}
    if len(dtypes) > 1:
        raise UnsupportedError("layers whose KV differs in dtype", f"there is {' and '.join(sorted(dtypes))}")
    scales = [summary.scales for summary in summaries]
    if settings.is_predictive and set(scales) - {(1.0, 1.0)}:
        raise UnsupportedError("scaled fp8 KV by the codec predictive", "use the quality exact, or the codec turbo")
    model, media_settings = describe_model(config, settings.weights_id, engine, scales)
    return KVCacheLayout(
        model,
        dtypes.pop(),
        tuple(groups),
        tuple(summary.layer for summary in summaries),
        tuple(state_shares),
        config.parallel_config.tensor_parallel_size,
        engine.has_other_connectors,
        describe_adapters(config),
        media_settings,
    )


def describe_model(
    config: Any, weights_id: str | None, engine: Engine, scales: list[tuple[float, float]]
) -> tuple[ModelFacts, str]:
    """Also gives what decides an image's KV, beside its contents."""
    model = config.model_config
    revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
    files = weight_files(model.model_weights or model.model, revision, config.load_config.download_dir)
    folder = files[0].parent if files else Path(model.model)
    checkpoint, settings = _checkpoint(config, weights_id, files), _describe(model, scales, engine, folder)
    is_certain = checkpoint == _UNREAD or are_unchanged(files, start_of(config))
    facts = ModelFacts(str(model.served_model_name), checkpoint, settings, is_certain=is_certain)
    return facts, _describe_media(model, folder)


def start_of(config: Any) -> int:
    """When vLLM made its configuration, in nanoseconds. Under Ray, a data-parallel rank follows that."""
    return int(config.instance_id.partition("_")[0])


def describe_adapters(config: Any) -> str:
    return json.dumps([getattr(config.lora_config, name, None) for name in _LORA_OPTIONS], default=str)


def reloaded_checkpoint(config: Any, began: int) -> str | None:
    """Names the files that a `reload_weights` has just read, unless they may be others by now."""
    model, loader = config.model_config, config.load_config
    files = weight_files(model.model_weights or model.model, model.revision, loader.download_dir)
    if not files or loader.load_format not in _PLAIN_LOADERS:
        return None
    digest = files_digest(files)
    return None if any(has_changed(file, began) for file in files) else digest


def _checkpoint(config: Any, weights_id: str | None, files: list[Path]) -> str:
    if not files or config.load_config.load_format not in _PLAIN_LOADERS:
        if weights_id:
            return _UNREAD
        raise UnsupportedError(
            f"{config.model_config.model}, loaded by {config.load_config.load_format}",
            "it names weights by their safetensors files, so give these a weights_id that no others have",
        )
    return files_digest(files)


def _describe_media(model: Any, folder: Path) -> str:
    if (media := model.multimodal_config) is None:
        return ""
    files = [*folder.glob("*processor*config.json"), *(folder.glob("*.py") if model.trust_remote_code else ())]
    if media.mm_encoder_fp8_scale_path:
        files.append(Path(media.mm_encoder_fp8_scale_path))
    return f"{files_digest(files)} {media.mm_encoder_attn_dtype} "


def _is_usual(architecture: str, model_type: str) -> bool:
    from transformers.models.auto import modeling_auto as auto

    tables = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return any(table.get(model_type) == architecture for table in tables)


def _describe(model: Any, scales: list[tuple[float, float]], engine: Engine, folder: Path) -> str:
    """A fact that most servers agree on is left out where it has its usual value."""

    def kept(values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        ignored = {name for name in values if str(name).startswith("_")} | IGNORED_SETTINGS
        return {str(name): kept(value) for name, value in values.items() if name not in ignored}

    facts = {name: getattr(model, name) for name in _MODEL_OPTIONS}
    facts |= {name: getattr(model.multimodal_config, name, None) for name in _MEDIA_OPTIONS}
    facts |= {"engine": "vllm", "config": kept(model.hf_config.to_dict()), "scales": scales}
    # Another implementation may order a head's dimensions otherwise.
    facts["in_transformers"] = model.using_transformers_backend()
    # vLLM fixes the frequencies of these schemes by the longest sequence that it serves.
    if any(f'"{scheme}"' in json.dumps(facts["config"], default=str) for scheme in ("dynamic", "longrope")):
        facts["max_model_len"] = model.max_model_len
    if facts["in_transformers"] and model.trust_remote_code:
        facts["code"] = files_digest(folder.glob("*.py"))
    if not facts["in_transformers"] and not _is_usual(model.architecture, model.hf_config.model_type):
        facts["architecture"] = model.architecture
    if engine.is_batch_invariant:
        facts["batch_invariant"] = True
    if not engine.is_tested:
        facts["release"] = engine.version
    return json.dumps(facts, sort_keys=True, default=str)
