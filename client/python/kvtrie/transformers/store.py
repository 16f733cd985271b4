"""Stores and loads one model's KV in a cluster."""

import logging
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch

from kvtrie import _native
from kvtrie.engine.quiet_log import QuietLog
from kvtrie.transformers import caches, information, loading, place, states
from kvtrie.transformers.hand_off import HandOff, Relay
from kvtrie.transformers.index import IndexRelay
from kvtrie.transformers.replay import TokenRelay
from kvtrie.transformers.results import Explanation, Hit, Kept, Nearness, Neighbour, Sent, SharedRun
from kvtrie.transformers.session import Session, Sessions
from kvtrie.transformers.verification import Verifier

logger = logging.getLogger("kvtrie")


def _checked_salt(salt: object) -> str:
    if not isinstance(salt, str | None):
        raise TypeError(f"the salt must be a string, not {type(salt).__name__}")
    return salt or ""


def _checked_ttl(ttl: float | None) -> float:
    if ttl is not None and not 0 < ttl < math.inf:
        raise ValueError(f"the ttl must be a positive number of seconds, not {ttl}")
    return ttl or 0.0


def checked_tokens(token_ids: Sequence[int], vocabulary: int) -> list[int]:
    if len(token_ids) > _native.MAX_PROMPT_TOKENS:
        raise ValueError(f"a prompt of {len(token_ids)} tokens is past the limit of {_native.MAX_PROMPT_TOKENS}")
    try:
        # A tensor of one element would pass for an int, so tensors and arrays become lists first.
        tokens = list(map(operator.index, token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids))
    except TypeError:
        raise TypeError("token_ids must be one flat list of ints, not a batch or text") from None
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise ValueError(f"a token id lies outside the model's vocabulary of {vocabulary}")
    return tokens


def _checked_log_probs(log_probs: Sequence[float] | None, tokens: int) -> list[float]:
    if log_probs is None:
        return []
    values = torch.as_tensor(log_probs, dtype=torch.float32)
    if values.shape != (tokens,):
        raise ValueError(f"log_probs needs one number for each of {tokens} tokens, not the shape {tuple(values.shape)}")
    return values.tolist()


def _sent(outcomes: Sequence[_native.Outcome]) -> Sent:
    """KV is of no use without its index, so the shorter counts."""
    shortest = min(outcomes, key=lambda outcome: (outcome.tokens, outcome.reason == "ok"))
    return Sent(shortest.tokens, sum(outcome.bytes for outcome in outcomes), shortest.reason)


def _has_too_large_a_state(session: Session, tokens: list[int]) -> bool:
    """Pooled KV grows with the prompt."""
    if session.replayer or not session.layout.pooled or states.size(session.layout, len(tokens)) <= states.MAX_BYTES:
        return False
    logger.warning("the pooled KV of %d tokens is past the limit of a state, so it is not stored", len(tokens))
    return True


