"""Says where the KV of each request came from, and why no more of it came from the cluster."""

import logging
import math
from collections import Counter

from kvtrie.engine.quiet_log import QuietLog
from kvtrie.vllm.costs import Costs
from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.lookups import Lookups
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.tracked import FirstAdmission, Found, Tracked

logger = logging.getLogger("vllm.kvtrie")

DECLINE_CAUSES = {
    "shadow": "the mode shadow loads nothing",
    "request": "the request limits what is loaded",
    "last_tokens": "a lossy hit leaves the last tokens to vLLM",
    "too_short": "the rest is too short to load",
    "slow_lookup": "the lookup took longer than was worth waiting",
    "cheaper_to_compute": "computing is quicker than the last loads were",
    "timeout": "no more would arrive within the setting timeout",
    "window": "a hit of this model's windows cannot end there",
    "other_connector": "another connector has the prompt",
    "audit": "vLLM computes some stored rows for an audit",
    "audit_failed": "an audit has failed",
    "load_failed": "the load fell short",
}

MISS_CAUSES = {
    "quality": "the two servers differ in quality",
    "model": "the two servers differ in weights, settings or codec, which `kvtrie status --json` lists",
    "not_sent": "the prefill server did not send all of it: see its mode and its dropped_saves",
    "not_found": "the cluster does not have it: see the prefill server's log, its address and its tenant",
    "lookup_failed": "the cluster did not answer",
    "slow_lookup": "the cluster did not answer in time",
    "load_failed": "the load fell short",
    "audit_failed": "an audit has failed",
}


