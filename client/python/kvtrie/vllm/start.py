"""Sets a worker up. All of an engine's workers do so at the same time."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from kvtrie import _native
from kvtrie.engine.connection import Rank
from kvtrie.vllm.caches import read_caches
from kvtrie.vllm.gathered_pages import GatheredPages, GatherRanks
from kvtrie.vllm.groups import read_groups
from kvtrie.vllm.identity import Engine, describe_adapters, describe_frontend, reloaded_checkpoint
from kvtrie.vllm.kv_layout import KVCacheLayout, Section
from kvtrie.vllm.pages import Planes, SectionPages
from kvtrie.vllm.paths import GatherStages, choose_paths, draw_sections
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.staged_pages import StagedPages, lacks_kernels
from kvtrie.vllm.state_pages import StatePages
from kvtrie.vllm.support import UnsupportedError, check_layerwise, has_unordered_collectives
from kvtrie.vllm.weights import WeightWatch
from kvtrie.vllm.worker import WorkerSide

_TEAM_SECONDS = 120.0


@dataclass(frozen=True)
class Place:
    """A worker's, in its engine."""

    stage: int
    rank: int  # In its stage, counting those of tensor and of prefill context parallelism.
    gather_stages: GatherStages
    gather_ranks: GatherRanks
    from_first_rank: Callable[[Any], Any]  # What tensor rank 0 of this stage gives.
    worker: Any  # vLLM's.
    engine: Engine


def start_worker(
    settings: ConnectorSettings, config: Any, cache_config: Any, tensors: dict[str, torch.Tensor], place: Place
) -> WorkerSide:
    """Raises ValueError for what it cannot serve. No node need be up."""
    parallel = config.parallel_config
    rank = Rank(place.rank, parallel.tensor_parallel_size * parallel.prefill_context_parallel_size)
    groups = read_groups(config, cache_config)
    caches = read_caches(config, cache_config, groups, tensors, place.worker.get_model())
    paths = choose_paths(config, caches, rank.tensor_width, settings.is_predictive, place.gather_stages)
    model, media_settings, sections = draw_sections(config, settings, place.engine, groups, paths, place.gather_stages)
    kv_layout = KVCacheLayout(
        model,
        tuple(groups),
        tuple(sections),
        parallel.pipeline_parallel_size * rank.tensor_width,
        place.engine.has_other_connectors,
        cache_config.cache_hit_alignment_tokens or _native.LINK_TOKENS,
        describe_adapters(config),
        media_settings,
        copies_states_late=bool(config.speculative_config) and parallel.pipeline_parallel_size > 1,
        frontend=describe_frontend(config),
    )
    if settings.layerwise:
        check_layerwise(config, kv_layout, not any(lacks_kernels(tensor.device) for tensor in tensors.values()))
    if place.rank == 0:
        paths.log(len(groups), settings.quality)

    owned = [(section, planes) for section in kv_layout.paged if (planes := paths.planes_of(section))]
    pages = [_open(settings, config, kv_layout, section, planes, rank, place) for section, planes in owned]
    states = None
    if kv_layout.states is not None and paths.states:
        states = StatePages(settings, kv_layout, kv_layout.states, paths.states, rank)
    watch = WeightWatch(place.worker, model, partial(reloaded_checkpoint, config))
    return WorkerSide(place.stage * rank.tensor_width + place.rank, kv_layout, pages, states, watch)


def _open(
    settings: ConnectorSettings,
    config: Any,
    kv_layout: KVCacheLayout,
    section: Section,
    planes: Planes,
    rank: Rank,
    place: Place,
) -> SectionPages:
    splits_heads = rank.tensor_width > 1 and any(layer.heads > 1 for layer in section.layers)
    needs_all_heads = section.path == "rows" and settings.is_predictive and settings.stores and splits_heads
    device = next(iter(planes.values()))[0].device
    if lacks_kernels(device):
        if needs_all_heads and settings.profile is not None:
            raise UnsupportedError("the codec predictive with tensor parallelism on ROCm", "use exact or turbo")
        return StagedPages(settings, kv_layout, section, planes, rank, follows=not needs_all_heads)
    if needs_all_heads and device.type == "cpu":
        return GatheredPages(settings, kv_layout, section, planes, rank, place.gather_ranks)
    may_form_team = device.type == "cuda" and not has_unordered_collectives(config)
    if needs_all_heads and not may_form_team:
        logging.getLogger("vllm.kvtrie").warning(
            "beside a pipeline or asynchronous EPLB, ranks form no team, so each stores its own heads exactly"
        )
        return SectionPages(
            replace(settings, profile=None), kv_layout, section, planes, rank, follows=False, may_form_team=False
        )
    pages = SectionPages(settings, kv_layout, section, planes, rank, may_form_team=may_form_team)
    if pages.needs_team:
        team = place.from_first_rank(_native.PagedClient.new_team_id() if place.rank == 0 else None)
        pages.client.join_team(pages.device.index, team, _TEAM_SECONDS)
    return pages
