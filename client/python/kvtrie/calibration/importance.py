"""Trains the small network by which the encoder tells what an error in each token costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvtrie import _native

_STEPS = 2000
_PASSES = 30  # At most, over the examples.
_BATCH = 1024
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 1.5
_VALIDATION_EVERY = 8  # Of windows.

# One example pulls no harder than one that is this many times its prediction.
_HEAVIEST = 60

# The network is trusted a little less than its validation allows, and no token costs less than a share of the mean:
# what a later question will ask about cannot be known.
_TRUST = 0.85
_FLOOR = 0.1

# Attention dwells on the last tokens before a hit's end. Unless the reader computes those, this share of hits is
# taken to end where the prompt did.
_WHOLE_HITS = 0.15
_DISTANCES = 256

# A prompt's first tokens are read from any distance.
_HEAD_TOKENS = 32


@dataclass(frozen=True)
class Examples:
    """The tokens that the probes reached, for the groups of one span."""

    window: torch.Tensor
    position: torch.Tensor
    distance: torch.Tensor  # From the end of the probed prefix.
    costs: torch.Tensor  # [example, group]: one sample of each, so they are very noisy.
    features: torch.Tensor  # [window, position, feature]: the token's own.
    surveys: Sequence[torch.Tensor]  # For each group, [window, position, its leading columns and then log2 of its rms].


@dataclass(frozen=True)
class GroupNetwork:
    columns: torch.Tensor  # [surveyed column, unit]
    energy: torch.Tensor
    bias: torch.Tensor
    output: torch.Tensor
    offsets: torch.Tensor
    by_distance: torch.Tensor


@dataclass(frozen=True)
class Network:
    tokens: torch.Tensor  # [feature, unit]
    position: torch.Tensor
    groups: list[GroupNetwork]


class _Model(torch.nn.Module):
    """Each group adds to one hidden layer, and reads its cost from what is there so far."""

    def __init__(self, examples: Examples) -> None:
        super().__init__()
        self._examples = examples
        inputs = self._inputs(torch.randint(len(examples.window), (8 * _BATCH,)))
        self._means = [x.mean(0) for x in inputs]
        self._deviations = [x.std(0).clamp(min=0.5) for x in inputs]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(x.shape[1], _native.HIDDEN_UNITS) for x in inputs)
        self.outputs = torch.nn.Parameter(torch.zeros(len(examples.surveys), _native.HIDDEN_UNITS))
        self.offsets = torch.nn.Parameter(torch.zeros(len(examples.surveys)))

    def forward(self, chosen: torch.Tensor) -> torch.Tensor:
        inputs = zip(self.layers, self._inputs(chosen), self._means, self._deviations, strict=True)
        hidden = torch.stack([layer((x - mean) / deviation) for layer, x, mean, deviation in inputs], 1).cumsum(1)
        return (hidden[:, 1:].relu() * self.outputs).sum(-1) + self.offsets

    def plain_layers(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's [input, unit] weights and its bias, for inputs as they come."""
        layers = []
        for layer, mean, deviation in zip(self.layers, self._means, self._deviations, strict=True):
            weight, bias = layer.parameters()
            layers.append(((weight / deviation).T, bias - (weight / deviation) @ mean))
        return layers

    def _inputs(self, chosen: torch.Tensor) -> list[torch.Tensor]:
        window, position = self._examples.window[chosen], self._examples.position[chosen]
        place = position.clamp(max=_native.LAST_WEIGHED_POSITION).log2()[:, None]
        token = torch.cat([self._examples.features[window, position].float(), place], dim=1)
        return [token, *(survey[window, position].float() for survey in self._examples.surveys)]


@torch.no_grad()
def train(examples: Examples, recomputes: bool) -> Network:
    torch.manual_seed(0)
    whole_hits = 0 if recomputes else _WHOLE_HITS
    by_distance = _by_distance(examples)
    near = by_distance[examples.distance.clamp(max=_DISTANCES)]
    usual = near.mean(0)
    expected = near.maximum(usual * (_HEAD_TOKENS / examples.position[:, None]).clamp(max=1))
    targets, weights = examples.costs / expected, (expected / usual).sqrt()
    held_out = examples.window % _VALIDATION_EVERY == 1

    model = _Model(examples)
    _descend(model, targets, weights, (~held_out).nonzero()[:, 0])
    outputs = torch.cat([model(chosen) for chosen in torch.arange(len(targets)).split(8 * _BATCH)])
    layers = model.plain_layers()
    groups = []
    for group, (weight, bias) in enumerate(layers[1:]):
        output, target = outputs[:, group], targets[:, group]
        trust = _TRUST * _best_slope(output[held_out], target[held_out], weights[held_out, group])
        level = _level(trust * output, target, weights[:, group]) + float(usual[group].log())
        mean_cost = (trust * output + level).exp().clamp(max=_HEAVIEST * float(usual[group])).mean()
        groups.append(
            GroupNetwork(
                columns=weight[:-1],
                energy=weight[-1],
                bias=bias + (layers[0][1] if group == 0 else 0),
                output=trust * model.outputs[group] / math.log(2),
                offsets=torch.stack([(trust * model.offsets[group] + level) / math.log(2), _FLOOR * mean_cost]),
                by_distance=1 - whole_hits + whole_hits * by_distance[:, group] / usual[group],
            )
        )
    return Network(layers[0][0][:-1], layers[0][0][-1], groups)


def _by_distance(examples: Examples) -> torch.Tensor:
    """[distance, group]: the mean cost over each octave of distances, and last over all that are further."""
    body = examples.position >= min(_HEAD_TOKENS * 2, int(examples.position.max()) // 4)
    costs, octave = examples.costs[body], examples.distance[body].clamp(1, _DISTANCES).log2().long()
    sums = costs.new_zeros(int(math.log2(_DISTANCES)) + 1, costs.shape[1]).index_add_(0, octave, costs)
    means = (sums + costs.mean(0) + 1e-20) / (octave.bincount(minlength=len(sums))[:, None] + 1)
    return means[torch.arange(_DISTANCES + 1).clamp(min=1).log2().long()]


def _descend(model: _Model, targets: torch.Tensor, weights: torch.Tensor, training: torch.Tensor) -> None:
    """A step suits a cost c' at the price cost / c' in error and log c' in bits, so their sum is the loss."""
    steps = min(_STEPS, _PASSES * len(training) // _BATCH + 1)
    optimiser = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for _ in range(steps):
        chosen = training[torch.randint(len(training), (_BATCH,))]
        with torch.enable_grad():
            output = model(chosen)
        optimiser.zero_grad()
        output.backward(weights[chosen] * (1 - _ratio(output, targets[chosen])) / _BATCH)
        optimiser.step()
        schedule.step()


def _ratio(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (target * (-output).clamp(max=40).exp()).clamp(max=_HEAVIEST)


def _level(output: torch.Tensor, target: torch.Tensor, weights: torch.Tensor) -> float:
    """What to add to the outputs so that they are right on average."""
    level = 0.0
    for _ in range(4):
        level += math.log(float(_ratio(output + level, target) @ weights / weights.sum()) + 1e-6)
    return level


def _best_slope(output: torch.Tensor, target: torch.Tensor, weights: torch.Tensor) -> float:
    """With little text the network learns noise, and is then best scaled down."""

    def loss(slope: float) -> float:
        return float((slope * output) @ weights / weights.sum()) + _level(slope * output, target, weights)

    return min((tenths / 10 for tenths in range(11)), key=loss)
