"""Estimates the time and memory of a command from a model's configuration, before any weight is loaded."""

import copy
import time
from dataclasses import dataclass
from typing import Any

import torch

from kvtrie.offline.loading import Placement, is_fp8, layer_configs, model_class
from kvtrie.offline.products import linear

# A whole model reaches about this share of the rate of one large product.
_EFFICIENCY = 0.6

_MEASURING_SECONDS = 0.1
_LAYERS_WITHOUT_KV = ("linear_attention", "mamba", "conv", "mlp", "moe")
_LAYERS_WITH_POOLED_KV = ("compressed_sparse_attention", "heavily_compressed_attention")


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    active_parameters: int  # What one token is multiplied by: the chosen experts, and no embedding or output layer.
    output_parameters: int
    vocabulary: int
    layers: int  # Those with KV.
    kv_width: int  # Values a token.
    query_width: int  # Over all layers.
    fp8: bool

    @classmethod
    def of(cls, config: Any) -> "ModelSize":
        with torch.device("meta"):
            model = model_class(config).from_config(copy.deepcopy(config))
        text = config.get_text_config(decoder=True)
        widths = [_widths(layer) for layer in _layers_with_kv(text)]
        return cls(
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            active_parameters=_active_parameters(model, getattr(text, "num_experts_per_tok", None) or 1),
            output_parameters=text.vocab_size * text.hidden_size,
            vocabulary=text.vocab_size,
            layers=len(widths),
            kv_width=sum(kv for kv, _ in widths),
            query_width=sum(queries for _, queries in widths),
            fp8=is_fp8(config),
        )

    def forward_flops(self, tokens: int, *, context: int = 0, logits: int = 0) -> float:
        """For `tokens` that follow `context` cached ones, with the output layer at `logits` of them."""
        attention = 2 * self.query_width * (context + tokens / 2)
        return 2 * (tokens * (self.active_parameters + attention) + logits * self.output_parameters)

    def weight_bytes(self, placement: Placement, *, gradients: bool = False) -> int:
        stays_fp8 = self.fp8 and not gradients and placement.runs_fp8
        return self.parameters * (1 if stays_fp8 else placement.dtype.itemsize)


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second. Layers run in turn, so more devices add memory and no speed."""
    side = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device, dtype=dtype)
    timings: list[float] = []
    while sum(timings[1:]) < _MEASURING_SECONDS:  # The first product also starts the library.
        start = time.perf_counter()
        linear(matrix, matrix)[0, 0].item()
        timings.append(time.perf_counter() - start)
    return 2 * side**3 / min(timings)


def seconds_for(flops: float, rate: float) -> float:
    return flops / (rate * _EFFICIENCY)


@dataclass(frozen=True)
class Estimate:
    seconds: float
    weight_bytes: int
    working_bytes: int

    def __str__(self) -> str:
        return (
            f"Expect roughly {_duration(self.seconds)}, with {self.weight_bytes / 2**30:,.1f} GiB of weights "
            f"and {self.working_bytes / 2**30:,.1f} GiB of working memory."
        )


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 2):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def _layers_with_kv(text: Any) -> list[Any]:
    """The configuration of each layer that keeps KV of its own. They may differ in any size."""
    kinds = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    if any(kind in _LAYERS_WITH_POOLED_KV for kind in kinds):
        raise ValueError(
            f"a model of the type {text.model_type} pools its KV over tokens, and no lossy codec takes that"
        )
    sharing = getattr(text, "kv_sharing_modes", None) or [""] * len(kinds)
    own = len(kinds) - (getattr(text, "num_kv_shared_layers", None) or 0)
    layers = zip(layer_configs(text), kinds[:own], sharing, strict=False)
    return [layer for layer, kind, mode in layers if kind not in _LAYERS_WITHOUT_KV and mode != "reuse"]


def _widths(layer: Any) -> tuple[int, int]:
    """The values that a token has in its KV, and in its queries."""
    heads = getattr(layer, "num_attention_heads", 0)
    if getattr(layer, "kv_lora_rank", None):
        return layer.kv_lora_rank + layer.qk_rope_head_dim, heads * (layer.qk_nope_head_dim + layer.qk_rope_head_dim)
    head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // max(heads, 1)
    return 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_dim, heads * head_dim


def _active_parameters(model: Any, chosen_experts: int) -> int:
    """Text passes no vision tower."""
    is_multimodal = model.config.get_text_config(decoder=True) is not model.config
    decoder = model.get_decoder() if is_multimodal else model.base_model
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    active = sum(parameter.numel() for parameter in decoder.parameters() if id(parameter) not in tables)
    for name, module in decoder.named_modules():
        if name.endswith(".experts"):
            parameters = list(module.parameters())
            experts = len(module) if isinstance(module, torch.nn.ModuleList) else len(parameters[0])
            active -= sum(parameter.numel() for parameter in parameters) * (experts - chosen_experts) // experts
    return int(active)
