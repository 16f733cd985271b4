"""Moves the rows or the opaque pages of one section between a worker's tensors and the cluster."""

import logging
import math
import time
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch

from kvtrie import _native
from kvtrie.engine.audit import ScratchPages
from kvtrie.engine.connection import Rank
from kvtrie.vllm.copier import Copier, CopyCall, Copying
from kvtrie.vllm.keys import keyed
from kvtrie.vllm.kv_layout import KVCacheLayout, Layer, Section
from kvtrie.vllm.messages import Comparison, Load, Result, Save
from kvtrie.vllm.settings import ConnectorSettings

Planes = dict[Layer, tuple[torch.Tensor, torch.Tensor]]  # Keys and values, as [page, head, row, dim].
Table = np.typing.NDArray[np.uint32]  # [entry, table]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def as_integers(plane: torch.Tensor) -> torch.Tensor:
    """PyTorch can neither index nor pickle every fp8 type."""
    return plane.view(_INTEGERS[plane.element_size()])


def open_gpu(client: _native.PagedClient, ordinal: int) -> None:
    """An engine starts without it. Each later call tries again."""
    try:
        client.open_gpu(ordinal)
    except ValueError as error:
        logging.getLogger("vllm.kvtrie").warning("%s, so loads miss and saves are dropped while that lasts", error)


@dataclass(frozen=True)
class PageCall:
    job: int
    section: Section
    native: _native.Call
    times_frames: bool = False
    began_at: float = field(default_factory=time.time)

    @property
    def done(self) -> bool:
        return self.native.done

    def wait(self) -> Result:
        outcome = self.native.wait()
        tokens = outcome.tokens // self.section.rows * self.section.tokens
        result = Result(self.job, tokens, outcome.bytes, outcome.seconds, outcome.reason, began_at=self.began_at)
        if not (self.times_frames and outcome.seconds_since_first_frame):
            return result
        first, last = outcome.seconds_since_first_frame, outcome.seconds_since_last_frame
        return replace(result, first_frame_at=result.ended_at - first, last_frame_at=result.ended_at - last)


