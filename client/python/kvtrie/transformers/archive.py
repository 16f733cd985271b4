"""Prompts as bytes, for a reader who has the model but neither the tokens nor a node."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvtrie import _native
from kvtrie.transformers import adapters, identity, positions
from kvtrie.transformers.layout import probe
from kvtrie.transformers.odds import Predictor
from kvtrie.transformers.replay import CODECS, Replayer
from kvtrie.transformers.store import checked_tokens


@dataclass(frozen=True)
class Restored:
    token_ids: list[int]  # All that was archived, or the blocks of it that agree with their links.
    cache: Any  # Of a prefill of exactly those.
    reason: str  # "ok", "damaged" or "incompatible".


class Archiver:
    """`codec` is the one that it writes, "tokens" or "token_ids". It reads both."""

    def __init__(self, model: Any, codec: str = "tokens") -> None:
        if codec not in CODECS:
            raise ValueError(f"an archive's codec is tokens or token_ids, not {codec!r}")
        self._model = model = adapters.unwrapped(model)
        positions.guard_offsets(model)
        self._layout = probe(model)
        self._replayer = Replayer(model, self._layout, codec)
        self._vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self._placeholders = identity.media_placeholders(model.config)
        self._checkpoint = identity.leading_digest(identity.checkpoint_digest(model))

    def pack(self, token_ids: Sequence[int]) -> bytes:
        tokens = checked_tokens(token_ids, self._vocabulary)
        if not self._placeholders.isdisjoint(tokens):
            raise ValueError("a token stands for an image or a sound, which an archive cannot hold")
        return _native.write_archive(self._checkpoint, tokens, self._replayer.predict(tokens)[0])

    def unpack(self, archive: bytes) -> Restored:
        """It takes one step of the model for each token that is not packed, and then a prefill."""
        if not isinstance(archive, bytes | bytearray | memoryview):
            raise TypeError(f"the archive must be bytes, not {type(archive).__name__}")
        stepper = None

        def next_logits(more: Sequence[int]) -> Any:
            nonlocal stepper  # Made late, since packed ids serve models that can give no distributions.
            stepper = stepper or Predictor(self._model, self._layout).stepper()
            return stepper(more)

        read = _native.read_archive(bytes(archive), self._checkpoint, self._vocabulary, next_logits)
        tokens, stepper = read.ids, None
        if read.reason != "ok":
            logging.getLogger("kvtrie").warning("only %d tokens were restored: %s", len(tokens), read.message)
        return Restored(tokens, self._replayer.prefill(tokens), read.reason)
