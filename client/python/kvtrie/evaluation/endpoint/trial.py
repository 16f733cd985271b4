"""Scores one prompt: the server continues it from loaded KV, and then reads that continuation with no cache at all."""

import math
import secrets
import statistics
import time
from dataclasses import dataclass
from typing import Any

from kvtrie import _native
from kvtrie.evaluation.endpoint.divergence import LISTED, Prediction, divergence
from kvtrie.evaluation.endpoint.server import Server

_ATTEMPTS = 3  # A server that has just started may still be connecting, or fetching its profile.
_PAUSE_SECONDS = 1.0
_OFF = {"kvtrie": "off"}
# Tokens must be drawn from the model's own distribution, whatever defaults its checkpoint has.
_PLAIN_SAMPLING = {
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "ignore_eos": True,
}


@dataclass(frozen=True)
class Score:
    quality: str
    loaded_tokens: int
    kl: float
    top1: float
    noise_kl: float  # These two are for a continuation that loaded nothing.
    noise_top1: float


@dataclass(frozen=True)
class _Continuation:
    tokens: list[int]
    predictions: list[Prediction]
    params: dict[str, Any]


class Trial:
    def __init__(self, server: Server, prompt: list[int], continuation: int, seed: int) -> None:
        self._server = server
        self._prompt = prompt
        self._continuation = continuation
        self._seed = seed
        self._references: dict[tuple[int, ...], list[Prediction]] = {}

    def score(self) -> Score:
        """Raises ValueError unless the scored predictions really came from loaded KV."""
        loaded = self._continue_from_cluster()
        computed = self._continue(_fresh_salt(), _OFF)
        params = loaded.params
        return Score(
            str(params["kvtrie_quality"]),
            params["kvtrie_loaded_tokens"],
            *self._compare(loaded),
            *self._compare(computed),
        )

    def _continue_from_cluster(self) -> _Continuation:
        for attempt in range(_ATTEMPTS):
            time.sleep(_PAUSE_SECONDS * attempt)
            salt = _fresh_salt()
            _, hand_off = self._complete(self._prompt, salt, {"do_remote_decode": True}, max_tokens=1, temperature=0)
            stored = hand_off.get("kvtrie_tokens") or 0
            if 2 * stored < len(self._prompt):
                trouble = f"stored {stored:,} of a prompt's {len(self._prompt):,} tokens"
                continue
            continuation = self._continue(salt, hand_off | {"do_remote_prefill": True, "kvtrie": "measure"})
            loaded = continuation.params["kvtrie_loaded_tokens"]
            # vLLM always computes the last token, and after a lossy hit some more.
            is_exact = continuation.params["kvtrie_quality"] == "exact"
            if loaded >= min(stored - 1, stored if is_exact else max(_native.loadable_tokens(len(self._prompt)), 1)):
                return continuation
            trouble = f"loaded {loaded:,} of the {stored:,} tokens that it was given to store"
        raise ValueError(
            f"nothing can be scored: {self._server.url} {trouble}, in the last of {_ATTEMPTS} attempts. It must "
            "reach its cluster, with kv_role kv_both and mode on; its log may say more"
        )

    def _continue(self, salt: str, params: dict[str, Any]) -> _Continuation:
        choice, reported = self._complete(
            self._prompt,
            salt,
            params,
            max_tokens=self._continuation,
            logprobs=LISTED,
            return_tokens_as_token_ids=True,
            seed=self._seed,
            **_PLAIN_SAMPLING,
        )
        listed = choice["logprobs"]
        predictions = [_prediction(position) for position in listed["top_logprobs"]]
        return _Continuation([_token_id(token) for token in listed["tokens"]], predictions, reported)

    def _compare(self, continuation: _Continuation) -> tuple[float, float]:
        """The mean KL from the reference, and how often the likeliest token is the reference's."""
        tokens = continuation.tokens
        cases = list(zip(self._reference(tokens), continuation.predictions, tokens, strict=True))
        # bfloat16 logits often tie.
        agreed = [ours.get(max(theirs, key=theirs.__getitem__)) == max(ours.values()) for ours, theirs, _ in cases]
        return statistics.fmean(divergence(*case) for case in cases), statistics.fmean(agreed)

    def _reference(self, tokens: list[int]) -> list[Prediction]:
        if (key := tuple(tokens)) not in self._references:
            choice, _ = self._complete(
                self._prompt + tokens, _fresh_salt(), _OFF, max_tokens=1, temperature=0, prompt_logprobs=LISTED
            )
            self._references[key] = [
                _prediction({token: entry["logprob"] for token, entry in position.items()})
                for position in choice["prompt_logprobs"][len(self._prompt) :]
            ]
        return self._references[key]

    def _complete(
        self, prompt: list[int], salt: str, params: dict[str, Any], **more: Any
    ) -> tuple[Any, dict[str, Any]]:
        reply = self._server.post("/v1/completions", prompt=prompt, cache_salt=salt, kv_transfer_params=params, **more)
        reported = reply.get("kv_transfer_params") or {}
        if "kvtrie_quality" not in reported:
            raise ValueError(
                f"{self._server.url} does not run kvtrie's connector: its reply has no kvtrie_quality. "
                "Start vLLM with --kv-transfer-config"
            )
        if params == _OFF and reported["kvtrie_loaded_tokens"]:
            raise ValueError(f"{self._server.url} loaded KV for a request that opted out, so there is no reference")
        return reply["choices"][0], reported


def _fresh_salt() -> str:
    return f"kvtrie-evaluate-{secrets.token_hex(16)}"


def _token_id(name: str) -> int:
    return int(name.removeprefix("token_id:"))


def _prediction(listed: dict[str, float]) -> Prediction:
    if not all(value <= 1e-3 for value in listed.values()) or sum(map(math.exp, listed.values())) > 1.01:
        raise ValueError("the server does not report log-probabilities: start it with --logprobs-mode raw_logprobs")
    return {_token_id(name): value for name, value in listed.items()}
