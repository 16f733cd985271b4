"""Reads how this SGLang server was started."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import psutil
import torch


@dataclass(frozen=True)
class Launch:
    version: str
    options: Mapping[str, Any]  # Those of the model, and any other that changes KV.
    adapters: Mapping[str, str]  # The path of each LoRA adapter that was named at launch.
    speculation: Mapping[str, Any]  # The options of speculative decoding.
    kernels: Mapping[str, Any]  # The options, packages and hardware that choose among packed formats.
    environment: Mapping[str, str]
    began: int  # In nanoseconds, before it read any weights.


def process_start() -> int:
    return int(psutil.Process().create_time() * 1e9)


def read_launch() -> Launch:
    from sglang.srt import runtime_context as context
    from sglang.srt.arg_groups.fields.exec_ import ExecKernel, ExecMamba
    from sglang.srt.arg_groups.fields.model import Model
    from sglang.srt.arg_groups.fields.spec import Spec

    execution = context.get_exec()
    options = _read(context.get_model(), *Model.__struct_fields__)
    options |= _read(context.get_mm(), "mm_process_config")
    options |= _read(execution.dllm, "dllm_algorithm", "dllm_algorithm_config")
    adapters = {adapter.lora_name: adapter.lora_path for adapter in context.get_lora().lora_paths or ()}
    kernels = _read(execution.kernel, *ExecKernel.__struct_fields__)
    kernels |= _read(execution.mamba, *ExecMamba.__struct_fields__)
    kernels |= _read(execution.features, "enable_encoder_swa_bounded_replay", "enable_decoder_swa_bounded_replay")
    kernels |= _read(context.get_memory(), "enable_page_major_kv_layout", "enable_unified_memory", "enable_hisparse")
    kernels |= _read(context.get_parallel(), "cp_strategy", "cp_kv_layout", "enable_dsa_cache_layer_split")
    kernels |= _read(context.get_device(), "device")
    kernels |= {name: _release(name) for name in ("torch", "triton", "sglang-kernel", "flashinfer-python", "amd-aiter")}
    kernels["capability"] = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
    speculation = _read(context.get_spec(), *Spec.__struct_fields__)
    return Launch(version("sglang"), options, adapters, speculation, kernels, dict(os.environ), process_start())


def _read(group: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(group, name) for name in names}


def _release(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
