"""KVSharer (arXiv 2410.18517): some layers keep no KV and use an earlier layer's, the least alike tried first."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import DynamicCache

from kvtrie.evaluation.baselines.base import FittedBaseline, require_equal_layers, require_full_attention
from kvtrie.evaluation.rows import Coded, Row
from kvtrie.offline.runner import Runner, Sample
from kvtrie.offline.work import Tensors
from kvtrie.transformers.releases import with_cache

_PASSAGE_TOKENS = 64
_AVERAGED_PASSAGES = 30
_TESTED_PASSAGES = 4
_LEAST_SIMILARITY = 0.5


def _sources(pairs: Sequence[tuple[int, int]], layers: int) -> list[int]:
    """The layer whose KV each layer ends up with."""
    sources = list(range(layers))
    for layer, lender in sorted(pairs):
        sources[layer] = sources[lender]
    return sources


class _SharingCache(DynamicCache):  # type: ignore[misc]
    def __init__(self, config: Any, sources: list[int]) -> None:
        super().__init__(config=config)
        self._sources = sources

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *rest: Any, **options: Any) -> Any:
        if self._sources[layer] != layer:
            lender = self.layers[self._sources[layer]]
            keys, values = lender.keys.to(keys.device), lender.values.to(values.device)
        return super().update(keys, values, layer, *rest, **options)


class KvSharer(FittedBaseline):
    name = "kvsharer"
    rows = (Row("KVSharer, 12.5%", "KVSharer", 0.125), Row("KVSharer, 25%", "KVSharer", 0.25))

    def __init__(self, runner: Runner, windows: Sequence[list[int]]) -> None:
        require_equal_layers(runner)
        require_full_attention(runner)
        super().__init__(runner, windows)
        self._layers = len(runner.layout.layers)
        self._openings: list[torch.Tensor] = []

    def observe(self, sample: Sample) -> None:
        if len(self._openings) < _AVERAGED_PASSAGES:
            self._openings.append(sample.rows[:_PASSAGE_TOKENS].clone())

    def fit(self) -> Tensors:
        average = torch.stack(self._openings).mean(0, dtype=torch.float32)
        self._openings = []
        flat = average.unflatten(1, (self._layers, -1)).transpose(0, 1).flatten(1)
        distances = torch.cdist(flat, flat).tolist()
        candidates = [(layer, lender) for lender, layer in itertools.combinations(range(self._layers), 2)]
        wanted = max(self._shared_layers(row) for row in self.rows)
        original = self._final_states([])
        accepted: list[tuple[int, int]] = []
        for pair in sorted(candidates, key=lambda pair: -distances[pair[0]][pair[1]]):
            if len(accepted) < wanted and pair[0] not in dict(accepted):
                similarity = torch.cosine_similarity(self._final_states([*accepted, pair]), original).mean()
                accepted += [pair] if similarity > _LEAST_SIMILARITY else []
        return {"pairs": torch.tensor(accepted, dtype=torch.int64).view(-1, 2)}

    def code(self, sample: Sample, rows: Sequence[Row]) -> Iterator[Coded]:
        for row in rows:
            pairs = self.fitted["pairs"][: self._shared_layers(row)].tolist()
            kv = sample.rows.unflatten(1, (self._layers, -1))[:, _sources(pairs, self._layers)].flatten(1)
            yield Coded(kv, sample.rows.nbytes * (self._layers - len(pairs)) / self._layers)

    def _shared_layers(self, row: Row) -> int:
        return max(1, round(float(row.settings) * self._layers))

    @torch.no_grad()
    def _final_states(self, pairs: list[tuple[int, int]]) -> torch.Tensor:
        model = self.runner.model
        passages = [window[:_PASSAGE_TOKENS] for window in self.windows[:_TESTED_PASSAGES]]
        cache = _SharingCache(model.config, _sources(pairs, self._layers))
        output = model.base_model(input_ids=torch.tensor(passages, device=model.device), **with_cache(cache))
        states: torch.Tensor = output.last_hidden_state
        return states.flatten(1).float()
