"""Has the model compute the last rows of a hit again, to compare them with the stored ones."""

from typing import Any

from kvtrie.engine.audit import MOST_ROWS, row_error
from kvtrie.transformers import caches
from kvtrie.transformers.layout import LayerTensors
from kvtrie.transformers.odds import feeding
from kvtrie.transformers.releases import with_cache
from kvtrie.transformers.session import Session


def can_audit(session: Session, tokens: int) -> bool:
    """The model must be able to go on from an earlier token of the hit."""
    first = max(tokens - MOST_ROWS, 0)
    return session.layout.resumes_anywhere and not session.layout.index and session.may_give(first) and first > 0


def audit_error(session: Session, tokens: list[int], stored: LayerTensors, quality: str) -> float:
    first = len(tokens) - MOST_ROWS
    cache: Any = caches.fill(session.new_cache(), session.layout, stored, first)
    with feeding(session.model, tokens[first:]) as ids:
        session.model.base_model.forward(input_ids=ids, **with_cache(cache))
    planes = zip(stored, caches.tensors_of(cache, session.layout), strict=True)
    pairs = (pair for layer in planes for pair in zip(*layer, strict=True))
    return row_error(((x[:, first : len(tokens)].cpu(), y[:, first:].cpu()) for x, y in pairs), quality)
