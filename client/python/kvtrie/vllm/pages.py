"""Moves the rows or the opaque pages of one section between a worker's tensors and the cluster."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from kvtrie import _native
from kvtrie.engine.connection import Rank
from kvtrie.vllm.keys import keyed
from kvtrie.vllm.kv_layout import KVCacheLayout, Layer, Section
from kvtrie.vllm.messages import Load, Result, Save, Tables
from kvtrie.vllm.settings import ConnectorSettings

Planes = dict[Layer, tuple[torch.Tensor, torch.Tensor]]  # Keys and values, as [page, head, row, dim].


@dataclass(frozen=True)
class PageCall:
    job: int
    section: Section
    native: _native.Call

    @property
    def done(self) -> bool:
        return self.native.done

    def wait(self) -> Result:
        outcome = self.native.wait()
        tokens = outcome.tokens // self.section.rows * self.section.tokens
        return Result(self.job, tokens, outcome.bytes, outcome.seconds, outcome.reason)


class SectionPages:
    def __init__(
        self, settings: ConnectorSettings, kv_layout: KVCacheLayout, section: Section, planes: Planes, rank: Rank
    ) -> None:
        """`rank` is the worker's among those of its pipeline stage."""
        self.section, self.device = section, next(iter(planes.values()))[0].device
        self.number_of = {layer.name: number for number, layer in enumerate(planes)}
        is_copy = all(layer.heads == 1 for layer in section.layers)
        self.needs_team = self.device.type == "cuda" and rank.tensor_width > 1 and section.path == "rows"
        self.needs_team &= settings.is_predictive or is_copy
        # A rank that stands for all need not send a block from its start, as those that must cut it alike do.
        self.stores = rank.tensor_rank == 0 or not is_copy or self.needs_team
        rank = Rank() if is_copy and not self.needs_team else rank
        settings = replace(settings, gpu_memory=kv_layout.gpu_memory_of(section, settings.gpu_memory))
        self.client = section.connect(settings, replace(rank, layers=tuple(map(section.layers.index, planes))))
        self.clients = [self.client]
        if self.device.type == "cuda":
            self.client.open_gpu(self.device.index)
        self._settings, self._groups = settings, kv_layout.groups
        # The layers of one group may still split its blocks into pages of different sizes.
        self._table_of = [(layer.group, keys.shape[2]) for layer, (keys, _) in planes.items()]
        self._tables = sorted(set(self._table_of))
        self._pages = self._paged(self.client, list(planes.values()))

    def load(self, load: Load) -> PageCall:
        table, prompt = self._table(load.tables, len(load.prompt.tokens)), keyed(self.section, load.prompt)
        call = self.client.get(prompt, self._pages, table, load.seconds, load.awaits_hand_off, self.stream(), load.job)
        return PageCall(load.job, self.section, call)

    def save(self, save: Save, streams: bool = False) -> PageCall:
        """If it `streams`, the call waits to hear that its layers are ready."""
        return self._put(self.client, save, self._pages, self._table(save.tables, len(save.prompt.tokens)), streams)

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream) if self.device.type == "cuda" else 0

    def _paged(self, client: _native.PagedClient, planes: list[tuple[torch.Tensor, torch.Tensor]]) -> _native.Pages:
        tables = list(map(self._tables.index, self._table_of))
        return _native.Pages(client, planes, tables, len(self._tables))  # type: ignore[arg-type]

    def _put(
        self, client: _native.PagedClient, save: Save, pages: _native.Pages, table: np.ndarray, streams: bool
    ) -> PageCall:
        decoded = save.decoded_tokens if self.section.path == "rows" else 0
        call = client.put(
            keyed(self.section, save.prompt),
            pages,
            table.astype(np.uint32).ravel(),
            _native.Provenance(self._settings.quality, decoded),
            self._settings.timeout,
            ttl=self._settings.ttl_of(save.hands_off),
            stream=self.stream(),
            write_id=save.job,
            hand_off=streams,
        )
        return PageCall(save.job, self.section, call)

    def _table(self, tables: Tables, tokens: int) -> np.typing.NDArray[np.uint32]:
        """From blocks by group to [entry][table]."""
        section, entry_rows = self.section, self._pages.page_tokens
        entries, columns = -(-tokens * section.rows // section.tokens // entry_rows), []
        for group, page_rows in self._tables:
            split = self._groups[group].block_tokens * section.rows // section.tokens // page_rows
            blocks = np.array(tables[group], np.int64)[:, None]
            pages = np.where(blocks == _native.NO_PAGE, _native.NO_PAGE, blocks * split + np.arange(split))
            columns.append(pages.repeat(page_rows // entry_rows)[:entries])
        return np.stack(columns, axis=1).astype(np.uint32).ravel()
