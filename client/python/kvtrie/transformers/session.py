"""Keeps a store's native client in step with its model."""

import functools
import itertools
import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kvtrie import _native
from kvtrie.engine import audit
from kvtrie.engine.connection import ModelFacts, client_options, forward_log
from kvtrie.engine.profile_copier import ProfileCopier
from kvtrie.engine.settings import Settings
from kvtrie.transformers import (
    adapters,
    caches,
    exposition,
    identity,
    longrope,
    ownership,
    place,
    positions,
    replay,
    states,
)
from kvtrie.transformers.adapted_cache import Float8, Scales
from kvtrie.transformers.attributes import tensor_digest
from kvtrie.transformers.history import History, Recorder, history_of
from kvtrie.transformers.index import IndexClient
from kvtrie.transformers.layout import Layout, probe
from kvtrie.transformers.watch import Epoch, Identity

logger = logging.getLogger("kvtrie")

_RETRY_SECONDS = 10.0


@dataclass(frozen=True)
class Session:
    """All that a call needs for the model as it is in one epoch."""

    model: Any
    epoch: Epoch
    identity: Identity
    client: _native.Client
    layout: Layout
    device: torch.device  # Where the client reads and writes.
    replayer: replay.Replayer | None
    empty: Any  # A cache that is only ever copied.
    placeholders: frozenset[int]
    keeps_offset: bool  # Such a model places an image rightly only in a pass that starts from an empty cache.
    index: IndexClient | None
    profile_copier: ProfileCopier
    is_long: bool = False  # It is for the sequences past LongRoPE's switch.
    long: "Session | None" = None  # The one that is.

    @property
    def clients(self) -> list[_native.Client]:
        return [self.client, self.index.native] if self.index else [self.client]

    def for_length(self, tokens: int) -> "Session":
        if self.long and self.epoch.is_past_switch(tokens):
            return replace(self.long, epoch=self.epoch, identity=self.identity)
        return self

    def may_give(self, tokens: int) -> bool:
        """A hit under the long table must itself pass the switch, or the next pass might go on with the short one."""
        return self.is_long == self.epoch.is_past_switch(tokens)

    def history_for(self, tokens: list[int]) -> History:
        return History(tokens, frozenset([self.epoch]), frozenset([self.is_long]))

    def is_vouched_by(self, history: History | None, tokens: list[int]) -> bool:
        return history is not None and history.vouches_for(tokens, self.identity, self.is_long)

    def forward_log(self) -> None:
        for client in self.clients:
            forward_log(client)
        self.profile_copier.poll()

    def new_cache(self) -> Any:
        cache = caches.copy_if_plain(self.empty)
        return caches.cache_of(self.model.config, self.layout, [], 0) if cache is None else cache

    def check(self, cache: Any, tokens: int) -> None:
        caches.check(cache, self.layout, len(self.empty.layers), tokens)

    def salted(self, salt: str) -> str:
        if self.identity.variant or salt.startswith(_native.VARIANT_MARK):  # No caller's salt may pass for a variant.
            return f"{_native.VARIANT_MARK}{self.identity.variant}\0{salt}"
        return salt

    def text_before_media(self, tokens: list[int]) -> list[int]:
        """The part of a prompt that a get may load."""
        if self.placeholders.isdisjoint(tokens):
            return tokens
        return [] if self.keeps_offset else list(itertools.takewhile(lambda x: x not in self.placeholders, tokens))


