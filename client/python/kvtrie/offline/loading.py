"""Loads a checkpoint onto one device, or over all of them."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils import cached_file

from kvtrie.files import cache_folder
from kvtrie.offline.fingerprint import fingerprint
from kvtrie.offline.products import speed_up

_FIRST_GPU_WITH_FP8 = (8, 9)

# The rest of each device is for activations, logits and the caller's own matrices.
_WEIGHTS_SHARE_OF_MEMORY = 0.75

# On a CPU, float32 adds less noise to a score. Past this size, half the memory and twice the speed count for more.
_MOST_WIDE_PARAMETERS = 2e9


@dataclass(frozen=True)
class Placement:
    device: torch.device  # The only device, or the first of several.
    spread: bool = False
    is_large: bool = False

    def for_parameters(self, count: int) -> "Placement":
        return replace(self, is_large=count > _MOST_WIDE_PARAMETERS)

    @property
    def dtype(self) -> torch.dtype:
        # A CPU without instructions for bfloat16 is ten times slower in it.
        is_wide = self.device.type == "cpu" and not (self.is_large and _has_bfloat16())
        return torch.float32 if is_wide else torch.bfloat16

    @property
    def runs_fp8(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= _FIRST_GPU_WITH_FP8


def _has_bfloat16() -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def choose_placement(name: str | None) -> Placement:
    """`name` is cpu, cuda, cuda:N or auto. None takes one GPU if there is one."""
    best = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(best if name in (None, "auto") else name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"the device {name} is not usable (choose cpu, cuda, cuda:N or auto): {error}") from None
    return Placement(device, spread=name == "auto")


def load_config(name: str) -> Any:
    with _loading(name):
        return AutoConfig.from_pretrained(name)


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        return AutoTokenizer.from_pretrained(name)


def load_model(name: str, placement: Placement, *, gradients: bool = False, dtype: str | None = None) -> Any:
    """A frozen model. fp8 weights are dequantised where the device cannot run them or gradients must pass them."""
    config = load_config(name)
    if fp8 := is_fp8(config):
        config.quantization_config["dequantize"] = gradients or not placement.runs_fp8
    with _loading(name), _allowing_partial_blocks(config) if fp8 else contextlib.nullcontext():
        where = _spread_over_devices() if placement.spread else {"device_map": placement.device}
        model = model_class(config).from_pretrained(name, config=config, dtype=dtype or placement.dtype, **where)
    return speed_up(model.eval().requires_grad_(False))


def model_class(config: Any) -> Any:
    """A vision-language checkpoint loads as its text model if transformers offers that, and otherwise whole."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return AutoModelForImageTextToText
    raise ValueError(f"a model of the type {config.model_type} is not a causal language model")


def layer_configs(config: Any) -> list[Any]:
    """One for each layer of the text model. Where layers differ in a size, only these can be asked for it."""
    text = config.get_text_config(decoder=True)
    return list(getattr(text, "per_layer_config", None) or [text] * text.num_hidden_layers)


def is_fp8(config: Any) -> bool:
    quantisation = getattr(config, "quantization_config", None)
    return isinstance(quantisation, dict) and quantisation.get("quant_method") == "fp8"


def model_fingerprint(name: str, placement: Placement) -> str:
    """Changes when the checkpoint or the arithmetic does. It reads no weights, so it only serves to resume work."""
    folder = Path(name)
    if not folder.is_dir():
        with _loading(name):
            revision = Path(cached_file(name, "config.json")).parent.name
        return fingerprint(name, revision, str(placement.dtype))
    files = sorted([folder / "config.json", *folder.glob("*.safetensors"), *folder.glob("*.bin")])
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return fingerprint(stamps, str(placement.dtype))


def _allowing_partial_blocks(config: Any) -> contextlib.AbstractContextManager[Any]:
    """transformers 5.27 divides an fp8 matrix evenly among its scales, which is wrong if its last block is short."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize  # Late, since few models need it.

    block = config.quantization_config.get("weight_block_size")
    if not block or not (dequantise := getattr(Fp8Dequantize, "_dequantize_one", None)):
        return contextlib.nullcontext()

    def padded(operation: Any, weight: torch.Tensor, scales: torch.Tensor, **options: Any) -> Any:
        shape = weight.shape[-2:]
        if list(scales.shape[-2:]) != [math.ceil(size / side) for size, side in zip(shape, block, strict=False)]:
            return dequantise(operation, weight, scales, **options)
        rows, columns = shape
        whole = torch.nn.functional.pad(weight.view(torch.uint8), (0, -columns % block[1], 0, -rows % block[0]))
        return dequantise(operation, whole.view(weight.dtype), scales, **options)[..., :rows, :columns].contiguous()

    return mock.patch.object(Fp8Dequantize, "_dequantize_one", padded)


def _spread_over_devices() -> dict[str, Any]:
    """Fills the GPUs, then the host's memory. What is left over is read from disk at each pass."""
    from accelerate.utils import get_max_memory  # Late, since importing it takes a second.

    memory = {device: int(free * _WEIGHTS_SHARE_OF_MEMORY) for device, free in get_max_memory().items()}
    return {"device_map": "auto", "max_memory": memory, "offload_folder": str(cache_folder("offload"))}


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ValueError(f"the model {name} does not fit on the device: try --device auto") from None
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise ValueError(f"cannot load the model {name}: {error}") from None
