"""Cuts a model's layers into groups that share a transform, and the groups into spans that share a frame."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvtrie import _native
from kvtrie.transformers.layout import Layer

# A wider group finds more redundancy, and costs the decoder in proportion.
_WIDEST = 4096

# A span is the least that a pipeline stage can code by itself.
_SPAN_WIDTH = 16384


@dataclass(frozen=True)
class Group:
    layers: range
    columns: slice  # Of a row.
    earlier: range  # The groups that it is predicted from. The first of a span has none.

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)

    @property
    def planes(self) -> slice:
        return slice(2 * self.layers.start, 2 * self.layers.stop)


def group_layers(layers: Sequence[Layer]) -> list[Group]:
    """Windowed layers are stored apart from the others, so they begin a span."""
    groups: list[Group] = []
    first = column = span = 0
    while first < len(layers):
        windowed = layers[first].window > 0
        end, width = first + 1, layers[first].width
        while end < len(layers) and (layers[end].window > 0) == windowed and width + layers[end].width <= _WIDEST:
            end, width = end + 1, width + layers[end].width
        if groups and (
            column + width - groups[span].columns.start > _SPAN_WIDTH or (layers[first - 1].window > 0) != windowed
        ):
            span = len(groups)
        earlier = range(max(span, len(groups) - _native.CHAINED_GROUPS), len(groups))
        groups.append(Group(range(first, end), slice(column, column + width), earlier))
        first, column = end, column + width
    return groups


def spans_of(groups: Sequence[Group]) -> list[range]:
    starts = [index for index, group in enumerate(groups) if not group.earlier]
    return [range(start, end) for start, end in zip(starts, [*starts[1:], len(groups)], strict=True)]


def with_earlier(groups: Sequence[Group], index: int) -> slice:
    """The columns of a group and of those that it is predicted from."""
    return slice(groups[groups[index].earlier.start].columns.start, groups[index].columns.stop)