class Sessions:
    """Raises ValueError for a model or settings that cannot be served. After that, a change of the model never does."""

    def __init__(self, model: Any, settings: Settings, kv_dtype: str | torch.dtype | None, kv_scales: Scales) -> None:
        self.model = model
        self.trouble = ""  # Why `current` last gave no session.
        self._settings, self._kv_dtype, self._kv_scales = settings, kv_dtype, kv_scales
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self.audit = audit.Audit(settings, self._counts, logger)
        self._refused: tuple[Epoch | None, float] = (None, 0.0)  # An epoch, and when to try it again.
        self._keeps_offset = positions.guard_offsets(model)
        layout = probe(model)
        self.recorder = Recorder.of(model, layout.stepwise)
        self._placement = self._placement_now()
        epoch = self.recorder.watch.epoch([])
        self._first = self.recorder.watch.identify(epoch)
        if (fitted := self._with_own_profile(self._first)) is None:
            raise ValueError(f"the profile is for another checkpoint than this model ({self._first.checkpoint})")
        self._first_settings = fitted
        self.last = self._open(epoch, layout, fitted)

    def current(self, tokens: list[int], following: int = 0) -> Session | str:
        """For a sequence of these tokens and `following` more. Or the reason why nothing can be stored or loaded."""
        if _native.forked_after_first_call():
            return self._refuse("stale", "this process was forked from one that had used kvtrie: start it with spawn")
        if self.audit.trouble:
            self.trouble = self.audit.trouble
            return "mismatch"
        with self._lock:
            try:
                epoch = self.recorder.watch.epoch(tokens)
                if epoch is not self.last.epoch:
                    if epoch is self._refused[0] and time.monotonic() < self._refused[1]:
                        return "unsupported"
                    self._refused = epoch, time.monotonic() + _RETRY_SECONDS
                    self.last = self._follow(epoch)
            except Exception as error:  # Whatever has become of the model, the request can go on without the cache.
                return self._refuse("unsupported", str(error))
            session = self.last
        if (hooks := session.identity.hooks) and not (self._settings.weights_id and hooks == self._first.hooks):
            cure = "remove it, or connect with a weights_id that names what it does"
            return self._refuse("unsupported", f"a hook or a new forward of {hooks[0][0]} may change the KV: {cure}")
        self.trouble = ""
        return session.for_length(len(tokens) + following)

    def loadable_tokens(self, session: Session, prompt_tokens: int) -> int:
        """Under the long RoPE table, a hit must still pass the switch."""
        loadable = _native.loadable_tokens(prompt_tokens)
        leaves = self._settings.quality != "exact" and session.layout.resumes_anywhere and session.may_give(loadable)
        return loadable if leaves else prompt_tokens

    def that_computed(self, tokens: list[int], cache: Any) -> Session | None:
        """Its keys are right for the cache whatever has become of the model, which then needs no check."""
        session = self.last.for_length(len(tokens))
        if (
            self.trouble
            or self.audit.trouble
            or session.identity.hooks
            or session.replayer
            or _native.forked_after_first_call()
        ):
            return None
        history = history_of(cache)
        if not (history and history.is_checked and session.placeholders.isdisjoint(tokens)):
            return None
        return session if session.is_vouched_by(history, tokens) else None

    def metrics(self) -> str:
        short, long = self.last, self.last.long
        parts = dict(zip(("index",), short.clients[1:], strict=False))
        parts |= zip(("long_rope", "long_rope_index"), long.clients if long else (), strict=False)
        page = exposition.merged(short.client.metrics(), {part: x.metrics() for part, x in parts.items()})
        return page + exposition.counters(audit.COUNTERS, self._counts)

    def _refuse(self, reason: str, trouble: str) -> str:
        if trouble != self.trouble:
            logger.warning("nothing is stored or loaded, because %s", trouble)
        self.trouble = trouble
        return reason

    def _placement_now(self) -> set[tuple[torch.device, torch.dtype]]:
        """Of the base model's weights, which an adapter in another dtype leaves as they are."""
        return {(x.device, x.dtype) for x in adapters.base_tensors(self.model.base_model).values()}

    def _follow(self, epoch: Epoch) -> Session:
        before, now, placement = self.last.identity, self.recorder.watch.identify(epoch), self._placement_now()
        if (now.checkpoint, now.settings, placement) == (before.checkpoint, before.settings, self._placement):
            return replace(self.last, epoch=epoch, identity=now)
        logger.info("the model has changed, so its KV has new keys")
        settings = self._first_settings if now.checkpoint == self._first.checkpoint else self._with_own_profile(now)
        if settings is None:
            logger.warning("the profile is for the weights as they were, so KV is now stored without loss")
            settings = replace(self._settings, profile=None, codec="exact", near_duplicates=False)
        session = self._open(epoch, probe(self.model), settings)
        self._placement = placement
        return session

    def _with_own_profile(self, drawn: Identity) -> Settings | None:
        """None if the profile belongs to other weights."""
        if self._settings.profile is None:
            return self._settings
        profile = ownership.profile_for(self.model, drawn.checkpoint, Path(self._settings.profile))
        return None if profile is None else replace(self._settings, profile=str(profile))

    def _open(self, epoch: Epoch, layout: Layout, settings: Settings) -> Session:
        short = self._open_table(epoch, layout, settings, "")
        if epoch.switch is None:
            return short
        # A profile knows the KV of the short table alone.
        if settings.is_predictive or (settings.profile and settings.codec != "turbo"):
            settings = settings.without_loss()
        table = f" long RoPE {list(map(tensor_digest, longrope.long_tables(self.model)))}"
        return replace(short, long=replace(self._open_table(epoch, layout, settings, table), is_long=True))

    def _open_table(self, epoch: Epoch, layout: Layout, settings: Settings, table: str) -> Session:
        model, drawn = self.model, self.recorder.watch.identify(epoch)
        described, empty = drawn.settings + table, caches.cache_of(model.config, layout, [], 0)
        if self._kv_dtype is not None:
            float8 = Float8.parse(self._kv_dtype, self._kv_scales, len(empty.layers))
            layout = replace(layout, dtype=float8.dtype, float8=float8)
            empty = caches.cache_of(model.config, layout, [], 0)
            described += f" computed in {model.dtype}, kv_scales {float8.scales}"
        facts = ModelFacts(str(model.config.name_or_path), drawn.checkpoint, described, states.format_of(layout))
        # Only `predictive` reads the scales. For any other codec `described` has them, under keys that must stay.
        geometry = layout.geometry(self._settings.is_predictive)
        options = client_options(settings, facts, geometry)
        options.checkpoint = identity.leading_digest(drawn.checkpoint)
        if settings.is_predictive and not settings.profile:
            options.published_checkpoint = ownership.name_of_files(model, drawn.checkpoint)
        client = _native.Client(options)
        copier = ProfileCopier(client, functools.partial(ownership.own_copy, model, drawn.checkpoint))
        replayer = replay.Replayer(model, layout, settings.codec) if settings.codec in replay.CODECS else None
        device = place.HOST if replayer else place.choose(client, layout.devices)
        forward_log(client)
        placeholders = identity.media_placeholders(model.config)
        index = IndexClient(settings, facts, layout) if layout.index and not replayer else None
        return Session(
            model,
            epoch,
            drawn,
            client,
            layout,
            device,
            replayer,
            empty,
            placeholders,
            self._keeps_offset,
            index,
            copier,
        )
