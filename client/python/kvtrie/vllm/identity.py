"""Names the model that a vLLM serves by what decides its KV."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtrie.checkpoint import IGNORED_SETTINGS, are_unchanged, files_digest, has_changed, weight_files
from kvtrie.engine.connection import ModelFacts
from kvtrie.vllm.kv_layout import Frontend
from kvtrie.vllm.support import UnsupportedError

# These read the safetensors files of the model's own folder.
_PLAIN_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral")
_UNREAD = "unread"
_LAYOUT_VARIABLES = re.compile("VLLM_.*(LAYOUT|E8M0|AITER|MLA|ATTN|FP4|FP8)")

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
    device: str = ""  # Its kind and generation.
    variables: tuple[tuple[str, str], ...] = ()  # Those of vLLM's own that are set.


def describe_model(
    config: Any, weights_id: str | None, engine: Engine, scales: list[tuple[float, float]], variants: Sequence[str] = ()
) -> tuple[ModelFacts, str]:
    """Also gives what decides an image's KV, beside its contents. `variants` are unusual ways to compute it."""
    model = config.model_config
    files = _files_of(model, config)
    folder = files[0].parent if files else Path(model.model)
    checkpoint, settings = _checkpoint(config, weights_id, files), _describe(model, scales, variants, engine, folder)
    is_certain = checkpoint == _UNREAD or are_unchanged(files, start_of(config))
    facts = ModelFacts(str(model.served_model_name), checkpoint, settings, is_certain=is_certain)
    return facts, _describe_media(model, folder)


def describe_draft(config: Any, weights_id: str | None) -> str:
    speculative = config.speculative_config
    draft = speculative.draft_model_config
    files = _files_of(draft, config) or _files_of(draft, config, "*.bin")  # As many EAGLE heads are published.
    if not files and not weights_id:
        raise UnsupportedError(f"the draft model {draft.model}", "it has no files to name it by, so give a weights_id")
    checkpoint = files_digest(files) if are_unchanged(files, start_of(config)) else config.instance_id
    facts = {name: getattr(draft, name) for name in _MODEL_OPTIONS}
    facts |= {"method": speculative.method, "checkpoint": checkpoint, "config": _kept(draft.hf_config.to_dict())}
    return json.dumps(facts, sort_keys=True, default=str)


def describe_kernels(config: Any, engine: Engine) -> str:
    """What may decide how opaque pages are laid out, beside their specs."""
    variables = sorted(item for item in engine.variables if _LAYOUT_VARIABLES.match(item[0]))
    return repr((engine.version, engine.device, config.cache_config.cache_dtype, config.attention_config, variables))


def start_of(config: Any) -> int:
    """When vLLM made its configuration, in nanoseconds. Under Ray, a data-parallel rank follows that."""
    return int(config.instance_id.partition("_")[0])


def describe_adapters(config: Any) -> str:
    return json.dumps([getattr(config.lora_config, name, None) for name in _LORA_OPTIONS], default=str)


def describe_frontend(config: Any) -> Frontend:
    model = config.model_config
    facts = config.kv_transfer_config.kv_role, model.tokenizer, model.tokenizer_revision, model.tokenizer_mode
    return Frontend(*(str(one or "") for one in facts))


def reloaded_checkpoint(config: Any, began: int) -> str | None:
    """Names the files that a `reload_weights` has just read, unless they may be others by now."""
    model, loader = config.model_config, config.load_config
    files = weight_files(model.model_weights or model.model, model.revision, loader.download_dir)
    if not files or loader.load_format not in _PLAIN_LOADERS:
        return None
    digest = files_digest(files)
    return None if any(has_changed(file, began) for file in files) else digest


def _files_of(model: Any, config: Any, pattern: str = "*.safetensors") -> list[Path]:
    revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
    return weight_files(model.model_weights or model.model, revision, config.load_config.download_dir, pattern=pattern)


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


def _kept(values: Any) -> Any:
    """Of a configuration, what may change the KV."""
    if not isinstance(values, dict):
        return values
    ignored = {name for name in values if str(name).startswith("_")} | IGNORED_SETTINGS
    return {str(name): _kept(value) for name, value in values.items() if name not in ignored}


def _describe(
    model: Any, scales: list[tuple[float, float]], variants: Sequence[str], engine: Engine, folder: Path
) -> str:
    """A fact that most servers agree on is left out where it has its usual value."""
    facts = {name: getattr(model, name) for name in _MODEL_OPTIONS}
    facts |= {name: getattr(model.multimodal_config, name, None) for name in _MEDIA_OPTIONS}
    facts |= {"engine": "vllm", "config": _kept(model.hf_config.to_dict()), "scales": scales}
    # Another implementation may order a head's dimensions otherwise.
    facts["in_transformers"] = model.using_transformers_backend()
    # vLLM fixes the frequencies of these schemes by the longest sequence that it serves.
    if any(f'"{scheme}"' in json.dumps(facts["config"], default=str) for scheme in ("dynamic", "longrope")):
        facts["max_model_len"] = model.max_model_len
    if facts["in_transformers"] and model.trust_remote_code:
        facts["code"] = files_digest(folder.glob("*.py"))
    if not facts["in_transformers"] and not _is_usual(model.architecture, model.hf_config.model_type):
        facts["architecture"] = model.architecture
    if variants:
        facts["variants"] = list(variants)
    if engine.is_batch_invariant:
        facts["batch_invariant"] = True
    if not engine.is_tested:
        facts["release"] = engine.version
    return json.dumps(facts, sort_keys=True, default=str)
