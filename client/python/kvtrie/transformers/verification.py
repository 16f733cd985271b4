"""Decides whether a cache holds the KV that its tokens and the model's identity stand for."""

import logging
from typing import Any

import torch

from kvtrie.transformers import caches
from kvtrie.transformers.history import History, history_of, remember
from kvtrie.transformers.odds import feeding
from kvtrie.transformers.releases import with_cache
from kvtrie.transformers.session import Session

# The relative error of a token's KV past which a cache was computed from something else. It decides only whether
# anything is stored: what is stored is the store's own prefill.
_TOLERANCE = 0.25


class Verifier:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def verified(self, session: Session, tokens: list[int], cache: Any) -> Any:
        """The cache if its history vouches for it, or else a prefill that it agrees with, or else the reason why not.

        Raises for a cache that cannot be one of these tokens.
        """
        session.check(cache, len(tokens))
        history = history_of(cache)
        if history and history.vouches_for(tokens, session.identity):
            return cache
        if history and history.is_stale(session.identity):
            self._warn("a cache was computed before the model changed, so it is not stored")
            return "stale"
        self._warn("a cache was not seen computed from its tokens alone, so storing it costs a prefill")
        try:
            own = _prefill(session, tokens, cache)
            error = _largest_error(session, cache, own)
        except (RuntimeError, MemoryError) as failure:
            logging.getLogger("kvtrie").warning("the prefill to verify %d tokens failed: %s", len(tokens), failure)
            return "exhausted"
        if not error <= _TOLERANCE:
            self._warn("a cache is not what the model computes from its tokens alone, so it is not stored")
            return "mismatch"
        if error == 0:
            remember(cache, History(tokens, frozenset([session.epoch])))
        return own

    def _warn(self, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            logging.getLogger("kvtrie").warning(text)


def _prefill(session: Session, tokens: list[int], cache: Any) -> Any:
    """It keeps every row of the windowed layers if `cache` has."""
    own = session.new_cache()
    for layer in session.layout.layers:
        if layer.window and caches.planes_of(cache, layer)[0].shape[1] == len(tokens):
            own.layers[layer.index].activate_past_recording()
    with feeding(session.model, tokens) as ids:
        session.model.base_model.forward(input_ids=ids, **with_cache(own))  # Past any hook that replaces inputs.
    return own


def _largest_error(session: Session, cache: Any, own: Any) -> float:
    """Of any token over all layers, or of any recurrent state. It is NaN if either holds one."""
    layout, tokens = session.layout, int(own.get_seq_length())
    errors, norms = torch.zeros(tokens), torch.zeros(tokens)
    for layer in layout.layers:
        for given, wanted in zip(caches.planes_of(cache, layer), caches.planes_of(own, layer), strict=True):
            rows = min(given.shape[1], wanted.shape[1])
            error, norm = _squares(layer.index, given[:, -rows:], wanted[:, -rows:])
            errors[-rows:] += error.sum((0, 2)).cpu()
            norms[-rows:] += norm.sum((0, 2)).cpu()
    pairs = zip(layout.states, caches.states_of(cache, layout), caches.states_of(own, layout), strict=True)
    for state, given, wanted in pairs:
        error, norm = _squares(state.index, given, wanted)
        errors, norms = torch.cat([errors, error.sum().cpu()[None]]), torch.cat([norms, norm.sum().cpu()[None]])
    return float((errors / norms.clamp(min=torch.finfo().tiny)).max().sqrt())


def _squares(index: int, given: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    caches.check_like(index, given, wanted)
    return (given.to(wanted.device).float() - wanted.float()).square(), wanted.float().square()
