"""Asks the cluster about prompts, on threads of its own."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from kvtrie import _native
from kvtrie.engine.connection import forward_log
from kvtrie.engine.containment import Containment
from kvtrie.metrics import CounterTap
from kvtrie.vllm.adapters import read_adapter
from kvtrie.vllm.keys import keyed, keyed_states
from kvtrie.vllm.kv_layout import KVCacheLayout, Section
from kvtrie.vllm.messages import Adapter, Prompt
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.tracked import Found, Tracked

logger = logging.getLogger("vllm.kvtrie")

# A prefill's reply may overtake the announcement of its hand-off, but not by more than this.
_ANNOUNCEMENT_SECONDS = 1.0
HAND_OFF_SECONDS = 3.0  # The longest that a request waits for the lookup of a hand-off.
_RETRY_SECONDS = 0.005
_THREADS = 64
_FIRST_STATES = 64  # The longest lengths are asked for first, and four times as many each time after.


class Lookups:
    def __init__(self, settings: ConnectorSettings, kv_layout: KVCacheLayout) -> None:
        reader = replace(settings, profile=None, threads=1)
        self.clients = {section.path: section.connect(reader) for section in kv_layout.sections}
        self.client = next(iter(self.clients.values()))
        self.model_id = ",".join(client.model_id for client in self.clients.values())
        self.counters = CounterTap(self.clients.values())
        self._timeout, self._kv_layout = settings.timeout, kv_layout
        self._guard = Containment("kvtrie leaves a request out")
        self._threads = ThreadPoolExecutor(_THREADS, "kvtrie-lookup")

    def start(self, tracked: Tracked) -> Future[Found]:
        """The last token is left out, since it has to be computed. It also finds the request's adapter."""
        known = min(tracked.request.num_tokens, max(tracked.params.most_loaded, tracked.params.most_stored))
        length = self._kv_layout.longest(tracked.request.num_tokens - 1, known)
        return self._threads.submit(
            self._find, tracked, tracked.prompt(length), tracked.may_reuse and not tracked.first
        )

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _find(self, tracked: Tracked, prompt: Prompt, is_counted: bool) -> Found:
        began_at = time.time()
        with self._guard:
            if (lora := tracked.request.lora_request) is not None and tracked.adapter is None:
                if (files := read_adapter(lora)) is None:
                    raise ValueError(f"it cannot read the files of the adapter {lora.lora_name!r}")
                settings = f"{self._kv_layout.adapter_settings} {lora.is_3d_lora_weight}"
                tracked.adapter = Adapter(lora.lora_int_id, files.digest, settings)
            tracked.is_keyed = True
            prompt = replace(prompt, adapter=tracked.adapter)
            promised = min(tracked.promised_tokens, len(prompt.tokens))
            began = time.monotonic()
            while True:
                found = self._ask(prompt, tracked.request.num_tokens, promised > 0, is_counted)
                # A state is not announced, but the rows before it show that it is on its way.
                patience = HAND_OFF_SECONDS if found.rows >= promised else _ANNOUNCEMENT_SECONDS
                if found.tokens >= promised or found.failure or time.monotonic() > began + patience:
                    tracked.spans.record("lookup", began_at, tokens=found.tokens, reason=found.failure or "ok")
                    return found
                time.sleep(_RETRY_SECONDS)
        tracked.is_keyed = False
        return Found()

    def _ask(self, prompt: Prompt, request_tokens: int, wait: bool, is_counted: bool) -> Found:
        """If it `is_counted`, the first section stands for all in the nodes' hit rate."""
        paged = self._kv_layout.paged
        calls = [
            self.clients[one.path].lookup(keyed(one, prompt), self._timeout, wait, not is_counted or number > 0)
            for number, one in enumerate(paged)
        ]
        outcomes = [call.wait() for call in calls]
        found = {outcome.tokens // one.rows * one.tokens for one, outcome in zip(paged, outcomes, strict=True)}
        rows = tokens = min(found, default=len(prompt.tokens))
        if len(found) > 1 or rows % self._kv_layout.hit_tokens:  # A longer prefix has no link that ends there.
            rows = tokens = rows - rows % self._kv_layout.link_tokens
        trimmed_blocks = 0
        if states := self._kv_layout.states:
            tokens, trimmed_blocks = self._last_state(states, prompt.first(rows), request_tokens, outcomes)
        for client in self.clients.values():
            forward_log(client, logger)
        failure = next((outcome.reason for outcome in outcomes if outcome.reason not in ("ok", "not_found")), "")
        return Found(tokens, rows if paged else tokens, tuple(outcomes), trimmed_blocks, failure)

    def _last_state(
        self, section: Section, prompt: Prompt, request_tokens: int, outcomes: list[_native.Outcome]
    ) -> tuple[int, int]:
        """Its length and its trimmed blocks. Adds the outcome that ended the search."""
        step, count = self._kv_layout.state_tokens, _FIRST_STATES
        lengths = range(step, len(prompt.tokens) + 1, step)
        while lengths:
            asked = [
                (length, trimmed)
                for length in lengths[-count:]
                for trimmed in range(self._kv_layout.trimmable_blocks(length, request_tokens), -1, -1)
            ]
            lengths, count = lengths[:-count], 4 * count
            prompts = keyed_states(section, prompt, asked)
            answers = self.clients[section.path].lookup_each(prompts, self._timeout, uncounted=True)
            found = [(state, one) for state, one in zip(asked, answers, strict=True) if one.tokens == section.rows]
            if found or all(one.reason != "not_found" for one in answers):
                state, outcome = found[-1] if found else ((0, 0), answers[-1])
                outcomes.append(outcome)
                return state
        return 0, 0
