"""Fits a profile to an engine that keeps the two values of each rotated pair side by side.

DeepSeek's checkpoints, and so vLLM, have the rotated part of a latent in that order. transformers moves the first of
each pair into the first half, and a profile has the order of transformers. The values are the same.
"""

import itertools
from collections.abc import Collection
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from kvtrie.calibration.rounding import pack, unpack
from kvtrie.offline.profile_copies import save_copy
from kvtrie.offline.work import Tensors

_PAIRING = 4  # A column of the tensor `layers`.


def with_neighbours(profile: Path, layers: Collection[int]) -> Path:
    """A profile in which these layers of the geometry pair neighbours: this one, or a copy in the cache folder."""
    try:
        with safe_open(profile, "pt") as file:
            shapes, metadata = file.get_tensor("layers").tolist(), file.metadata()
            changed = {x for x, (*_, pairs, paired) in enumerate(shapes) if x in layers and pairs and not paired}
            if not changed:
                return profile
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is not a mapping.
        _reorder(tensors, shapes, changed)
    except (OSError, SafetensorError, LookupError, RuntimeError) as error:
        raise ValueError(f"cannot read the profile {profile}: {error}") from None
    return save_copy(safetensors.torch.save(tensors), metadata)


def _reorder(tensors: Tensors, shapes: list[list[int]], changed: set[int]) -> None:
    planes: list[torch.Tensor] = []  # For each, the column that each of its columns comes from.
    for index, (heads, key_dim, value_dim, pairs, _) in enumerate(shapes):
        keys = torch.arange(heads * key_dim).view(heads, key_dim)
        if index in changed:
            keys[:, : 2 * pairs] = keys[:, : 2 * pairs].unflatten(1, (2, pairs)).mT.flatten(1).clone()
            tensors["layers"][index, _PAIRING] = 1
        planes += keys.flatten(), torch.arange(heads * value_dim)
    starts = [0, *itertools.accumulate(map(len, planes))]
    row = torch.cat([plane + start for plane, start in zip(planes, starts, strict=False)])
    if "first_token.mean" in tensors:
        _move_values(tensors, "first_token", ("mean", "step", "table"), row)

    first_groups = [0, *tensors["span_ends"].tolist()[:-1]]
    for group, (first, end) in enumerate(itertools.pairwise([0, *tensors["group_ends"].tolist()])):
        order = row[starts[2 * first] : starts[2 * end]] - starts[2 * first]
        _move_values(tensors, f"group{group}", ("mean", "input_scale", "predictor_scale", "synthesis_scale"), order)
        for name in ("predictor", "synthesis"):
            _move_weights(tensors, f"group{group}.{name}", 1, order)
        for name in ("analysis", "survey"):
            _move_weights(tensors, f"group{group}.{name}", 0, order)
        if group in first_groups:
            _move_weights(tensors, f"span{first_groups.index(group)}.signature", 0, order)

    features = tensors["token_features"].shape[1]
    for index, (plane, context) in enumerate(zip(planes, tensors["exact.contexts"].tolist(), strict=True)):
        name, begin = f"exact.plane{index}", starts[index] - context
        _move_values(tensors, name, ("unit", "mean", "gain", "shrink", "spread"), plane)
        _move_weights(tensors, f"{name}.weights", 1, plane)
        # A context may begin inside a plane, and so gain values that it had no weights for.
        sources = row[begin : starts[index]] - begin
        inputs = torch.cat([torch.arange(features), torch.where(sources < 0, -1, features + sources)])
        _move_weights(tensors, f"{name}.weights", 0, inputs)


def _move_values(tensors: Tensors, prefix: str, names: tuple[str, ...], order: torch.Tensor) -> None:
    tensors |= {f"{prefix}.{name}": tensors[f"{prefix}.{name}"][order] for name in names}


def _move_weights(tensors: Tensors, name: str, axis: int, order: torch.Tensor) -> None:
    """An entry of -1 gives zeros."""
    weights = unpack(tensors[name])
    lines = weights.transpose(0, axis)
    lines[: len(order)] = lines[order] * (order >= 0)[:, None]
    tensors[name] = pack(weights)
