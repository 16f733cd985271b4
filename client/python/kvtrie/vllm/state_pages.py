"""Moves states between a worker's tensors and the cluster, through the host's memory and on threads of its own."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from kvtrie import _native
from kvtrie.engine.connection import Rank
from kvtrie.vllm.copier import Copier, CopyCall, Copying
from kvtrie.vllm.keys import keyed
from kvtrie.vllm.kv_layout import KVCacheLayout, Section
from kvtrie.vllm.messages import Load, Result, StateSave
from kvtrie.vllm.row_scales import Bytes, has_row_scales, restore_scales, take_scales
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.states import State

_ONE_PAGE = np.zeros(1, np.uint32)

_Buffers = list[tuple[torch.Tensor, torch.Tensor]]  # Each state's keys and values, as [head, byte].


class StatePages:
    """The scheduler keeps a state's blocks as they are until its transfer has ended."""

    def __init__(
        self,
        settings: ConnectorSettings,
        kv_layout: KVCacheLayout,
        section: Section,
        states: Mapping[str, State],
        rank: Rank,
    ) -> None:
        self._settings, self._groups, self._section = settings, kv_layout.groups, section
        self._states = {layer: states[layer.name] for layer in section.layers if layer.name in states}
        self.stores = rank.tensor_rank == 0 or any(layer.heads > 1 for layer in self._states)
        self.client = section.connect(settings, replace(rank, layers=tuple(map(section.layers.index, self._states))))
        self.clients = [self.client]
        self._copier = Copier(next(iter(self._states.values())).components[0].device)

    def load(self, load: Load) -> CopyCall:
        return self._copier.start(load, load.seconds, partial(self._load, load))

    def save(self, save: StateSave) -> CopyCall:
        return self._copier.start(save, self._settings.timeout, partial(self._save, save))

    def _load(self, load: Load, deadline: float, copying: Copying) -> Result:
        buffers, left = self._buffers(), deadline - time.monotonic()
        outcome = self.client.get(keyed(self._section, load.prompt), self._paged(buffers), _ONE_PAGE, left).wait()
        if outcome.tokens == self._section.rows:
            for rows, scales in self._scaled_rows(buffers):
                restore_scales(rows, scales, self._section.dtype)
            with copying():
                for on_device, on_host in self._pieces(buffers, dict(enumerate(load.tables))):
                    on_device.copy_(on_host)
        return self._result(load, outcome)

    def _save(self, save: StateSave, deadline: float, copying: Copying) -> Result:
        buffers, settings = self._buffers(), self._settings
        with copying():
            for on_device, on_host in self._pieces(buffers, save.blocks):
                on_host.copy_(on_device)
        for rows, scales in self._scaled_rows(buffers):
            scales[...] = take_scales(rows, self._section.dtype)
        call = self.client.put(
            keyed(self._section, save.prompt),
            self._paged(buffers),
            _ONE_PAGE,
            _native.Provenance(settings.quality, 0),
            deadline - time.monotonic(),
            ttl=settings.ttl_of(save.hands_off),
            write_id=save.job,
        )
        return self._result(save, call.wait())

    def _result(self, order: Load | StateSave, outcome: _native.Outcome) -> Result:
        tokens = len(order.prompt.tokens) if outcome.tokens == self._section.rows else 0
        return Result(order.job, tokens, outcome.bytes, outcome.seconds, outcome.reason)

    def _buffers(self) -> _Buffers:
        """What no block fills stays zero."""
        row_bytes = self._section.rows * getattr(torch, self._section.dtype).itemsize
        buffers = []
        for layer, state in self._states.items():
            heads = state.components[0].shape[1]
            keys, values = (np.zeros((heads, dim * row_bytes), np.uint8) for dim in (layer.key_dim, layer.value_dim))
            buffers.append((torch.from_numpy(keys), torch.from_numpy(values)))
        return buffers

    def _scaled_rows(self, buffers: _Buffers) -> Iterator[tuple[Bytes, Bytes]]:
        """Keys as [head, row, byte], with the place of their scales."""
        rows = self._section.rows
        for layer, (keys, values) in zip(self._states, buffers, strict=True):
            if has_row_scales(self._section.dtype, layer.key_dim):
                yield keys.view(len(keys), rows, -1).numpy(), values[:, -rows:].numpy()

    def _paged(self, buffers: _Buffers) -> _native.Pages:
        dtype, planes = getattr(torch, self._section.dtype), []
        for keys, values in buffers:
            rows = keys.view(dtype).view(1, len(keys), self._section.rows, -1)
            planes.append((rows, values.view(dtype).view(*rows.shape[:3], -1) if values.numel() else rows[..., :0]))
        return _native.Pages(self.client, planes, [0] * len(planes), 1)  # type: ignore[arg-type]

    def _pieces(
        self, buffers: _Buffers, blocks: Mapping[int, list[int]]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each component of each block, with its place in the buffers. A state is in a group's last blocks."""
        for (layer, state), (keys, values) in zip(self._states.items(), buffers, strict=True):
            count, (largest, *others) = self._groups[layer.group].state_blocks, state.components
            last = [*[_native.NO_PAGE] * count, *blocks[layer.group]][-count:]
            for buffer, components in ((keys, [largest]), (values, others)):
                offset = 0
                for component, block in ((component, block) for component in components for block in last):
                    size = component[0, 0].numel()
                    if block != _native.NO_PAGE:
                        yield component[block], buffer[:, offset : offset + size].unflatten(1, component.shape[2:])
                    offset += size
