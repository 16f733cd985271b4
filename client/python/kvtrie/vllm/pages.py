"""Moves KV between one worker's tensors and the cluster."""

import logging

import numpy as np
import torch

from kvtrie import _native
from kvtrie.engine.connection import Rank, forward_log
from kvtrie.vllm.caches import Caches
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.messages import Load, Save, StateSave, Tables
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.support import UnsupportedError

logger = logging.getLogger("vllm.kvtrie")


class RowPages:
    """The layers of attention."""

    def __init__(self, settings: ConnectorSettings, kv_layout: KVCacheLayout, caches: Caches, tensor_rank: int) -> None:
        own = [rows.summary.layer for rows in caches.rows]
        self.number_of = {layer.name: number for number, layer in enumerate(own)}
        self.device = caches.rows[0].keys.device
        splits_heads = kv_layout.tensor_width > 1 and any(layer.heads > 1 for layer in kv_layout.layers)
        if self.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(f"KV on {self.device}", "it knows CPUs and CUDA")
        if self.device.type == "cpu" and splits_heads and settings.is_predictive and settings.stores:
            raise UnsupportedError("the codec predictive with tensor parallelism on CPUs", "use exact or turbo")
        self.needs_team = (
            self.device.type == "cuda" and kv_layout.tensor_width > 1 and (settings.is_predictive or not splits_heads)
        )

        rank = Rank(tensor_rank, kv_layout.tensor_width, tuple(map(kv_layout.layers.index, own)))
        self.client = kv_layout.connect_rows(settings, rank)
        if self.device.type == "cuda":
            self.client.open_gpu(self.device.index)
        self._settings, self._groups = settings, kv_layout.groups
        self._tables = sorted({layer.group for layer in own})
        self._page_tokens = caches.rows[0].keys.shape[2]
        self._pages = _native.Pages(
            self.client,
            [(rows.keys, rows.values) for rows in caches.rows],  # type: ignore[misc]
            [self._tables.index(layer.group) for layer in own],
            len(self._tables),
        )

    def load(self, load: Load) -> _native.Call:
        table = self._table(load.tables, len(load.prompt.tokens))
        return self.client.get(
            load.prompt.native(), self._pages, table, load.seconds, load.awaits_hand_off, self.stream(), load.job
        )

    def save(self, save: Save) -> _native.Call:
        own_ttl = self._settings.hand_off_ttl if save.hands_off else None
        return self.client.put(
            save.prompt.native(),
            self._pages,
            self._table(save.tables, len(save.prompt.tokens)),
            _native.Provenance(self._settings.quality, save.decoded_tokens),
            self._settings.timeout,
            ttl=own_ttl or self._settings.ttl or 0.0,
            stream=self.stream(),
            write_id=save.job,
            hand_off=save.hands_off,
        )

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream) if self.device.type == "cuda" else 0

    def forward_log(self) -> None:
        forward_log(self.client, logger)

    def _table(self, tables: Tables, tokens: int) -> np.typing.NDArray[np.uint32]:
        """From blocks by group to [page][table]."""
        columns = []
        for group in self._tables:
            split = self._groups[group].block_tokens // self._page_tokens
            blocks = np.array(tables[group], np.int64)[:, None]
            pages = np.where(blocks == _native.NO_PAGE, _native.NO_PAGE, blocks * split + np.arange(split))
            columns.append(pages.ravel()[: -(-tokens // self._page_tokens)])
        return np.stack(columns, axis=1).astype(np.uint32).ravel()


class StatePages:
    """The recurrent layers. A state is copied through the host's memory, on the engine's thread."""

    def __init__(self, settings: ConnectorSettings, kv_layout: KVCacheLayout, caches: Caches, share: str) -> None:
        self._settings, self._layers = settings, caches.states
        self.client = kv_layout.connect_states(settings, share)
        self._no_pages = _native.Pages(self.client, [], [], 1), np.empty(0, np.uint32)

    def load(self, load: Load) -> _native.Call:
        return self.client.get(load.prompt.native(), *self._no_pages, load.seconds)

    def place(self, load: Load, outcome: _native.Outcome) -> bool:
        """False unless the outcome has the whole prompt's state."""
        sizes = [pages.shape[1] for _, pages in self._layers]
        if outcome.tokens < len(load.prompt.tokens) or len(outcome.state) != sum(sizes):
            return False
        for (group, pages), state in zip(self._layers, torch.from_numpy(outcome.state).split(sizes), strict=True):
            pages[load.tables[group][-1]] = state
        return True

    def save(self, save: StateSave) -> _native.Call:
        state = torch.cat([pages[save.blocks[group]] for group, pages in self._layers]).cpu().numpy()
        provenance, ttl = _native.Provenance(self._settings.quality, 0), self._settings.ttl or 0.0
        return self.client.put(save.prompt.native(), *self._no_pages, provenance, self._settings.timeout, state, ttl)

    def forward_log(self) -> None:
        forward_log(self.client, logger)
