"""Lets tensor-parallel ranks on CPUs store by the codec predictive, which needs all heads of a layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kvtrie import _native
from kvtrie.engine.connection import Rank
from kvtrie.vllm.kv_layout import KVCacheLayout, Section
from kvtrie.vllm.messages import Save
from kvtrie.vllm.pages import PageCall, Planes, SectionPages
from kvtrie.vllm.settings import ConnectorSettings

GatherRanks = Callable[[Any], list[Any] | None]  # Gives the first rank what each has given, and the others None.
_Copies = list[tuple[torch.Tensor, torch.Tensor]]  # A save's pages of each layer, as bytes.


class GatheredPages(SectionPages):
    """Each rank loads its own heads. The first stores all, from copies that the others send it."""

    def __init__(
        self,
        settings: ConnectorSettings,
        kv_layout: KVCacheLayout,
        section: Section,
        planes: Planes,
        rank: Rank,
        gather_ranks: GatherRanks,
    ) -> None:
        super().__init__(settings, kv_layout, section, planes, rank)
        self._planes, self._gather_ranks, self._width = planes, gather_ranks, rank.tensor_width
        self.stores = rank.tensor_rank == 0
        self._gathered: dict[int, list[_Copies]] = {}
        if self.stores:
            self.clients.append(section.connect(settings, Rank(layers=tuple(map(section.layers.index, planes)))))

    def gather(self, saves: list[Save]) -> None:
        """All ranks call it in the same steps. One leaves out the saves that it does not vouch for."""
        own: dict[int, _Copies] = {}
        try:
            own = {save.job: self._copies(save) for save in saves}
        finally:
            ranks = self._gather_ranks(own) or []
            self._gathered = {job: [rank[job] for rank in ranks] for job in own if all(job in rank for rank in ranks)}

    def save(self, save: Save, streams: bool = False) -> PageCall:
        if (ranks := self._gathered.pop(save.job, None)) is None:
            raise ValueError("another rank does not vouch for its KV")
        planes = []
        for number, (layer, (keys, _)) in enumerate(self._planes.items()):
            distinct = [rank[number] for rank in ranks[:: max(self._width // layer.heads, 1)]]
            joined = [torch.cat(halves, dim=1).view(keys.dtype) for halves in zip(*distinct, strict=True)]
            planes.append((joined[0], joined[1]))
        table = self._columns(save)
        for column in table.T:
            is_held = column != _native.NO_PAGE
            column[is_held] = np.searchsorted(self._held(column), column[is_held])
        writer = self.clients[-1]
        return self._put(writer, save, self._paged(writer, planes), table, streams)

    def _columns(self, save: Save) -> np.typing.NDArray[np.uint32]:
        return self._table(save.tables, len(save.prompt.tokens)).reshape(-1, len(self._tables))

    def _copies(self, save: Save) -> _Copies:
        held = [torch.from_numpy(self._held(column)) for column in self._columns(save).T]
        copies = []
        for table, halves in zip(self._table_of, self._planes.values(), strict=True):
            keys, values = (half[held[self._tables.index(table)]].contiguous().view(torch.uint8) for half in halves)
            copies.append((keys, values))
        return copies

    @staticmethod
    def _held(column: np.typing.NDArray[np.uint32]) -> np.typing.NDArray[np.int64]:
        """A pool cannot be empty, so it has vLLM's null page too."""
        return np.union1d(column[column != _native.NO_PAGE], [0]).astype(np.int64)
