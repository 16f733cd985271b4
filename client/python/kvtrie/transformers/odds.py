"""A model's next-token distributions, computed so that other machines and other batch sizes get nearly the same."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from kvtrie import _native
from kvtrie.transformers import caches
from kvtrie.transformers.layout import Layout
from kvtrie.transformers.releases import with_cache

# As [token, ID_BITS]: what the native codec keeps of each token's distribution.
Odds = NDArray[np.float32]

# The most logits that one pass holds, which is 512 MiB.
MAX_LOGITS = 1 << 27

_HALF_TYPES = (torch.bfloat16, torch.float16)

# These read a part of a tensor at most, so it is enough to widen what they give.
_READS_A_PART = ("embedding", "__getitem__")


def unknown_odds(tokens: int) -> Odds:
    """Under these a writer packs the ids, and a reader accepts only packed ones."""
    return np.full((tokens, _native.ID_BITS), np.nan, np.float32)


def _widened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _HALF_TYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF_TYPES else value


class _InFloat32(TorchFunctionMode):
    """Runs a 16-bit model in float32 on this thread alone, with a copy of only the weight that is in use."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return func(*args, **kwargs)
        if name in _READS_A_PART:
            return _widened(func(*args, **kwargs))
        return func(*_widened(args), **{key: _widened(value) for key, value in kwargs.items()})


class Predictor:
    """In 16 bits, a change of batch size alone moves the logits by far more than the codec tolerates."""

    def __init__(self, model: Any, layout: Layout) -> None:
        if model.get_output_embeddings() is None:
            raise ValueError(
                "the codec tokens needs the model's output layer: load it as a causal LM, or use token_ids"
            )
        if getattr(model, "is_quantized", False):
            raise ValueError("the logits of a quantised model are too unsteady for the codec tokens: use token_ids")
        self._model = model
        self._layout = replace(layout, float8=None)
        self._vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self._pass_tokens = max(1, MAX_LOGITS // self._vocabulary)
        self._widens = any(parameter.dtype in _HALF_TYPES for parameter in model.parameters())
        self._keeps_own_kv = not self._widens and layout.float8 is None

    def predict(self, tokens: list[int]) -> tuple[Odds, Any]:
        """The odds, and the cache of a prefill if that was the same pass, or else None."""
        odds, cache, before = unknown_odds(len(tokens)), self._new_cache(), self._uniform()
        try:
            if torch.get_float32_matmul_precision() != "highest":
                raise RuntimeError("torch.set_float32_matmul_precision has made float32 coarser")
            for begin in range(0, len(tokens), self._pass_tokens):
                piece = tokens[begin : begin + self._pass_tokens]
                logits = self._logits(piece, cache)
                _native.fill_odds(before[None], piece[:1], odds[begin : begin + 1])
                _native.fill_odds(logits[:-1], piece[1:], odds[begin + 1 : begin + len(piece)])
                before = logits[-1].copy()
                del logits
        except (RuntimeError, MemoryError) as error:
            logging.getLogger("kvtrie").warning("the model gave no distributions, so only packed ids serve: %s", error)
            return odds, None
        return odds, cache if self._keeps_own_kv and len(tokens) <= self._pass_tokens else None

    def stepper(self) -> Callable[[Sequence[int]], NDArray[np.float32]]:
        """A function that takes a sequence in pieces, and gives the logits of the token after each."""
        cache = self._new_cache()

        def next_logits(more: Sequence[int]) -> NDArray[np.float32]:
            logits = self._uniform()
            for begin in range(0, len(more), self._pass_tokens):
                logits = self._logits(more[begin : begin + self._pass_tokens], cache)[-1].copy()
            return logits

        return next_logits

    def _uniform(self) -> NDArray[np.float32]:
        """Nothing predicts a sequence's first token."""
        return np.zeros(self._vocabulary, np.float32)

    def _new_cache(self) -> Any:
        return caches.cache_of(self._model.config, self._layout, [], 0)

    def _logits(self, tokens: Sequence[int], cache: Any) -> NDArray[np.float32]:
        with feeding(self._model, tokens) as ids, _InFloat32() if self._widens else nullcontext():
            logits = self._model(input_ids=ids, **with_cache(cache)).logits
        return logits[0].float().cpu().contiguous().numpy()  # type: ignore[no-any-return]


@contextmanager
def feeding(model: Any, tokens: Sequence[int]) -> Iterator[torch.Tensor]:
    """The tokens as a batch, for a pass that the caller's gradients and autocast do not reach."""
    with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
        yield torch.tensor([tokens], device=model.device)
