"""Builds a hit's cache from the stored rows, state and index."""

import logging
import time

import torch

from kvtrie.engine.audit import MOST_ROWS, Audit
from kvtrie.engine.containment import Containment
from kvtrie.transformers import caches, place, states
from kvtrie.transformers.audit import audit_error, can_audit
from kvtrie.transformers.history import remember
from kvtrie.transformers.results import Hit
from kvtrie.transformers.session import Session

_auditing = Containment("kvtrie has left out an audit")


def load(session: Session, tokens: list[int], most: int, salt: str, timeout: float, wait: bool, audit: Audit) -> Hit:
    """Gives no more than `most` of the tokens. An audit may read the others too."""
    client, layout, deadline = session.client, session.layout, time.monotonic() + timeout
    tokens = tokens if audit.is_due else tokens[:most]

    def left() -> float:
        return deadline - time.monotonic()

    def miss(received: int, *reasons: str) -> Hit:
        return Hit(0, session.new_cache(), received, _first_trouble(*reasons))

    found = indexed = client.lookup(tokens, salt, timeout, wait)
    reason = found.reason
    if session.index and found.tokens:
        indexed = session.index.lookup(tokens, found.tokens, salt, left(), wait)
        if indexed.tokens < found.tokens:  # The KV may need a state, so it cannot simply be cut there.
            found = client.lookup(tokens[: indexed.tokens], salt, left(), wait, uncounted=True)
            reason = _first_trouble(indexed.reason, found.reason)
    if found.tokens == 0:
        return miss(0, reason)
    if not session.may_give(found.tokens):
        return miss(0, reason, "not_found")

    # A GPU would have to hold the rows that have left a window, which on the host are never touched.
    outgrown = any(0 < layer.window < found.tokens for layer in layout.layers)
    device = place.HOST if outgrown else session.device
    tensors = caches.allocate(layout, found.tokens, device)
    loaded = client.get(tokens[: found.tokens], salt, tensors, found, left(), place.stream_of(device))
    count, received, reason = loaded.tokens, loaded.bytes, _first_trouble(loaded.reason, reason)

    index: list[torch.Tensor] = []
    if session.index and count:
        indexed, index = session.index.get(tokens, salt, indexed, left())
        received += indexed.bytes
        if indexed.tokens < count:
            if layout.always_has_state or layout.full_layers < len(layout.layers):
                return miss(received, indexed.reason)
            count, reason = indexed.tokens, indexed.reason

    if is_audited := audit.is_due and can_audit(session, count):
        with _auditing:
            audit.judge(audit_error(session, tokens[:count], tensors, audit.quality), count - MOST_ROWS)
        if audit.trouble:
            return miss(received, "mismatch")
    if count:
        audit.note_hit(is_audited)
    if count >= most:
        count, reason = most, "ok"

    recurrent: list[torch.Tensor] = []
    if len(loaded.state) > 0:
        if (unpacked := states.unpack(layout, loaded.state, count)) is None:
            logging.getLogger("kvtrie").warning("the state after token %d does not have this model's size", count)
            return miss(received, "damaged")
        tensors[layout.full_layers :], recurrent = unpacked
    cache = caches.fill(session.new_cache(), layout, tensors, count, recurrent, index)
    caches.remember_provenance(cache, loaded.provenance, tokens[:count])
    remember(cache, session.history_for(tokens[:count]))
    return Hit(count, cache, received, reason)


def _first_trouble(*reasons: str) -> str:
    return next((reason for reason in reasons if reason != "ok"), "ok")