class Store:
    """Made by `connect`. Trouble in the cache never raises: it shortens a hit or a put, and is counted and logged."""

    def __init__(self, sessions: Sessions, timeout: float) -> None:
        self._sessions = sessions
        self._timeout = timeout
        self._verifier = Verifier()
        self._missed = QuietLog(logger, logging.WARNING)

    def new_cache(self) -> Any:
        """An empty cache, as a miss returns. With a `kv_dtype`, a prefill must start from one."""
        return self._sessions.last.new_cache()

    def put(
        self,
        token_ids: Sequence[int],
        cache: Any,
        *,
        salt: str | None = None,
        ttl: float | None = None,
        log_probs: Sequence[float] | None = None,
        verify: bool = True,
    ) -> Sent:
        """Stores what the cluster lacks of `cache`, which must hold exactly these tokens. It is readable on return.

        `ttl` is in seconds, and takes the place of the nodes' own time to live. `log_probs` has, for each token, the
        natural logarithm of the probability that the model gave it (0 for the first), as a prior for eviction.
        A cache that the store did not see computed from these tokens costs a prefill, unless `verify` is False.
        """
        tokens, salt, ttl = self._checked(token_ids), _checked_salt(salt), _checked_ttl(ttl)
        prior = _checked_log_probs(log_probs, len(tokens))
        if not tokens and cache.get_seq_length() == 0:
            return Sent(0, 0, "ok")
        seen = self._sessions.that_computed(tokens, cache)
        if isinstance(session := seen or self._session_for(tokens), str):
            return Sent(0, 0, session)
        client, layout, salt = session.client, session.layout, session.salted(salt)
        if session.replayer:
            session.check(cache, len(tokens))
            outcome = session.replayer.put(client, tokens, salt, self._timeout, ttl)
            session.forward_log()
            return _sent([outcome])
        if _has_too_large_a_state(session, tokens):
            return Sent(0, 0, "exhausted")
        if seen or verify is False:
            session.check(cache, len(tokens))
            if not seen and self._verifier.has_other_table(session, cache):
                return Sent(0, 0, "mismatch")
        elif isinstance(cache := self._verifier.verified(session, tokens, cache), str):
            return Sent(0, 0, cache)
        tensors, state = caches.tensors_of(cache, layout), None
        if states.is_needed(layout, tensors, len(tokens)):
            state = states.pack(layout, tensors, caches.states_of(cache, layout), len(tokens))
            tensors = tensors[: layout.full_layers]
        rows = [(keys.to(session.device), values.to(session.device)) for keys, values in tensors]
        provenance, stream = caches.provenance_of(cache, tokens), place.stream_of(session.device)
        outcomes = [client.put(tokens, salt, rows, provenance, self._timeout, state, ttl, stream, prior)]
        if session.index and outcomes[0].tokens:
            outcomes.append(session.index.put(tokens, salt, cache, self._timeout - outcomes[0].seconds, ttl, prior))
        session.forward_log()
        return _sent(outcomes)

    @contextmanager
    def hand_off(
        self, token_ids: Sequence[int], cache: Any, *, salt: str | None = None, ttl: float | None = None
    ) -> Iterator[HandOff]:
        """Stores `cache` while the `with` block prefills these tokens into it, all within the store's timeout.

        If the block raises, the readers that wait for it stop at once.
        """
        tokens, salt, ttl = self._checked(token_ids), _checked_salt(salt), _checked_ttl(ttl)
        caches.check_kind(cache, self._sessions.last.layout)
        if isinstance(session := self._session_for(tokens), str):
            yield HandOff(False, Sent(0, 0, session))
            return
        if not tokens:
            yield HandOff(True, Sent(0, 0, "ok"))
            return
        if _has_too_large_a_state(session, tokens):
            yield HandOff(False, Sent(0, 0, "exhausted"))
            return
        client, salt = session.client, session.salted(salt)
        provenance, stream = caches.provenance_of(cache, tokens), place.stream_of(session.device)
        replayed = session.replayer.relay(client, tokens, salt, self._timeout, ttl) if session.replayer else None
        relay = replayed or Relay(
            session.layout,
            len(tokens),
            cache,
            session.device,
            lambda rows, state: client.hand_off(tokens, salt, rows, provenance, self._timeout, state, ttl, stream),
        )

        relays: list[Relay | TokenRelay | IndexRelay] = [relay]

        def is_vouched_for() -> bool:
            return session.is_vouched_by(self._sessions.recorder.history_in_pass(cache), tokens)

        try:
            if session.index:
                relays.append(session.index.relay(tokens, salt, self._timeout, ttl))
            hand_off = HandOff(all(x.native.announced() for x in relays))
            with ExitStack() as watches:
                for each in relays:
                    watches.enter_context(each.watching(cache, is_vouched_for))
                yield hand_off
            if unfinished := [x for x in relays if not x.has_sent_all]:
                withheld = any(x.has_withheld for x in relays)
                if isinstance(rest := self._rest_of_hand_off(session, tokens, cache, withheld), str):
                    hand_off.sent = Sent(0, 0, rest)
                    return
                for each in unfinished:
                    each.send_rest(rest)
            hand_off.sent = _sent([x.native.wait() for x in relays])
        finally:
            for each in relays:
                each.native.cancel()
            session.forward_log()

    def get(self, token_ids: Sequence[int], *, salt: str | None = None, wait: bool = False) -> Hit:
        """Loads the longest stored prefix. A model needs one token left to compute, so ask for all but the last.

        A lossy hit leaves up to 64 of the last tokens to the model, which gives far better KV for them.
        With `wait`, it also takes what an announced hand-off is still writing, as that arrives. The read then
        counts as a hand-off, and not as reuse.
        """
        tokens, salt = self._checked(token_ids), _checked_salt(salt)
        if isinstance(session := self._sessions.current(tokens, following=1), str):
            return Hit(0, self.new_cache(), 0, session)
        text = session.text_before_media(tokens)
        if session.replayer:
            hit = session.replayer.get(session.client, text, session.salted(salt), self._timeout, wait)
        else:
            most = min(len(text), self._sessions.loadable_tokens(session, len(tokens)))
            hit = loading.load(session, text, most, session.salted(salt), self._timeout, wait, self._sessions.audit)
        session.forward_log()
        if hit.tokens and not session.may_give(hit.tokens):
            hit = Hit(0, session.new_cache(), hit.bytes, "not_found" if hit.reason == "ok" else hit.reason)
        self._count(session, len(tokens), hit, wait)
        return replace(hit, reason="media") if hit.reason == "ok" and len(text) < len(tokens) else hit

    def pin(self, token_ids: Sequence[int], *, salt: str | None = None) -> Kept:
        """Keeps what is stored of the prompt from eviction and expiry, until any store unpins the same prompt."""
        return self._keep(_native.Client.pin, token_ids, salt)

    def unpin(self, token_ids: Sequence[int], *, salt: str | None = None) -> Kept:
        return self._keep(_native.Client.unpin, token_ids, salt)

    def explain(self, token_ids: Sequence[int], *, salt: str | None = None) -> Explanation:
        """Says why the prompt does not hit in full. It asks every node, so it is not for each request."""
        tokens, salt = self._checked(token_ids), _checked_salt(salt)
        if isinstance(session := self._sessions.current(tokens, following=1), str):
            return Explanation(0, session, (), f"Nothing is stored or loaded, because {self._sessions.trouble}.")
        text = session.text_before_media(tokens)
        found = session.client.explain(text, session.salted(salt), self._timeout)
        if session.index and found.tokens:
            indexed = session.index.native.explain(text, session.salted(salt), self._timeout)
            if indexed.tokens < found.tokens:
                lacking = f"The KV of {found.tokens} tokens is stored, but not all of its index. {indexed.text}"
                return Explanation(indexed.tokens, indexed.cause, tuple(indexed.fields), lacking)
        if found.tokens and not session.may_give(found.tokens):
            needed = f"Under the long RoPE table a hit must pass token {session.epoch.switch}."
            return Explanation(0, "rope_table", (), f"{needed} Only {found.tokens} tokens are stored.")
        if found.cause == "none" and len(text) < len(tokens):
            return Explanation(len(text), "media", (), f"Media is never stored, so a hit ends at token {len(text)}.")
        return Explanation(found.tokens, found.cause, tuple(found.fields), found.text)

    def nearest(
        self,
        token_ids: Sequence[int],
        *,
        salt: str | None = None,
        count: int = 8,
        log_probs: Sequence[float] | Literal["model", "estimate"] = "model",
    ) -> Nearness:
        """The stored prompts that share the most information with this one: up to `count` of each kind.

        `log_probs` has the natural logarithm of each token's probability after those before it. "model" computes them,
        which costs more than a prefill, and "estimate" guesses them from the prompt's own repeats.
        """
        tokens, salt = self._checked(token_ids), _checked_salt(salt)
        if not 1 <= operator.index(count) <= _native.MAX_NEIGHBOURS:
            raise ValueError(f"the count of neighbours is from 1 to {_native.MAX_NEIGHBOURS}, not {count}")
        if isinstance(session := self._session_for(tokens), str):
            return Nearness(0.0, (), (), session)
        surprisals = information.surprisals_of(log_probs, tokens, session.model, session.new_cache())
        found = session.client.nearest(tokens, session.salted(salt), surprisals, count, self._timeout)
        prefixes, near_duplicates = (
            tuple(
                Neighbour(x.tokens, x.bits, tuple(SharedRun(y.own, y.stored, y.length) for y in x.runs)) for x in kind
            )
            for kind in (found.prefixes, found.near_duplicates)
        )
        return Nearness(found.bits, prefixes, near_duplicates, found.reason)

    def metrics(self) -> str:
        """This store's counters, in Prometheus's text format."""
        return self._sessions.metrics()

    def _count(self, session: Session, tokens: int, hit: Hit, is_hand_off: bool) -> None:
        if not is_hand_off:
            # A replay computes its hit.
            session.client.report_usage(prompt_tokens=tokens, reused_tokens=0 if session.replayer else hit.tokens)
            return
        session.client.report_usage(hand_off_tokens=hit.tokens, missed_hand_off=hit.reason != "ok")
        if hit.reason != "ok":
            self._missed.log(
                hit.reason,
                "a hand-off ended at token %d of %d (%s), for the model id %s: `explain` says why",
                *(hit.tokens, tokens, hit.reason, session.client.model_id),
            )

    def _rest_of_hand_off(self, session: Session, tokens: list[int], cache: Any, withheld: bool) -> Any:
        """The cache to send the remaining layers from, or the reason why there is none."""
        if session.replayer:
            session.check(cache, len(tokens))
            return cache
        if isinstance(now := self._sessions.current(tokens), str) or now.identity != session.identity:
            return "stale"
        if withheld and cache.get_seq_length() > len(tokens):
            return "mismatch"
        return self._verifier.verified(now, tokens, cache)

    def _keep(self, call: Callable[..., _native.Outcome], token_ids: Sequence[int], salt: str | None) -> Kept:
        tokens, salt = self._checked(token_ids), _checked_salt(salt)
        if isinstance(session := self._session_for(tokens), str):
            return Kept(0, session)
        kept = _sent([call(client, tokens, session.salted(salt), self._timeout) for client in session.clients])
        session.forward_log()
        return Kept(kept.tokens, kept.reason)

    def _session_for(self, tokens: list[int]) -> Session | str:
        """Or the reason why these tokens cannot be stored."""
        session = self._sessions.current(tokens)
        return session if isinstance(session, str) or session.placeholders.isdisjoint(tokens) else "media"

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        return checked_tokens(token_ids, self._sessions.model.get_input_embeddings().weight.shape[0])
