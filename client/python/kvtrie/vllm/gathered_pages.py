"""Lets tensor-parallel ranks on CPUs store by the codec predictive, which needs all heads of a layer."""

from collections.abc import Callable
from typing import Any

import torch

from kvtrie.engine.connection import Rank
from kvtrie.vllm.kv_layout import KVCacheLayout, Section
from kvtrie.vllm.messages import Save
from kvtrie.vllm.pages import PageCall, Planes, SectionPages, as_integers
from kvtrie.vllm.settings import ConnectorSettings

GatherRanks = Callable[[Any], list[Any] | None]  # Gives the first rank what each has given, and the others None.
_Copies = list[tuple[torch.Tensor, torch.Tensor]]  # A save's pages of each layer, as integers.


class GatheredPages(SectionPages):
    """Each rank loads its own heads. The first stores all, from copies that the others send it."""

    codes_in_place = False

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
        self._gather_ranks, self._width = gather_ranks, rank.tensor_width
        self.stores = rank.tensor_rank == 0
        self._gathered: dict[int, list[_Copies]] = {}
        if self.stores:
            self.clients.append(section.connect(settings, Rank(layers=tuple(map(section.layers.index, planes)))))
            self.profile_copiers.append(section.copier_for(self.clients[-1]))

    def gather(self, saves: list[Save]) -> None:
        """All ranks call it in the same steps. One leaves out the saves that it does not vouch for."""
        own: dict[int, _Copies] = {}
        try:
            own = {save.job: self._own_pages(save) for save in saves}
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
        writer = self.clients[-1]
        return self._put(writer, save, self._paged(writer, planes), self._compact(save)[0], self._settings.timeout)

    def _own_pages(self, save: Save) -> _Copies:
        return [(as_integers(keys), as_integers(values)) for keys, values in self._copies(self._compact(save)[1])]
