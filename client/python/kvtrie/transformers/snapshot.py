"""Tells whether a model has changed, quickly enough to be asked before every call and every forward pass."""

import hashlib
import operator
from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from kvtrie import _native
from kvtrie.transformers.hooks import GLOBAL_HOOKS
from kvtrie.transformers.longrope import tables_in_use
from kvtrie.transformers.positions import POSITION_OFFSET

# What PyTorch keeps on every module for backward passes and state dicts.
_NO_PART_IN_FORWARD = frozenset(vars(torch.nn.Module())) - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
}
_IGNORED = _NO_PART_IN_FORWARD | {POSITION_OFFSET}
_SKIPPED = object()

# A write through `.data`, or in inference mode, bumps no version. So this much of each tensor is read as well.
_RUNS = 4
_RUN_BYTES = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_version_of = operator.attrgetter("_version")
_forward_of = operator.attrgetter("forward")


class Snapshot:
    """Of every attribute, hook, submodule and tensor of a module, and of the configurations that those refer to."""

    def __init__(self, root: torch.nn.Module, embeddings: torch.Tensor) -> None:
        # Flat lists, so that a comparison runs no Python for each entry.
        self._containers: list[Any] = []
        self._objects: list[tuple[Any, ...]] = []
        self._tensors: list[torch.Tensor] = []
        rewritten = {id(getattr(module, name)) for module in root.modules() for name in tables_in_use(module)}
        self._visit([root, *GLOBAL_HOOKS], rewritten)
        self._classes = list({type(module) for module in root.modules()})
        self._forwards = list(map(_forward_of, self._classes))
        self._versioned = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._versions = list(map(_version_of, self._versioned))
        self._pointers = list(map(torch.Tensor.data_ptr, self._tensors))

        readable = [tensor for tensor in self._tensors if _is_readable(tensor)]
        # `Tensor.numpy` would forbid resizing the storage from then on.
        self._host_runs = _native.MemorySample([run for x in readable if x.is_cpu for run in np.from_dlpack(_runs(x))])
        # Views of these are not kept, or `model.cpu()` would free nothing.
        self._on_devices: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in readable:
            if not tensor.is_cpu:
                self._on_devices.setdefault(tensor.device, []).append(tensor)
        self._device_samples = list(map(_sample, self._on_devices.values()))

        # A whole row or column that is rewritten, as in an ablation, crosses a matrix's edge.
        matrices = [x for x in readable if x is not embeddings and (x.ndim == 2 or (x.ndim > 2 and x.is_contiguous()))]
        self._host_edges = _native.MemorySample([edge for x in matrices if x.is_cpu for edge in _host_edges(x)])
        self._matrices: dict[tuple[torch.device, int], list[torch.Tensor]] = {}
        for matrix in matrices:
            if not matrix.is_cpu:
                self._matrices.setdefault((matrix.device, matrix.element_size()), []).append(matrix)
        self._device_edges = self._edges_on_devices()

        # Single rows of the embeddings are commonly rewritten, and a sample would miss them.
        self._embeddings = embeddings if _is_readable(embeddings) else None
        self._first_column = self._column().clone()

    def holds(self, tokens: Sequence[int]) -> bool:
        """Whether the model is as it was, with the embeddings of these tokens."""
        return (
            _native.hold_same_objects(self._containers, self._objects, _SKIPPED)
            and list(map(_forward_of, self._classes)) == self._forwards
            and list(map(_version_of, self._versioned)) == self._versions
            and list(map(torch.Tensor.data_ptr, self._tensors)) == self._pointers
            and self._host_runs.holds()
            and all(map(torch.equal, map(_sample, self._on_devices.values()), self._device_samples))
            and self._has_embeddings_of(tokens)
        )

    def has_same_edges(self) -> bool:
        """Only if it `holds`. It reads a value of each row of each matrix, which takes longer."""
        return self._host_edges.holds() and all(map(torch.equal, self._edges_on_devices(), self._device_edges))

    def _edges_on_devices(self) -> list[torch.Tensor]:
        return [torch.cat([edge for x in own for edge in _edges(x)]) for own in self._matrices.values()]

    def _has_embeddings_of(self, tokens: Sequence[int]) -> bool:
        if self._embeddings is None or not tokens:
            return True
        rows = torch.frombuffer(array("q", tokens), dtype=torch.int64).to(self._embeddings.device)
        return self._column().index_select(0, rows).equal(self._first_column.index_select(0, rows))

    def _column(self) -> torch.Tensor:
        return torch.empty(0) if self._embeddings is None else self._embeddings.detach()[:, 0]

    def _visit(self, value: Any, seen: set[int]) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self._tensors.append(value)
        elif isinstance(value, torch.nn.Module | PreTrainedConfig):
            self._watch(vars(value), [_SKIPPED if name in _IGNORED else x for name, x in vars(value).items()], seen)
        elif isinstance(value, dict | list):
            self._watch(value, value.values() if isinstance(value, dict) else value, seen)

    def _watch(self, container: Any, objects: Iterable[Any], seen: set[int]) -> None:
        # An offloaded tensor is replaced in every pass.
        watched = tuple(_SKIPPED if isinstance(x, torch.Tensor) and x.is_meta else x for x in objects)
        self._containers.append(container)
        self._objects.append(watched)
        for value in watched:
            self._visit(value, seen)


def stamp(tensor: torch.Tensor) -> Hashable:
    """It changes with the tensor, as far as a snapshot can tell."""
    if tensor.is_meta:
        return tuple(tensor.shape)
    sample = _sample([tensor]).cpu().numpy().tobytes() if _is_readable(tensor) else b""
    if sample and tensor.ndim > 1:
        sample = hashlib.sha256(sample + torch.cat(_edges(tensor)).cpu().numpy().tobytes()).digest()
    return id(tensor), 0 if tensor.is_inference() else tensor._version, tensor.data_ptr(), tensor.dtype, sample


def _is_readable(tensor: torch.Tensor) -> bool:
    """A subclass that wraps other tensors has no bytes of its own."""
    return type(tensor.data) is torch.Tensor and tensor.layout == torch.strided and tensor.data_ptr() != 0


def _runs(tensor: torch.Tensor) -> torch.Tensor:
    """A view, as [run, byte], from the start of the tensor's memory to its end."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided([extent], [1]).view(torch.uint8)
    if len(memory) <= _RUNS * _RUN_BYTES:
        return memory[None]
    return memory.unfold(0, _RUN_BYTES, (len(memory) - _RUN_BYTES) // (_RUNS - 1))


def _edges(matrix: torch.Tensor) -> list[torch.Tensor]:
    """The bits of its first row and its first column."""
    grid = matrix.detach().view(_INTEGERS[matrix.element_size()]).flatten(0, -2)
    return [grid[0], grid[:, 0]]


def _host_edges(matrix: torch.Tensor) -> list[NDArray[Any]]:
    """As `_edges`, with half the cache misses: one word holds the end of a row and the start of the next."""
    row, column = map(np.from_dlpack, _edges(matrix))
    if not matrix.is_contiguous() or row.itemsize > 4 or len(column) % 2:
        return [row, column]
    pairs = np.lib.stride_tricks.as_strided(row[-1:], (len(column) // 2, 2), (2 * row.nbytes, row.itemsize))
    return [row, pairs.view(f"i{2 * row.itemsize}")[:, 0]]


def _sample(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([_runs(tensor).flatten() for tensor in tensors])
