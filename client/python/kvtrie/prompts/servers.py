"""The running servers of a model, as one caller of the cluster sees them."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from kvtrie import _native
from kvtrie.engine.connection import ModelFacts, connect
from kvtrie.prompts.query import Query
from kvtrie.vllm.admission import Admission
from kvtrie.vllm.announcer import LIFE_SECONDS
from kvtrie.vllm.description import Description
from kvtrie.vllm.kv_layout import Frontend
from kvtrie.vllm.onlooker import ClusterError, Onlooker, check, trouble_of
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.tracked import Found, Tracked

_FRESH_SECONDS = 2.0


class UnknownModelError(ValueError):
    def __init__(self, model: str) -> None:
        super().__init__(f"no running vLLM server has described itself to this tenant as {model!r:.200}")


class Servers:
    """Those that key and load a prompt alike."""

    def __init__(self, description: Description) -> None:
        self.description, self.roles = description, [description.kv_layout.frontend.role]
        self.onlooker = Onlooker(description.settings, description.kv_layout)
        self._admission = Admission(description.settings, {}, loads_lossy_kv=False)

    def track(self, query: Query, tokens: list[int], is_prefix: bool = False) -> Tracked:
        """As a scheduler would. If it `is_prefix` of longer prompts, its last token can hit too."""
        body, description = query.body, self.description
        sampling = SimpleNamespace(
            extra_args=body.get("vllm_xargs"),
            skip_reading_prefix_cache="prompt_logprobs" in body or bool(body.get("echo") and "logprobs" in body),
        )
        request = SimpleNamespace(all_token_ids=tokens, num_tokens=len(tokens), num_prompt_tokens=len(tokens))
        request.sampling_params, request.kv_transfer_params = sampling, body.get("kv_transfer_params")
        request.mm_features, request.prompt_embeds, request.lora_request, request.resumable = [], None, None, False
        request.cache_salt, request.block_hashes, request.update_block_hashes = query.salt, [], lambda: None
        params = self._admission.admit(request)
        if is_prefix:
            request.num_tokens += 1
            params = replace(params, most_stored=len(tokens), most_loaded=len(tokens))
        lookahead, weights = description.kv_layout.lookahead, description.weights
        return Tracked(request, params, query.salt, lookahead=lookahead, weights=weights, adapter=description.adapter)

    def loadable(self, tracked: Tracked, found: Found) -> int:
        """What `Loads.offer` gives to a request that has no hit of vLLM's own, where loading costs nothing."""
        settings, kv_layout, tokens = self.description.settings, self.description.kv_layout, tracked.request.num_tokens
        last, end = min(tokens - 1, tracked.params.most_loaded), found.tokens
        if settings.loads_lossy_kv and kv_layout.leaves_last_tokens(settings):
            last = min(last, _native.loadable_tokens(tokens))
        if not (settings.loads and tracked.params.loads) or last < _native.LINK_TOKENS:
            return 0
        if end > kv_layout.longest(last, tokens):
            end = 0 if kv_layout.states else kv_layout.longest(last, tokens, _native.LINK_TOKENS)
        window = min((kv_layout.groups[index].window for index in kv_layout.windowed_groups), default=math.inf)
        if kv_layout.workers > 1 and window <= end % _native.BLOCK_TOKENS and not kv_layout.states:
            end -= end % math.lcm(_native.BLOCK_TOKENS, kv_layout.hit_tokens)
        return end


@dataclass(frozen=True)
class Hit:
    servers: Servers
    tracked: Tracked
    found: Found

    def summary(self) -> dict[str, Any]:
        return {
            "roles": self.servers.roles,
            "facts": self.servers.description.facts(),
            "cached_tokens": self.found.tokens,
            "loadable_tokens": self.servers.loadable(self.tracked, self.found),
        }


def differences(all_servers: Sequence[Servers]) -> list[str]:
    """The facts that keep them from sharing KV. A dtype is among the settings too."""
    facts = [servers.description.facts() for servers in all_servers]
    names = [name for name in facts[0] if len({own[name] for own in facts}) > 1]
    return [name for name in names if name != "settings" or "dtype" not in names]


def look_up(all_servers: Sequence[Servers], query: Query, tokens: list[int]) -> list[Hit]:
    tracked = [servers.track(query, tokens) for servers in all_servers]
    hits = [Hit(servers, one, servers.onlooker.find(one)) for servers, one in zip(all_servers, tracked, strict=True)]
    for reason in {trouble_of(hit.found) for hit in hits} & {"unauthenticated", "denied"}:
        raise ClusterError(str(reason), "the nodes refuse the caller")
    return hits


def answer_of(hits: Sequence[Hit]) -> dict[str, Any]:
    """As LookupPromptResponse has it."""
    summaries = [hit.summary() for hit in hits]
    return {
        "prompt_tokens": hits[0].tracked.request.num_tokens,
        **{name: min(one[name] for one in summaries) for name in ("cached_tokens", "loadable_tokens")},
        "complete": not any(trouble_of(hit.found) for hit in hits),
        "mismatch": differences([hit.servers for hit in hits]),
        "servers": summaries,
    }


class Model:
    """What one caller knows of one served name. Any thread may call."""

    def __init__(self, own: ConnectorSettings, name: str) -> None:
        self.name, self._own = name, own
        # Descriptions belong to no model, so any client reads them.
        geometry = _native.Geometry("float32", [_native.LayerGeometry(1, 1, 1, [], False, 1.0)])
        self.client = connect(replace(own, threads=1), ModelFacts("", "none", ""), geometry, published="ignored")
        self._servers: dict[str, Servers] = {}
        self._frontend: Frontend | None = None
        self._asked = self._heard = -math.inf

    @property
    def names(self) -> list[str]:
        """Its own, and for an adapter that of its model."""
        return [self.name, *(one.description.kv_layout.model.name for one in self._servers.values())]

    @property
    def frontend(self) -> Frontend | None:
        return self._frontend

    def servers(self) -> list[Servers]:
        """Raises UnknownModelError if there are none, and ClusterError."""
        if not self._servers or time.monotonic() > self._asked + _FRESH_SECONDS:
            self._refresh()
        if not (servers := list(self._servers.values())):
            raise UnknownModelError(self.name)
        return servers

    def _refresh(self) -> None:
        texts, (reason, message) = _native.get_descriptions(self.client, self.name, self._own.timeout)
        now = time.monotonic()
        if reason in ("unauthenticated", "denied") or (not texts and now > self._heard + LIFE_SECONDS):
            self._servers = {}
            check(reason, message)
        self._asked = now
        if not texts:  # They may have been evicted, and be about to come back.
            return
        descriptions = self._readable(sorted(texts))
        servers: dict[str, Servers] = {}
        roles: dict[str, set[str]] = {}
        for description in descriptions:
            key = replace(description, kv_layout=replace(description.kv_layout, frontend=Frontend())).text()
            servers[key] = servers.get(key) or self._servers.get(key) or Servers(description)
            roles.setdefault(key, set()).add(description.kv_layout.frontend.role)
        for key, one in servers.items():
            one.roles = sorted(roles[key])
        self._servers, self._frontend, self._heard = servers, descriptions[0].kv_layout.frontend, now

    def _readable(self, texts: Sequence[bytes]) -> list[Description]:
        """A server of a later release must not hide the others. Raises ValueError if there are none."""
        descriptions, errors = [], []
        for text in texts:
            try:
                descriptions.append(Description.parse(text, self._own))
            except ValueError as error:
                errors.append(error)
        if not descriptions:
            raise errors[0]
        return descriptions
