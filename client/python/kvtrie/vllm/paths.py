"""Chooses the path of each layer, and draws the sections on which all pipeline stages agree."""

import functools
import hashlib
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kvtrie.engine.connection import ModelFacts
from kvtrie.engine.settings import Settings
from kvtrie.vllm.caches import Cache
from kvtrie.vllm.identity import Engine, describe_draft, describe_kernels, describe_model
from kvtrie.vllm.kv_layout import Group, Layer, Path, Section
from kvtrie.vllm.opaque import BlockFacts, Blocks, blocks_of, lay_out_pages
from kvtrie.vllm.rows import RowFacts, Rows, rows_of
from kvtrie.vllm.states import State, StateFacts, lay_out_states, states_of
from kvtrie.vllm.support import UnsupportedError

logger = logging.getLogger("vllm.kvtrie")

GatherStages = Callable[[Any], list[Any]]  # Gives what each pipeline stage has given.


@dataclass
class Paths:
    """A worker's own layers, by name."""

    rows: dict[str, Rows] = field(default_factory=dict)  # A draft's too.
    blocks: dict[str, Blocks] = field(default_factory=dict)
    states: dict[str, State] = field(default_factory=dict)
    chosen: Counter[tuple[int, Path, str]] = field(default_factory=Counter)  # Layers by group, path and reason.

    def planes_of(self, section: Section) -> dict[Layer, tuple[torch.Tensor, torch.Tensor]]:
        """The keys and values of the worker's layers in a section that is not of states."""
        if section.path == "opaque pages":
            own = [layer for layer in section.layers if layer.name in self.blocks]
            return {layer: self.blocks[layer.name].as_rows(layer, section.dtype) for layer in own}
        return {layer: (rows.keys, rows.values) for layer in section.layers if (rows := self.rows.get(layer.name))}

    def log(self, groups: int, quality: str) -> None:
        for (group, path, reason), count in sorted(self.chosen.items()):
            kept = quality if path == "rows" else "exact"
            logger.info("kvtrie stores %d layers of cache group %d as %s, at %s%s", count, group, path, kept, reason)
        for group in sorted(set(range(groups)) - {group for group, _, _ in self.chosen}):
            logger.info(
                "kvtrie stores nothing of cache group %d here: vLLM rebuilds it, or another stage has it", group
            )


def choose_paths(
    config: Any, caches: list[Cache], ranks: int, is_predictive: bool, gather_stages: GatherStages
) -> Paths:
    """The rows of a section have one dtype, that of its first layer. Layers of another go as opaque pages."""
    found = {cache.name: rows_of(config, cache, is_predictive) for cache in caches}
    own = [rows.facts for rows in found.values() if isinstance(rows, Rows)]
    dtypes = {one.is_draft: one.dtype for one in sorted(_of_all(gather_stages, own), key=_order, reverse=True)}
    paths = Paths()
    for cache in caches:
        rows = found[cache.name]
        if isinstance(rows, Rows) and rows.facts.dtype != dtypes[cache.is_draft]:
            rows = f"its dtype is {rows.facts.dtype}, unlike the first layer's"
        if isinstance(rows, Rows):
            paths.rows[cache.name] = rows
            paths.chosen[cache.group_number, "draft rows" if cache.is_draft else "rows", ""] += 1
        elif cache.group.recurrent or cache.group.window:
            paths.states |= {state.facts.name: state for state in states_of(config, cache, ranks)}
            paths.chosen[cache.group_number, "states", f", since {rows}"] += 1
        else:
            paths.blocks[cache.name] = blocks_of(config, cache, ranks)
            paths.chosen[cache.group_number, "opaque pages", f", since {rows}"] += 1
    return paths


def draw_sections(
    config: Any, settings: Settings, engine: Engine, groups: list[Group], paths: Paths, gather_stages: GatherStages
) -> tuple[ModelFacts, str, list[Section]]:
    """Also gives the model, and what decides an image's KV beside its contents."""
    all_rows: list[RowFacts] = sorted(_of_all(gather_stages, [one.facts for one in paths.rows.values()]), key=_order)
    blocks: list[BlockFacts] = _of_all(gather_stages, [one.facts for one in paths.blocks.values()])
    states: list[StateFacts] = _of_all(gather_stages, [one.facts for one in paths.states.values()])
    rows, draft_rows = ([one for one in all_rows if one.is_draft == is_draft] for is_draft in (False, True))
    if settings.is_predictive and any(one.has_scale_per_head for one in rows):
        raise UnsupportedError("fp8 KV with a scale for each head by the codec predictive", "use exact or turbo")
    variants = sorted({one.variant for one in rows} - {""})
    if any(group.window and not group.is_cached for group in groups):
        variants.append("bounded replay")  # What it computes after a hit is only close to a whole prefill's KV.
    model, media = describe_model(config, settings.weights_id, engine, [one.scales for one in rows], variants)

    draft = functools.cache(functools.partial(describe_draft, config, settings.weights_id))

    def drawn(path: Path, dtype: str, layers: list[Layer], description: list[str], has_draft: bool) -> Section:
        # What was computed on top of a hit has the error of that hit's codec.
        codec = f"{settings.key_bits}/{settings.value_bits}" if settings.codec == "turbo" else "calibrated"
        lookahead = max(config.num_prefill_lookahead_tokens, 1) if has_draft else 0
        facts = repr((model.settings, path, codec, draft() if has_draft else "", lookahead, description))
        own = replace(model, settings=hashlib.sha256(facts.encode()).hexdigest())
        return Section(path, own, dtype, tuple(layers), lookahead)

    sections = [Section("rows", model, rows[0].dtype, tuple(one.layer for one in rows))] if rows else []
    if draft_rows:
        described = [f"{one.scales} {one.variant}" for one in draft_rows]
        sections.append(drawn("draft rows", draft_rows[0].dtype, [one.layer for one in draft_rows], described, True))
    if blocks:
        blocks.sort(key=lambda one: (one.heads, one.name))  # Neighbours with the same heads share a frame.
        dtype, tokens, count, layers = lay_out_pages(blocks)
        described = [describe_kernels(config, engine), *(one.description for one in blocks)]
        section = drawn("opaque pages", dtype, layers, described, any(one.is_draft for one in blocks))
        sections.append(replace(section, tokens=tokens, rows=count))
    if states:
        states.sort(key=lambda one: (one.heads, one.name))
        dtype, count, layers = lay_out_states(states)
        described = [engine.version, config.device_config.device_type, *(one.description for one in states)]
        if any(one.is_window for one in states):
            described.append(describe_kernels(config, engine))
        section = drawn("states", dtype, layers, described, any(one.is_draft for one in states))
        sections.append(replace(section, rows=count))
    if not sections:
        raise UnsupportedError("a model with no KV that a prefix could share", "there is nothing to store")
    return model, media, sections


def _of_all(gather_stages: GatherStages, own: list[Any]) -> list[Any]:
    return [one for stage in gather_stages(own) for one in stage]


def _order(facts: RowFacts) -> tuple[int, ...]:
    return facts.order
