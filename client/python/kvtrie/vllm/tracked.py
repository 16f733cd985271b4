"""What the scheduler's side knows of one request."""

import hashlib
from array import array
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvtrie import _native
from kvtrie.vllm.lineage import Lineage
from kvtrie.vllm.messages import Adapter, Prompt, Weights
from kvtrie.vllm.request_params import RequestParams
from kvtrie.vllm.tracing import Spans


@dataclass(frozen=True)
class Found:
    tokens: int = 0  # The longest hit.
    rows: int = 0  # The prefix whose rows and opaque pages are stored, which is longer where a hit needs a state too.
    leases: tuple[object, ...] = ()
    trimmed_blocks: int = 0  # Of the hit's state.
    failure: str = ""  # Why the cluster may have more.


@dataclass(frozen=True)
class FirstAdmission:
    """As `Tracked` had them then."""

    lookup: Future[Found] | None
    local_tokens: int
    loadable_tokens: int
    ordered_tokens: int
    cut: str


@dataclass(eq=False)
class Tracked:
    request: Any
    params: RequestParams
    salt: str
    media_settings: str = ""
    lookahead: int = 0
    weights: Weights = field(default_factory=Weights)
    adapter: Adapter | None = None
    is_keyed: bool = False  # Its adapter is known, if it has one. Nothing is stored before that.
    promised_tokens: int = 0  # By a prefill server.
    mismatch: tuple[str, str] | None = None  # In what that server differs from this one, and how.
    spans: Spans = field(default_factory=Spans)

    lookup: Future[Found] | None = None
    asked_at: float | None = None
    has_tried: bool = False  # To load, since its last preemption.

    local_tokens: int = 0  # vLLM's own hit.
    is_being_admitted: bool = False
    prefill_tokens: int = 0  # Those that it had when it was last admitted.
    loadable_tokens: int = 0  # No hit may end later.
    cut: str = ""  # Why its last offer was short of its hit, if it was.
    first: FirstAdmission | None = None
    load_failure: str = ""  # Of its first load.
    is_first_load_open: bool = False
    loaded_tokens: int = 0
    loads_layerwise: bool = False  # Of the load that it was last offered.
    unconfirmed_tokens: int = 0  # Of such a load, until it is known to have ended.
    audited: range = range(0)  # Stored rows that it is still to compute, some of which are then compared.
    lineage: Lineage = field(default_factory=Lineage)

    stored_tokens: int = 0  # As far as anything has confirmed.
    sent_tokens: int = 0
    is_saving: bool = False
    has_dropped_window: bool = False
    branch_tokens: int = 0  # Where it leaves the stored prompts.
    settled_tokens: int = 0  # Those that were computed when its last step was scheduled.
    sent_state: int = 0
    dropped_state: int = 0

    _tokens: "array[int]" = field(default_factory=lambda: array("I"))
    _prompt_tokens: int = 0

    @property
    def follows_prefill(self) -> bool:
        return self.params.is_decode or self.params.awaited_tokens is not None

    @property
    def may_reuse(self) -> bool:
        """Whether what it loads spares a prefill. What follows one spares none, even where that had a hit itself."""
        return not self.params.measures and (not self.follows_prefill or self.mismatch is not None)

    def prompt(self, length: int) -> Prompt:
        request = self.request
        if self._prompt_tokens != request.num_prompt_tokens:  # Another connector may shorten a prompt.
            self._prompt_tokens, self._tokens = request.num_prompt_tokens, array("I")
        self._tokens.extend(request.all_token_ids[len(self._tokens) : length + self.lookahead])
        media = [
            (place.offset, place.offset + place.length, _digest(self.media_settings + feature.identifier))
            for feature in request.mm_features
            if (place := feature.mm_position).length > 0
        ]
        salt = _digest(self.salt).hex() if self.salt else ""
        tag = _native.tag_of_salt(self.salt.encode(errors="surrogatepass"))
        following = self._tokens[length : length + self.lookahead]
        return Prompt(self._tokens[:length], salt, sorted(media), self.adapter, self.weights, tag, following)


def _digest(text: str) -> bytes:
    # JSON may hold half of a surrogate pair.
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
