"""Decides whether a cache holds the KV that its tokens and the model's identity stand for."""

import logging
from typing import Any

import torch

from kvtrie.transformers import caches, streams
from kvtrie.transformers.history import history_of, remember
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
        if session.is_vouched_by(history, tokens):
            return cache
        if self.has_other_table(session, cache):
            return "mismatch"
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
            remember(cache, session.history_for(tokens))
        return own

    def has_other_table(self, session: Session, cache: Any) -> bool:
        """As where `generate` went on past the switch, or a long sequence was cropped to a short one."""
        history = history_of(cache)
        if not (history and history.has_other_table(session.is_long)):
            return False
        self._warn("a cache was computed with the RoPE table of another length of sequence, so it is not stored")
        return True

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
    """Of any token over all layers, or of any state or index. It is NaN if either holds one."""
    layout, tokens = session.layout, int(own.get_seq_length())
    errors, norms = torch.zeros(tokens), torch.zeros(tokens)
    for layer in layout.layers:
        for given, wanted in zip(caches.planes_of(cache, layer), caches.planes_of(own, layer), strict=True):
            rows = min(given.shape[1], wanted.shape[1])
            error, norm = _squares(layer.index, given[:, -rows:], wanted[:, -rows:])
            errors[-rows:] += error.sum((0, 2)).cpu()
            norms[-rows:] += norm.sum((0, 2)).cpu()
    places = [x.index for x in layout.states] + [x.index for x in (*layout.pooled, *layout.index) for _ in x.shapes(0)]
    others = (caches.states_of(x, layout) + streams.tensors_of(x, layout.index) for x in (cache, own))
    for index, given, wanted in zip(places, *others, strict=True):
        error, norm = _squares(index, given, wanted)
        errors, norms = torch.cat([errors, error.sum().cpu()[None]]), torch.cat([norms, norm.sum().cpu()[None]])
    return float((errors / norms.clamp(min=torch.finfo().tiny)).max().sqrt())


def _squares(index: int, given: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    caches.check_like(index, given, wanted)
    return (given.to(wanted.device).float() - wanted.float()).square(), wanted.float().square()
