"""Makes vLLM build its models and plan their KV as on an NVIDIA GPU, in the host's memory. Import it before vLLM."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from engine_support import ENVIRONMENT

os.environ.update(ENVIRONMENT, VLLM_TARGET_DEVICE="cuda", VLLM_LOGGING_LEVEL="WARNING")
# Without a driver these cannot load, and no kernel runs anyway.
for library in ("_C_stable_libtorch", "_moe_C_stable_libtorch", "_flashmla_C", "_flashmla_extension_C"):
    sys.modules[f"vllm.{library}"] = MagicMock()
for library in ("_vllm_fa2_C", "_vllm_fa3_C"):
    sys.modules[f"vllm.vllm_flash_attn.{library}"] = MagicMock()

for question in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
    setattr(torch.ops._C, question, lambda _: False)

# vLLM looks for its operators by name as it loads, and as it builds a layer.
_library = torch.library.Library("_C", "FRAGMENT")
_faked = (Path(find_spec("vllm").origin).parent / "_custom_ops.py").read_text()
_folders = (Path(find_spec("vllm").origin).parent / name for name in ("model_executor/layers", "compilation"))
_sources = (file.read_text() for folder in _folders for file in folder.rglob("*.py"))
for _name in {name for text in _sources for name in re.findall(r"torch\.ops\._C\.(\w+)", text)}:
    if not hasattr(torch.ops._C, _name) and f'hasattr(torch.ops._C, "{_name}")' not in _faked:
        _library.define(f"{_name}() -> ()")

import vllm.platforms  # noqa: E402

vllm.platforms.resolve_current_platform_cls_qualname = lambda: "hopper.Hopper"
from vllm.platforms.cuda import CudaPlatformBase  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


class OnHost(torch.overrides.TorchFunctionMode):
    """For layers that allocate on a GPU by name."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_on_gpu = str((kwargs or {}).get("device")).startswith("cuda")
        return function(*args, **(kwargs or {}) | ({"device": "cpu"} if is_on_gpu else {}))


class Hopper(CudaPlatformBase):
    device_type = "cpu"
    dispatch_key = "CPU"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_name(cls, device_id=0):
        return "NVIDIA H100"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def device_count(cls):
        return 8

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def is_fully_connected(cls, device_ids):
        return True


import triton  # noqa: E402
from vllm import triton_utils  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.utils import flashinfer  # noqa: E402
from vllm.v1.attention.ops import shardq  # noqa: E402
from vllm.v1.worker.workspace import init_workspace_manager  # noqa: E402

flashinfer.has_nvidia_artifactory = lambda: True  # It would ask NVIDIA's server for kernels.
sys.modules["vllm.v1.attention.backends.mla.cutlass_mla"] = None  # It allocates on a GPU as it loads.
shardq.ShardQWorkspace = MagicMock()
triton_utils.triton.Config = triton.Config
init_workspace_manager(torch.device("meta"))
registry._run_in_subprocess = lambda inspect: inspect()  # A child would not be on this platform.
torch.accelerator.current_device_index = lambda: 0
torch.cuda.Stream = torch.cuda.Event = MagicMock
torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda _: 0
torch.cuda.get_device_properties = lambda *_: SimpleNamespace(multi_processor_count=132, major=9, minor=0)
torch.cuda.get_device_capability = lambda *_: tuple(Hopper.get_device_capability())