class SectionPages:
    codes_in_place = True  # If not, it copies the pages first, so a hand-off cannot leave layer by layer.

    def __init__(
        self,
        settings: ConnectorSettings,
        kv_layout: KVCacheLayout,
        section: Section,
        planes: Planes,
        rank: Rank,
        follows: bool = True,
        may_form_team: bool = True,
    ) -> None:
        """`rank` is the worker's among those of its pipeline stage. It `follows` the published profile."""
        self.section, self.device = section, next(iter(planes.values()))[0].device
        self.number_of = {layer.name: number for number, layer in enumerate(planes)}
        is_copy = all(layer.heads == 1 for layer in section.layers)
        self._codes_on_gpu = self.codes_in_place and self.device.type == "cuda"
        self.needs_team = self._codes_on_gpu and rank.tensor_width > 1 and section.path == "rows"
        self.needs_team &= may_form_team and (settings.is_predictive or is_copy)
        # A rank that stands for all need not send a block from its start, as those that must cut it alike do.
        self.stores = rank.tensor_rank == 0 or not is_copy or self.needs_team
        rank = Rank() if is_copy and not self.needs_team else rank
        settings = replace(settings, gpu_memory=kv_layout.gpu_memory_of(section, settings.gpu_memory))
        self.client = section.connect(settings, replace(rank, layers=tuple(map(section.layers.index, planes))), follows)
        self.clients = [self.client]
        self.profile_copiers = [section.copier_for(self.client)]
        if self._codes_on_gpu:
            open_gpu(self.client, self.device.index)
        self._settings, self._groups, self._planes = settings, kv_layout.groups, planes
        # The layers of one group may still split its blocks into pages of different sizes.
        self._table_of = [(layer.group, keys.shape[2]) for layer, (keys, _) in planes.items()]
        self._tables = sorted(set(self._table_of))
        if self.device.type == "cpu" or self._codes_on_gpu:
            self._pages = self._paged(self.client, list(planes.values()))

    def load(self, load: Load) -> PageCall | CopyCall:
        return self._get(load, self._pages, self._table(load))

    def save(self, save: Save, streams: bool = False) -> PageCall | CopyCall:
        """If it `streams`, the call waits to hear that its layers are ready."""
        return self._put(self.client, save, self._pages, self._table(save), self._settings.timeout, streams)

    def compare(self, order: Comparison) -> CopyCall:
        """It copies the computed rows at once, so their blocks need not be held."""
        table, tokens = self._table(order), np.arange(order.begin, len(order.prompt.tokens))
        entry_rows = math.gcd(*(page_rows for _, page_rows in self._tables))
        computed = []
        for own, halves in zip(self._table_of, self._planes.values(), strict=True):
            pages = table[tokens // entry_rows, self._tables.index(own)].astype(np.int64)
            if (pages == _native.NO_PAGE).any():
                raise ValueError("the rows to audit have left their window")
            pages_at, rows_at = (torch.from_numpy(x).to(self.device) for x in (pages, tokens % own[1]))
            computed += [as_integers(half)[pages_at, :, rows_at].view(half.dtype).transpose(0, 1) for half in halves]
        return self._copier.start(order, self._settings.timeout, partial(self._compare, order, computed))

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream) if self._codes_on_gpu else 0

    @cached_property
    def _copier(self) -> Copier:
        return Copier(self.device)

    def _compare(self, order: Comparison, computed: list[torch.Tensor], deadline: float, copying: Copying) -> Result:
        with copying():
            computed = [plane.cpu() for plane in computed]
        # The stored rows go to pages of one link each.
        by_link = [plane.unflatten(1, (-1, _native.LINK_TOKENS)).transpose(0, 1) for plane in computed]
        scratch = ScratchPages(self.client, by_link)
        table = np.r_[np.full(order.begin // _native.LINK_TOKENS, _native.NO_PAGE), np.arange(len(by_link[0]))]
        prompt, seconds = keyed(self.section, order.prompt), deadline - time.monotonic()
        outcome = self.client.get(prompt, scratch.pages, table.astype(np.uint32), seconds).wait()
        error = scratch.error(self._settings.quality) if outcome.tokens == len(order.prompt.tokens) else None
        return Result(order.job, outcome.tokens, outcome.bytes, outcome.seconds, outcome.reason, error)

    def _paged(self, client: _native.PagedClient, planes: list[tuple[torch.Tensor, torch.Tensor]]) -> _native.Pages:
        tables = list(map(self._tables.index, self._table_of))
        return _native.Pages(client, planes, tables, len(self._tables))  # type: ignore[arg-type]

    def _get(self, load: Load, pages: _native.Pages, table: Table) -> PageCall:
        prompt = keyed(self.section, load.prompt)
        call = self.client.get(
            prompt, pages, table.ravel(), load.seconds, load.awaits_hand_off, self.stream(), load.job, load.is_layerwise
        )
        return PageCall(load.job, self.section, call, times_frames=not load.is_layerwise)

    def _put(
        self,
        client: _native.PagedClient,
        save: Save,
        pages: _native.Pages,
        table: Table,
        seconds: float,
        streams: bool = False,
    ) -> PageCall:
        decoded = save.decoded_tokens if self.section.path == "rows" else 0
        prompt = keyed(self.section, save.prompt)
        if save.block_hashes is not None:
            save.block_hashes.attach(self.section.path, prompt)
        call = client.put(
            prompt,
            pages,
            table.ravel(),
            _native.Provenance(self._settings.quality, decoded),
            seconds,
            ttl=self._settings.ttl_of(save.hands_off),
            stream=self.stream(),
            write_id=save.job,
            hand_off=streams,
        )
        return PageCall(save.job, self.section, call)

    def _table(self, order: Load | Save | Comparison) -> Table:
        section, tokens = self.section, len(order.prompt.tokens)
        entry_rows = math.gcd(*(page_rows for _, page_rows in self._tables))
        entries, columns = -(-tokens * section.rows // section.tokens // entry_rows), []
        for group, page_rows in self._tables:
            split = self._groups[group].block_tokens * section.rows // section.tokens // page_rows
            blocks = np.array(order.tables[group], np.int64)[:, None]
            pages = np.where(blocks == _native.NO_PAGE, _native.NO_PAGE, blocks * split + np.arange(split))
            columns.append(pages.repeat(page_rows // entry_rows)[:entries])
        return np.stack(columns, axis=1).astype(np.uint32)

    def _compact(self, order: Load | Save) -> tuple[Table, list[torch.Tensor]]:
        """A table for copies of the order's pages, and each layer's pages. A pool is never empty, so page 0 is one."""
        table, held = self._table(order), []
        for column in table.T:
            is_held = column != _native.NO_PAGE
            held.append(np.union1d(column[is_held], [0]).astype(np.int64))
            column[is_held] = np.searchsorted(held[-1], column[is_held])
        return table, [torch.from_numpy(held[self._tables.index(own)]) for own in self._table_of]

    def _copies(self, held: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Of each layer's pages, in the host's memory."""
        copies = []
        for pages, halves in zip(held, self._planes.values(), strict=True):
            keys, values = (as_integers(half)[pages.to(self.device)].cpu().view(half.dtype) for half in halves)
            copies.append((keys, values))
        return copies
