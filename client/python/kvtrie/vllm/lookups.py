"""Asks the cluster about prompts, on threads of its own."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from kvtrie.engine.connection import forward_log
from kvtrie.engine.containment import Containment
from kvtrie.metrics import CounterTap
from kvtrie.vllm.adapters import read_adapter
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.messages import Adapter, Prompt
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.tracked import Found, Tracked

logger = logging.getLogger("vllm.kvtrie")

# A prefill's reply may overtake the announcement of its hand-off, but not by more than this.
ANNOUNCEMENT_SECONDS = 1.0
_RETRY_SECONDS = 0.005
_THREADS = 64


class Lookups:
    def __init__(self, settings: ConnectorSettings, kv_layout: KVCacheLayout) -> None:
        reader = replace(settings, profile=None, threads=1)
        share = next(filter(None, kv_layout.state_shares), None)
        self._rows = kv_layout.connect_rows(reader) if kv_layout.layers else None
        self._states = kv_layout.connect_states(reader, share) if share else None
        self.counters = CounterTap((self._rows, self._states))
        self._timeout = settings.timeout
        self._adapter_settings = kv_layout.adapter_settings
        self._guard = Containment("kvtrie leaves a request out")
        self._threads = ThreadPoolExecutor(_THREADS, "kvtrie-lookup")

    def start(self, tracked: Tracked) -> Future[Found]:
        """The last token is left out, since it has to be computed. It also finds the request's adapter."""
        params = tracked.params
        length = min(tracked.request.num_tokens - 1, max(params.most_loaded, params.most_stored))
        return self._threads.submit(self._find, tracked, tracked.prompt(length))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _find(self, tracked: Tracked, prompt: Prompt) -> Found:
        with self._guard:
            if (lora := tracked.request.lora_request) is not None and tracked.adapter is None:
                if (files := read_adapter(lora)) is None:
                    raise ValueError(f"it cannot read the files of the adapter {lora.lora_name!r}")
                settings = f"{self._adapter_settings} {lora.is_3d_lora_weight}"
                tracked.adapter = Adapter(lora.lora_int_id, files.digest, settings)
            tracked.is_keyed = True
            prompt = replace(prompt, adapter=tracked.adapter)
            promised = min(tracked.promised_tokens, len(prompt.tokens))
            give_up = time.monotonic() + ANNOUNCEMENT_SECONDS
            while True:
                found, is_sure = self._ask(prompt, wait=promised > 0)
                if found.tokens >= promised or not is_sure or time.monotonic() > give_up:
                    return found
                time.sleep(_RETRY_SECONDS)
        tracked.is_keyed = False
        return Found()

    def _ask(self, prompt: Prompt, wait: bool) -> tuple[Found, bool]:
        """Also says whether the cluster answered."""
        outcomes = []
        for client in filter(None, (self._rows, self._states)):
            outcomes.append(client.lookup(prompt.native(), self._timeout, wait).wait())
            prompt = prompt.first(outcomes[-1].tokens)
            forward_log(client, logger)
        is_sure = all(outcome.reason in ("ok", "not_found") for outcome in outcomes)
        return Found(outcomes[-1].tokens, outcomes[0].tokens, tuple(outcomes)), is_sure