class Usage:
    """A request counts once, by its first admission. What it loads after a preemption is its own KV."""

    def __init__(
        self,
        settings: ConnectorSettings,
        kv_layout: KVCacheLayout,
        lookups: Lookups,
        costs: Costs,
        counts: Counter[str],
    ) -> None:
        self._settings, self._kv_layout, self._lookups = settings, kv_layout, lookups
        self._costs, self._counts = costs, counts
        self._declined, self._missed = QuietLog(logger, logging.INFO), QuietLog(logger, logging.WARNING)

    def model_of(self, tracked: Tracked) -> str:
        """The ids of its sections, and the version of its weights."""
        version = tracked.weights.version
        return f"{self._lookups.model_id}@{version}" if version else self._lookups.model_id

    def mismatch_of(self, tracked: Tracked) -> tuple[str, str] | None:
        """In what the prefill server's reply differs from this server, and how."""
        said = tracked.request.kv_transfer_params if tracked.params.awaited_tokens is not None else {}
        for name, own in (("quality", self._settings.quality), ("model", self.model_of(tracked))):
            if (theirs := said.get(f"kvtrie_{name}")) is not None and not _covers(str(theirs), own):
                return name, f"prefill has {theirs!a:.200}, and decode has {own!a}"
        return None

    def count(self, tracked: Tracked) -> dict[str, int | str]:
        """When the request ends. Returns the fields that its reply gains."""
        if (first := tracked.first) is None or tracked.is_first_load_open:
            return {}
        prompt = tracked.request.num_prompt_tokens
        local = min(first.local_tokens, prompt)
        loaded = min(tracked.loaded_tokens, first.ordered_tokens, prompt - local)
        result = first.lookup.result() if first.lookup is not None and first.lookup.done() else None
        ends = (result.tokens, result.rows) if result else (0, 0)
        found, rows = (min(max(end - local, 0), prompt - local) for end in ends)
        cause = _cause_of(tracked, first, result, found > loaded)
        missed = self._count_hand_off(tracked, first, result, loaded) if tracked.follows_prefill else ""
        if result is not None:
            self._costs.lookup_ended(prompt - local, found)
        if tracked.may_reuse:
            if result is not None:
                self._counts.update(asked_tokens=prompt - local, found_tokens=found, stateless_tokens=rows - found)
            if found > loaded:
                self._count_declined(tracked, cause, local, found, loaded)
            self._count_reuse(prompt, local, loaded, bool(missed))
        elif tracked.follows_prefill:
            self._counts["hand_off_tokens"] += loaded
            self._lookups.client.report_usage(hand_off_tokens=loaded, missed_hand_off=bool(missed))
        fields: dict[str, int | str] = {"kvtrie_local_tokens": local, "kvtrie_found_tokens": found}
        return fields | ({"kvtrie_cause": missed or cause} if missed or cause else {})

    def _count_reuse(self, prompt: int, local: int, reused: int, has_missed: bool) -> None:
        seconds = self._costs.prefill_seconds(local, local + reused)
        seconds = seconds if seconds < math.inf else 0.0
        self._counts.update(prompt_tokens=prompt, reused_tokens=reused, saved_prefill_microseconds=round(seconds * 1e6))
        self._lookups.client.report_usage(
            prompt_tokens=prompt,
            local_tokens=local,
            reused_tokens=reused,
            missed_hand_off=has_missed,
            saved_seconds=seconds,
        )

    def _count_declined(self, tracked: Tracked, cause: str, local: int, found: int, loaded: int) -> None:
        self._counts[f'declined_tokens{{cause="{cause}"}}'] += found - loaded
        self._declined.log(
            cause,
            "kvtrie found %d tokens past vLLM's own %d for request %.80r, and loaded %d (%s): %s",
            *(found, local, tracked.request.request_id, loaded, cause),
            DECLINE_CAUSES[cause] + (f" ({tracked.load_failure})" if tracked.load_failure else ""),
        )

    def _count_hand_off(self, tracked: Tracked, first: FirstAdmission, result: Found | None, loaded: int) -> str:
        """Returns why it was missed, if it was."""
        if not (self._settings.loads and tracked.params.loads) or tracked.lineage.is_foreign:
            return ""
        if self._kv_layout.shares_engine and tracked.params.awaited_tokens is None:
            return ""
        self._counts["hand_offs"] += 1
        cause, detail = self._miss_of(tracked, first, result)
        if cause:
            self._counts[f'missed_hand_offs{{cause="{cause}"}}'] += 1
            self._missed.log(
                cause,
                "kvtrie missed the hand-off of request %.80r, so decode computed %d tokens (%s): %s",
                tracked.request.request_id,
                tracked.request.num_prompt_tokens - first.local_tokens - loaded,
                cause,
                MISS_CAUSES[cause] + (f" ({detail})" if detail else ""),
            )
        return cause

    def _miss_of(self, tracked: Tracked, first: FirstAdmission, result: Found | None) -> tuple[str, str]:
        if tracked.mismatch is not None:
            return tracked.mismatch
        if first.ordered_tokens and tracked.load_failure:
            return "load_failed", tracked.load_failure
        due, tokens = tracked.promised_tokens, tracked.request.num_prompt_tokens
        # Only the prefill server knows where it could take a state.
        if tracked.params.stores and tracked.params.most_stored >= tokens and not (self._kv_layout.states and due):
            due = self._kv_layout.hand_off_tokens(tokens)
        due = min(due, first.loadable_tokens)
        if first.local_tokens >= due:
            return "", ""
        if first.cut == "audit_failed" or (first.cut == "slow_lookup" and tracked.promised_tokens):
            return first.cut, ""
        if result is None or result.tokens >= due:
            return "", ""
        if result.failure:
            return "lookup_failed", result.failure
        return "not_found" if result.tokens < tracked.promised_tokens else "not_sent", ""


def _covers(prefill: str, decode: str) -> bool:
    """Decode may leave sections unread, such as that of a draft which only prefill has."""
    (sent, _, sent_version), (wanted, _, version) = prefill.partition("@"), decode.partition("@")
    return sent_version == version and set(wanted.split(",")) <= set(sent.split(","))


def _cause_of(tracked: Tracked, first: FirstAdmission, result: Found | None, is_declined: bool) -> str:
    """Why no more was loaded, unless that is an ordinary miss."""
    if is_declined:
        return "load_failed" if tracked.load_failure else first.cut or "other_connector"
    if result is None:
        return first.cut if first.cut == "slow_lookup" else ""
    return "lookup_failed" if result.failure else ""
