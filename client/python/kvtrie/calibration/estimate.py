"""What a calibration will cost, from the model's configuration alone."""

from collections.abc import Sequence

from kvtrie import _native
from kvtrie.calibration.cases import LONG_TOKENS
from kvtrie.calibration.gathering import MOST_FREQUENT, probe_rounds
from kvtrie.calibration.grouping import Group, group_layers, with_earlier
from kvtrie.calibration.procedure import TAP_SAMPLES
from kvtrie.offline.cost import Estimate, ModelSize, seconds_for
from kvtrie.offline.loading import Placement
from kvtrie.offline.promises import PROMISES
from kvtrie.offline.runner import STORED_DTYPE
from kvtrie.offline.windows import WindowShape, split_sizes
from kvtrie.transformers.layout import Layer, Rope

# The original KV, then for each quality TurboQuant and two or three steps.
_SCORINGS = 1 + 3.5 * len(PROMISES)

_READINGS = 4  # Of a held-out window, with its share of the codes and of the long prompts.

# An eigendecomposition and the products around it, in units of the cube of a group's width.
_FITTING_FLOPS = 100

# The codec runs on the CPU, whatever the model runs on: each core's seconds for a value, over all of its passes.
_CODEC_SECONDS = 60e-9 * len(PROMISES)

# What no faster device shortens: starting a layer's kernels, and for each value of a row, the rounding of its weights
# one row at a time, its share of the importance networks, and writing and reading a profile for each trial.
_SECONDS_A_LAYER = 1e-3
_SECONDS_A_COLUMN = 3e-3

# Weights are read to load and to digest them, and stages are written and checked.
_DISK_BYTES_A_SECOND = 1e9


def statistics_bytes(size: ModelSize, hidden: int, shape: WindowShape, windows: int) -> int:
    """All that a calibration holds beside the model and its activations."""
    _, probed, held_out = split_sizes(windows)
    groups = _groups(size)
    moments = 4 * (_band_values(groups) + (hidden + MOST_FREQUENT) * (hidden + size.kv_width))
    samples = (held_out + TAP_SAMPLES) * shape.prefix * size.kv_width * STORED_DTYPE.itemsize
    references = _READINGS * held_out * shape.continuation * size.vocabulary * 2
    # The matrices and the profile that is made of them, and what each probed token showed.
    matrices = sum(7 * group.width * min(group.width, _native.MAX_COLUMNS) for group in groups)
    surveys = probed * shape.prefix * (size.kv_width // 16 + 200 * len(groups))
    return samples + matrices + max(moments + surveys, references)


def estimate(
    size: ModelSize, hidden: int, shape: WindowShape, windows: int, placement: Placement, rate: float, cores: int
) -> Estimate:
    fitting, probed, held_out = split_sizes(windows)
    groups = _groups(size)
    read = shape.continuation + _native.RECOMPUTED_TOKENS
    continuing = size.forward_flops(read, context=shape.prefix, logits=shape.continuation)
    probes, readings = probed * (probe_rounds(probed) + 1), _READINGS * held_out * _SCORINGS
    flops = (
        (fitting + held_out) * size.forward_flops(shape.tokens)
        + size.forward_flops(LONG_TOKENS)
        + fitting * 2 * shape.tokens * _band_values(groups)
        + (2 * probes + readings) * continuing
        + sum(_FITTING_FLOPS * group.width**3 for group in groups)
    )
    coding = held_out * shape.prefix * size.kv_width * _CODEC_SECONDS / cores
    # A probe keeps its window's KV, the gradient and the copies that attention makes of both.
    activations = 8 * 4 * shape.tokens * size.kv_width
    passes = fitting + held_out + 3 * probes + readings
    weights, statistics = size.weight_bytes(placement, gradients=True), statistics_bytes(size, hidden, shape, windows)
    waiting = passes * size.layers * _SECONDS_A_LAYER + size.kv_width * _SECONDS_A_COLUMN
    disk = 2 * (weights + statistics) / _DISK_BYTES_A_SECOND
    return Estimate(seconds_for(flops, rate) + coding + waiting + disk, weights, statistics + activations)


def _groups(size: ModelSize) -> list[Group]:
    return group_layers([Layer(1, size.kv_width // size.layers, 0, Rope())] * size.layers)


def _band_values(groups: Sequence[Group]) -> int:
    return sum((x.columns.stop - with_earlier(groups, index).start) * x.width for index, x in enumerate(groups))
