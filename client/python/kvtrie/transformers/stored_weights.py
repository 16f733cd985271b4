"""Compares a model with its checkpoint's files, under whatever names and shapes transformers gave their tensors."""

import contextlib
import copy
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import conversion_mapping, core_model_loading

from kvtrie.transformers.adapters import base_tensors
from kvtrie.transformers.identity import is_plain


def has_weights_of(model: Any, files: Sequence[Path]) -> bool:
    """Whether some tensors equal what loading the files gives, and none differs. Only those before the head count.

    A tensor that is offloaded or quantised, or that no file holds, cannot be compared.
    """
    loaded = base_tensors(model)
    deciding = {id(tensor) for tensor in base_tensors(model.base_model).values() if is_plain(tensor)}
    compared = False
    with contextlib.ExitStack() as opened:
        stored = _Files(files, opened)
        for name, tensor in _loaded_again(model, loaded, deciding, stored):
            if id(own := loaded.get(name)) in deciding and own is not None:
                if not torch.atleast_1d(tensor.to(own.dtype)).equal(torch.atleast_1d(own.detach().cpu())):
                    return False
                compared = True
    return compared


class _Files:
    def __init__(self, files: Sequence[Path], opened: contextlib.ExitStack) -> None:
        handles = [opened.enter_context(safe_open(file, "pt")) for file in files]
        self.holders = {name: handle for handle in handles for name in handle.keys()}  # noqa: SIM118 - no mapping.
        self._config = files[0].with_name("config.json")

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor: torch.Tensor = self.holders[name].get_tensor(name)
        scale = f"{name}_scale_inv"
        if tensor.is_floating_point() and tensor.element_size() == 1 and scale in self.holders:
            tensor = tensor.float() * self._for_each_element(self.holders[scale].get_tensor(scale), tensor.shape)
        return tensor.to(dtype)

    def _for_each_element(self, scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """From one for each block of an fp8 matrix. The last block of a row or a column may be short."""
        scales = torch.atleast_2d((scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float())
        block = json.loads(self._config.read_bytes()).get("quantization_config", {}).get("weight_block_size")
        for axis in (-2, -1):
            count, size = scales.shape[axis], shape[axis]
            side = block[axis] if block and math.ceil(size / block[axis]) == count else math.ceil(size / count)
            scales = scales.repeat_interleave(side, axis).narrow(axis, 0, size)
        return scales


def _loaded_again(
    model: Any, loaded: dict[str, torch.Tensor], wanted: set[int], stored: _Files
) -> Iterator[tuple[str, torch.Tensor]]:
    """By the loader's own rules, and one tensor at a time. Some are fused from several, or split into several."""
    # A model forgets the rules that it was loaded by when it is dequantised.
    used = getattr(model, "_weight_conversions", None)
    rules = copy.deepcopy(conversion_mapping.get_model_conversion_mapping(model) if used is None else used)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]

    converted: dict[str, list[tuple[str, str]]] = {}
    for source in sorted(stored.holders, key=core_model_loading.dot_natural_key):
        name, pattern = core_model_loading.rename_source_key(
            source, renamings, converters, model.base_model_prefix, loaded
        )
        if name not in loaded and source in loaded:
            name, pattern = source, None
        if name not in loaded or id(loaded[name]) not in wanted:
            continue
        if pattern is None:
            yield name, stored.read(source, loaded[name].dtype)
        else:
            converted.setdefault(name, []).append((source, pattern))

    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    for name, sources in converted.items():
        rule = copy.deepcopy(by_pattern[sources[0][1]])
        for source, pattern in sources:
            rule.add_tensor(name, source, pattern, stored.read(source, loaded[name].dtype))
        for target, tensor in rule.convert(name, model=model, config=model.config).items():
            yield target, tensor[0] if isinstance(tensor, list) else tensor
