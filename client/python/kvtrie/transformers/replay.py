"""The codecs that store only tokens: the reader's model computes their KV again."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from kvtrie import _native
from kvtrie.transformers import caches
from kvtrie.transformers.layout import LayerTensors, Layout
from kvtrie.transformers.longrope import switches_of
from kvtrie.transformers.odds import Odds, Predictor, feeding, unknown_odds
from kvtrie.transformers.releases import with_cache
from kvtrie.transformers.results import Hit

CODECS = ("tokens", "token_ids")

# A reader computes the KV afresh, so it is exact whatever the writer's cache held.
_EXACT = _native.Provenance("exact", 0)


def _rows_of(odds: Odds) -> LayerTensors:
    return [(odds[None], np.empty((1, len(odds), 0), np.float32))]


class Replayer:
    """The model's side of these codecs. The native client takes each token's odds where others give it KV."""

    def __init__(self, model: Any, layout: Layout, codec: str) -> None:
        self._model = model
        self._layout = layout
        self._switches = switches_of(model)
        self._predictor = Predictor(model, layout) if codec == "tokens" else None

    def predict(self, tokens: list[int]) -> tuple[Odds, Any]:
        """As `Predictor.predict`. Packed ids need no pass.

        Past LongRoPE's switch they are all that serves: the odds of a token would depend on how many follow it.
        """
        if self._predictor is None or any(len(tokens) > switch for switch in self._switches):
            return unknown_odds(len(tokens)), None
        return self._predictor.predict(tokens)

    def prefill(self, tokens: list[int]) -> Any:
        cache = caches.cache_of(self._model.config, self._layout, [], 0)
        if tokens:
            with feeding(self._model, tokens) as ids:
                self._model.base_model(input_ids=ids, **with_cache(cache))
        return cache

    def put(self, client: _native.Client, tokens: list[int], salt: str, timeout: float, ttl: float) -> _native.Outcome:
        # No pass is spent where nothing will be sent. A lookup would count as a read at the nodes, and this does not.
        sends = self._predictor and client.explain(tokens, salt, timeout).cause not in ("none", "unreachable")
        odds = self.predict(tokens)[0] if sends else unknown_odds(len(tokens))
        return client.put(tokens, salt, _rows_of(odds), _EXACT, timeout, None, ttl)

    def get(self, client: _native.Client, tokens: list[int], salt: str, timeout: float, wait: bool) -> Hit:
        found = client.lookup(tokens, salt, timeout, wait)
        if found.tokens == 0:
            return Hit(0, self.prefill([]), 0, found.reason)
        odds, cache = self.predict(tokens[: found.tokens])
        checked = client.get(tokens[: found.tokens], salt, _rows_of(odds), found, timeout)
        # Windows and recurrent state cannot be cropped, so a hit that was cut short is computed anew.
        if cache is None or checked.tokens < found.tokens:
            del cache
            try:
                cache = self.prefill(tokens[: checked.tokens])
            except (RuntimeError, MemoryError) as error:
                logging.getLogger("kvtrie").warning("the replay of %d tokens failed: %s", checked.tokens, error)
                return Hit(0, self.prefill([]), checked.bytes, "exhausted")
        return Hit(checked.tokens, cache, checked.bytes, found.reason if checked.reason == "ok" else checked.reason)

    def relay(self, client: _native.Client, tokens: list[int], salt: str, timeout: float, ttl: float) -> "TokenRelay":
        odds = unknown_odds(len(tokens))
        native = client.hand_off(tokens, salt, _rows_of(odds), _EXACT, timeout, None, ttl)
        return TokenRelay(native, lambda: np.copyto(odds, self.predict(tokens)[0]))


class TokenRelay:
    """Stands in for a `Relay`. It has no layers to send early, so all goes when the prefill has ended."""

    has_sent_all = False
    has_withheld = False

    def __init__(self, native: _native.HandOff, fill_odds: Callable[[], None]) -> None:
        self.native = native
        self._fill_odds = fill_odds

    def watching(self, _cache: Any, _is_vouched_for: Callable[[], bool]) -> AbstractContextManager[None]:
        return nullcontext()

    def send_rest(self, _cache: Any) -> None:
        self._fill_odds()
        self.native.all_ready()
