"""How many bits of information each token of a prompt carries."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kvtrie.transformers.releases import with_cache

# Each has a logit for the whole vocabulary.
_TOKENS_AT_ONCE = 512


def surprisals_of(log_probs: Sequence[float] | str, tokens: list[int], model: Any, cache: Any) -> list[float]:
    """Empty for "estimate", which the native client makes. `cache` is an empty one."""
    if isinstance(log_probs, str):
        if log_probs not in ("model", "estimate"):
            raise ValueError(f'log_probs must be "model", "estimate" or a number for each token, not {log_probs!r}')
        if log_probs == "estimate":
            return []
        log_probs = _log_probs(model, tokens, cache)
    if len(log_probs) != len(tokens):
        raise ValueError(f"the prompt has {len(tokens)} tokens, but there are {len(log_probs)} log_probs")
    return [-float(value) / math.log(2) for value in log_probs]


@torch.no_grad()
def _log_probs(model: Any, tokens: list[int], cache: Any) -> list[float]:
    """Nothing predicts the first token, so it counts as drawn evenly from the vocabulary."""
    embeddings = model.get_input_embeddings().weight
    ids = torch.tensor(tokens, device=embeddings.device)
    values = [-math.log(len(embeddings))] if tokens else []
    for begin in range(0, len(tokens) - 1, _TOKENS_AT_ONCE):
        piece = ids[begin : begin + _TOKENS_AT_ONCE + 1]
        logits = model(input_ids=piece[None, :-1], **with_cache(cache)).logits[0]
        values += logits.float().log_softmax(-1).gather(1, piece[1:, None].to(logits.device))[:, 0].tolist()
    return values
