"""A profile while it is being tuned, and the file that it becomes. docs/formats.md lists the tensors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import safetensors.torch
import torch

from kvtrie import _native
from kvtrie.calibration.grouping import Group, spans_of
from kvtrie.offline.work import Tensors
from kvtrie.transformers.layout import Layer

# A column is sent if its deviation is above this many of its token's steps. Lower gains little and decodes slower.
_SENT_ABOVE = 0.2

# Each level's step, in steps of the quality.
LEVEL_STEPS = torch.tensor(_native.QUARTER_TICKS) * 4 / _native.TICKS_PER_STEP


def columns_by_level(deviation: torch.Tensor, step: float) -> torch.Tensor:
    counts = (deviation > _SENT_ABOVE * step * LEVEL_STEPS[:, None]).sum(1)
    return (counts / _native.LANES).round().clamp(min=1).int() * _native.LANES


def describe(layers: Sequence[Layer], groups: Sequence[Group]) -> Tensors:
    shapes = [[x.heads, x.key_dim, x.value_dim, len(x.rope.frequencies), x.rope.neighbours] for x in layers]
    return {
        "layers": torch.tensor(shapes, dtype=torch.int32),
        "rope_gains": torch.tensor([layer.rope.gain for layer in layers]),
        "rope_frequencies": torch.tensor([value for layer in layers for value in layer.rope.frequencies]),
        "group_ends": torch.tensor([group.layers.stop for group in groups], dtype=torch.int32),
        "span_ends": torch.tensor([span.stop for span in spans_of(groups)], dtype=torch.int32),
    }


@dataclass
class GroupTuning:
    taps: torch.Tensor  # [match length * contexts + context, column]
    spread: torch.Tensor  # [column]
    allowed_error: torch.Tensor  # [level]


@dataclass
class Tuning:
    step: float
    groups: list[GroupTuning]
    frequencies: torch.Tensor  # [table, letter]


@dataclass
class Draft:
    geometry: _native.Geometry
    names: dict[str, str]  # Under "checkpoint", and for people under "model".
    tensors: Tensors  # What all qualities share, on the CPU. Those with "draft." in their name stay out of the file.
    tunings: dict[str, Tuning] = field(default_factory=dict)
    notes: dict[str, object] = field(default_factory=dict)  # For people; no codec reads them.

    @property
    def deviations(self) -> list[torch.Tensor]:
        """Of each group's columns, on held-out text."""
        return [self.tensors[f"group{index}.draft.deviation"] for index in range(len(self.tensors["group_ends"]))]

    def codec(self) -> _native.LocalCodec:
        return _native.LocalCodec(self.geometry, self.serialise())

    def serialise(self) -> bytes:
        tensors = {name: tensor for name, tensor in self.tensors.items() if "draft." not in name}
        for quality, tuning in self.tunings.items():
            tensors |= {f"{quality}.{name}": tensor for name, tensor in self._tuned(tuning).items()}
        metadata = {
            "kvtrie_profile": str(_native.PROFILE_VERSION),
            **self.names,
            "notes": json.dumps(self.notes),
        }
        separate = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        return safetensors.torch.save(separate, metadata)

    def _tuned(self, tuning: Tuning) -> Tensors:
        tensors = {"step": torch.tensor([tuning.step]), "frequencies": tuning.frequencies}
        tick = tuning.step / _native.TICKS_PER_STEP
        for index, (group, deviation) in enumerate(zip(tuning.groups, self.deviations, strict=True)):
            name = f"group{index}"
            tensors |= {
                f"{name}.columns": columns_by_level(deviation, tuning.step),
                f"{name}.chain_scale": self.tensors[f"{name}.draft.chain_scale"] / tick,
                f"{name}.chain_gain": self.tensors[f"{name}.draft.chain_gain"] * tick,
                f"{name}.taps": group.taps,
                f"{name}.spread": group.spread,
                f"{name}.allowed_error": group.allowed_error,
            }
        return tensors
