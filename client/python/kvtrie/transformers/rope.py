"""How a model rotates its keys by position, found by trying its own tables on them."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from kvtrie.transformers.longrope import switches_of

PROBE_POSITION = 11

# Others, such as dynamic, may have other frequencies at each length of a sequence. Axial is for images' patches.
_KNOWN_SCHEMES = ("default", "linear", "yarn", "llama3", "proportional", "axial", "longrope")

# What a rotation may leave unexplained of the keys' energy. bfloat16 leaves under 1%, and a wrong one over 10%.
_TOLERANCE = 0.04


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = ()
    neighbours: bool = False
    gain: float = 1.0

    def turn(self, keys: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Rotates float32 keys [..., token, dim] by `positions`. Negative positions undo a rotation."""
        pairs = len(self.frequencies)
        angles = positions.to(keys)[:, None] * keys.new_tensor(self.frequencies)
        first = slice(0, 2 * pairs, 2) if self.neighbours else slice(0, pairs)
        second = slice(1, 2 * pairs, 2) if self.neighbours else slice(pairs, 2 * pairs)
        cosines, sines = angles.cos(), angles.sin()
        turned = keys.clone()
        turned[..., first] = keys[..., first] * cosines - keys[..., second] * sines
        turned[..., second] = keys[..., second] * cosines + keys[..., first] * sines
        return turned


def refuse_unsafe_positions(model: Any) -> None:
    for module in model.modules():
        named = vars(module).get("rope_type", {})
        for rope_type in named.values() if isinstance(named, dict) else [named]:
            if rope_type not in _KNOWN_SCHEMES:
                raise ValueError(
                    f"this model's position scheme, {rope_type} RoPE, may change with the length of the sequence, "
                    "so the KV of a prefix is unsafe to reuse"
                )
    if len(switches := switches_of(model)) > 1:
        raise ValueError(f"this model's layers switch their RoPE tables at several lengths, {sorted(switches)}")
    if any(switch <= PROBE_POSITION for switch in switches):
        raise ValueError(f"this model switches its RoPE table within its first {PROBE_POSITION + 1} tokens")


def candidate_ropes(model: Any) -> list[Rope]:
    ropes = []
    for module in model.modules():
        for name, table in module.named_buffers(recurse=False):
            if name.endswith("inv_freq") and "original" not in name:
                gain = getattr(module, name.replace("inv_freq", "attention_scaling"), 1.0)
                rope = Rope(tuple(table.float().tolist()), False, float(gain))
                ropes += [rope, replace(rope, neighbours=True)]
    return list(dict.fromkeys(ropes))


def matching_rope(keys: torch.Tensor, ropes: list[Rope]) -> Rope:
    """`keys` is a batch of one token at position 0 and at PROBE_POSITION.

    Missing a rotation costs the predictive codec bytes, never correctness: it applies whatever it undid.
    """
    at_zero, moved = keys.float()

    def unexplained(rope: Rope) -> float:
        return float((rope.turn(at_zero, torch.tensor([PROBE_POSITION])) - moved).square().sum())

    best = min([Rope(), *(rope for rope in ropes if 2 * len(rope.frequencies) <= keys.shape[-1])], key=unexplained)
    return best if unexplained(best) <= _TOLERANCE * float(moved.square().sum()) else Rope()
