"""Cuts what a recurrent layer or an opaque window holds at one position into heads, as ranks share it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvtrie import _native
from kvtrie.vllm.caches import Cache
from kvtrie.vllm.kv_layout import Layer
from kvtrie.vllm.opaque import blocks_of, commonest_dtype
from kvtrie.vllm.row_scales import has_row_scales

# Each head is padded to whole rows, so small ones are merged, but only while 16 ranks could still share them.
_SMALL_HEAD_BYTES, _FEWEST_HEADS = 1024, 16
_MOST_ROW_VALUES = 1 << 17


@dataclass(frozen=True)
class StateFacts:
    """What the other pipeline stages must know of a state."""

    name: str
    group: int
    heads: int  # Of the whole model.
    key_bytes: int  # Of a head in the largest component, whose columns then line up from row to row.
    value_bytes: int  # Of a head in the others.
    dtype: torch.dtype
    is_window: bool
    is_draft: bool
    description: str


@dataclass(frozen=True)
class State:
    facts: StateFacts
    components: list[torch.Tensor]  # Bytes, as [block, the rank's own head, ...]. The largest is first.


def states_of(config: Any, cache: Cache, ranks: int) -> list[State]:
    """One for each way in which the layer's components are shared among `ranks`."""
    if not cache.group.recurrent:
        blocks = blocks_of(config, cache, ranks)
        own, size = blocks.facts, blocks.facts.run_bytes * cache.group.state_blocks
        facts = StateFacts(own.name, own.group, own.heads, size, 0, own.dtype, True, own.is_draft, own.description)
        return [State(facts, [blocks.runs])]
    return _declared_states(cache, ranks) or [_whole_state(cache, ranks)]


def lay_out_states(states: Sequence[StateFacts]) -> tuple[str, int, list[Layer]]:
    """The dtype, and the rows that a state is stored as. They do not depend on the number of ranks."""
    dtype = commonest_dtype((one.dtype, one.heads * one.key_bytes) for one in states)
    longest = max(one.key_bytes for one in states) // dtype.itemsize
    widest = max(one.heads * (one.key_bytes + one.value_bytes) for one in states) // dtype.itemsize
    # The codec exact pays for each column, and finds a column's scale from 32 rows on.
    rows = _native.LINK_TOKENS
    while rows < _native.BLOCK_TOKENS and (4 * rows * rows <= longest or 2 * widest > rows * _MOST_ROW_VALUES):
        rows *= 2
    name, row_bytes, layers = str(dtype).removeprefix("torch."), rows * dtype.itemsize, []
    for one in states:
        key_dim = -(-one.key_bytes // row_bytes)
        value_bytes = one.value_bytes + rows * has_row_scales(name, key_dim)  # The scales end a head's values.
        layers.append(Layer(one.name, one.group, one.heads, key_dim, -(-value_bytes // row_bytes)))
    return name, rows, layers


def _declared_states(cache: Cache, ranks: int) -> list[State] | None:
    """By the spec's own word on how TP shares each component, which vLLM has from release 0.36."""
    spec = cache.spec
    if not hasattr(spec, "slice_for_tp_transfer") or not spec.component_specs or spec.tp_replicated:
        return None
    by_shards: dict[int | None, dict[str, torch.Tensor]] = {}
    for name, view in spec.slice_for_tp_transfer(cache.pages.view(torch.uint8)).items():
        component = functools.reduce(lambda whole, part: whole.components[part], name.split("/"), spec)
        by_shards.setdefault(component.max_tp_shards, {})[name] = view
    states = []
    for shards, views in by_shards.items():
        distinct = min(ranks, shards or ranks)
        heads = shards or _merged_heads(list(views.values()), ranks)
        own = heads // distinct
        if heads % distinct or ranks % distinct or any(view.shape[1] % own for view in views.values()):
            return None
        cut = {name: view.unflatten(1, (own, -1)) for name, view in views.items()}
        shapes = {name: list(view.shape[2:]) for name, view in cut.items()}
        components = sorted(cut.values(), key=lambda view: -view[0].numel())
        states.append(_state(cache, f"{cache.name} {' '.join(views)}", heads, components, str(shapes)))
    return states


def _merged_heads(views: list[torch.Tensor], ranks: int) -> int:
    heads = math.gcd(*(view.shape[1] * ranks for view in views))
    size = sum(view[0].numel() for view in views) * ranks
    while heads % 2 == 0 and heads > _FEWEST_HEADS and size // heads < _SMALL_HEAD_BYTES:
        heads //= 2
    return heads


def _whole_state(cache: Cache, ranks: int) -> State:
    """Only engines of the same width share it. Every byte is kept, so a wrong cut would cost only compression."""
    spec, page = cache.spec, cache.pages.view(torch.uint8).flatten(1)
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)]
    largest = sizes.index(max(sizes))
    before, middle, after = page.tensor_split([sum(sizes[:largest]), sum(sizes[: largest + 1])], dim=1)
    parts = [part for part in (middle, before, after) if part.numel()]
    has_heads = len(spec.shapes[largest]) == 3 and not spec.tp_replicated
    own = math.gcd(spec.shapes[largest][0], *(part.shape[1] for part in parts)) if has_heads else 1
    heads = 1 if spec.tp_replicated else own * ranks
    return _state(cache, cache.name, heads, [part.unflatten(1, (own, -1)) for part in parts], str(spec.shapes))


def _state(cache: Cache, name: str, heads: int, components: list[torch.Tensor], shapes: str) -> State:
    spec, sizes = cache.spec, [view[0, 0].numel() for view in components]
    _, dtype = max(zip(spec.shapes, spec.dtypes, strict=True), key=lambda one: math.prod(one[0]) * one[1].itemsize)
    description = f"{name} {type(cache.module).__name__} {spec.mamba_type} {spec.dtypes} {shapes}"
    facts = StateFacts(
        name, cache.group_number, heads, sizes[0], sum(sizes[1:]), dtype, False, cache.is_draft, description
    )
    return State(facts, components)
