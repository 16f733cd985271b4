"""Sets a worker up. All of an engine's workers do so at the same time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kvtrie import _native
from kvtrie.vllm.caches import read_caches
from kvtrie.vllm.identity import Engine, make_kv_layout, reloaded_checkpoint
from kvtrie.vllm.pages import RowPages, StatePages
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.weights import WeightWatch
from kvtrie.vllm.worker import WorkerSide

_TEAM_SECONDS = 120.0


@dataclass(frozen=True)
class Place:
    """A worker's, in its engine."""

    stage: int
    tensor_rank: int
    gather_stages: Callable[[Any], list[Any]]  # What each pipeline stage gives.
    from_first_rank: Callable[[Any], Any]  # What tensor rank 0 of this stage gives.
    worker: Any  # vLLM's.
    engine: Engine


def start_worker(
    settings: ConnectorSettings, config: Any, cache_config: Any, tensors: dict[str, torch.Tensor], place: Place
) -> WorkerSide:
    """Raises ValueError for what it cannot serve. No node need be up."""
    caches = read_caches(config, cache_config, tensors, place.worker.get_model())
    stages = place.gather_stages(([rows.summary for rows in caches.rows], caches.state_layout))
    width = config.parallel_config.tensor_parallel_size
    shares = [
        layout and f"vLLM {place.engine.version} on {config.device_config.device_type} {rank}/{width} {layout}"
        for _, layout in stages
        for rank in range(width)
    ]
    summaries = [summary for own, _ in stages for summary in own]
    kv_layout = make_kv_layout(config, settings, caches.groups, summaries, shares, place.engine)

    rows = RowPages(settings, kv_layout, caches, place.tensor_rank) if caches.rows else None
    if rows is not None and rows.needs_team:
        team = place.from_first_rank(_native.PagedClient.new_team_id() if place.tensor_rank == 0 else None)
        rows.client.join_team(rows.device.index, team, _TEAM_SECONDS)
    number = place.stage * width + place.tensor_rank
    states = StatePages(settings, kv_layout, caches, shares[number]) if shares[number] else None
    watch = WeightWatch(place.worker, kv_layout.model, partial(reloaded_checkpoint, config))
    return WorkerSide(number, kv_layout, rows, states, watch)
