"""A profile while it is being tuned, and the file that it becomes. docs/formats.md lists the tensors."""

import json
from dataclasses import dataclass, field

import safetensors.torch
import torch

from kvtrie import _native
from kvtrie.calibration.fitting import TokenPredictor, Transform
from kvtrie.calibration.runner import Runner
from kvtrie.calibration.statistics import Group

# Attention dwells on the start of a prompt and on its end, so those tokens get finer steps.
HEAD_LEVELS = [4] * 16 + [2] * 48
TAIL_LEVELS = [6] * 16 + [4] * 48

# A column is sent if its deviation is above this many steps. At 0.3 frames are a tenth smaller at equal KL, but the
# decoder multiplies 40% more.
_SENT_ABOVE = 0.5


def columns_by_level(deviation: torch.Tensor, step: float) -> list[int]:
    """How many columns a token sends at each level. Unused levels add none, which keeps the matrices small."""
    finest = _native.STEP_SIXTEENTHS[max(HEAD_LEVELS + TAIL_LEVELS)]
    steps = [step * max(sixteenths, finest) / _native.STEP_SIXTEENTHS[0] for sixteenths in _native.STEP_SIXTEENTHS]
    counts = [int((deviation > _SENT_ABOVE * own_step).sum()) for own_step in steps]
    return [max(1, round(count / _native.LANES)) * _native.LANES for count in counts]


@dataclass
class GroupDraft:
    group: Group
    transform: Transform
    deviation: torch.Tensor  # Of each of the transform's columns, on held-out text.


@dataclass
class Tuning:
    step: float
    taps: list[torch.Tensor]  # For each group, [match length * contexts + context, column].
    spread: list[torch.Tensor]  # For each group, [column].
    frequencies: torch.Tensor  # [table, letter]


@dataclass
class Draft:
    runner: Runner
    checkpoint: str
    predictor: TokenPredictor
    groups: list[GroupDraft]
    tunings: dict[str, Tuning]
    notes: dict[str, object] = field(default_factory=dict)  # For people; no codec reads them.

    def codec(self) -> _native.LocalCodec:
        return _native.LocalCodec(self.runner.geometry, self.serialise())

    def serialise(self) -> bytes:
        layers = self.runner.layout.layers
        shapes = [[x.heads, x.key_dim, x.value_dim, len(x.rope.frequencies), x.rope.neighbours] for x in layers]
        tensors = {
            "layers": torch.tensor(shapes, dtype=torch.int32),
            "rope_gains": torch.tensor([layer.rope.gain for layer in layers]),
            "rope_frequencies": torch.tensor([value for layer in layers for value in layer.rope.frequencies]),
            "head_levels": torch.tensor(HEAD_LEVELS, dtype=torch.uint8),
            "tail_levels": torch.tensor(TAIL_LEVELS, dtype=torch.uint8),
            "token_features": self.predictor.features,
            "group_ends": torch.tensor([draft.group.layer_end for draft in self.groups], dtype=torch.int32),
        }
        for quality, tuning in self.tunings.items():
            tensors[f"{quality}.step"] = torch.tensor([tuning.step])
            tensors[f"{quality}.frequencies"] = tuning.frequencies
        for index in range(len(self.groups)):
            tensors |= self._group_tensors(index)
        metadata = {
            "kvtrie_profile": str(_native.PROFILE_VERSION),
            "checkpoint": self.checkpoint,
            "notes": json.dumps(self.notes),
        }
        separate = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        return safetensors.torch.save(separate, metadata)

    def _group_tensors(self, index: int) -> dict[str, torch.Tensor]:
        draft, name = self.groups[index], f"group{index}"
        sent = {quality: columns_by_level(draft.deviation, tuning.step) for quality, tuning in self.tunings.items()}
        kept = max(map(max, sent.values()))
        row, transform = draft.group.columns, draft.transform
        tensors = {
            f"{name}.mean": self.predictor.mean[row],
            f"{name}.predictor": self.predictor.matrix.weights[:, row],
            f"{name}.predictor_scale": self.predictor.matrix.scale[row],
            f"{name}.input_scale": transform.input_scale,
            f"{name}.analysis": transform.analysis.weights[:, :kept],
            f"{name}.analysis_scale": transform.analysis.scale[:kept],
            f"{name}.synthesis": transform.synthesis.weights[: _native.REFINED_COLUMNS + kept],
            f"{name}.synthesis_scale": transform.synthesis.scale,
        }
        for quality, tuning in self.tunings.items():
            tensors[f"{quality}.{name}.columns"] = torch.tensor(sent[quality], dtype=torch.int32)
            tensors[f"{quality}.{name}.taps"] = tuning.taps[index][:, :kept]
            tensors[f"{quality}.{name}.spread"] = tuning.spread[index][:kept]
        return tensors
