"""Lets a model write the text that it is fitted on."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm
from transformers import DynamicCache

from kvtrie.offline.runner import Runner
from kvtrie.offline.windows import WindowShape
from kvtrie.transformers.releases import with_cache

# Left to itself a model writes one kind of text, so each sample starts from one of these.
_OPENINGS = (
    "The history of the city begins",
    "Chapter One\n\nShe had not expected",
    "import os\nimport sys\n\n\ndef",
    "Question: A shop sells 48 apples",
    "user: Can you help me change my order?\nassistant:",
    '{"id": 1042, "name":',
    "Abstract. We study the",
    "Dear team,\n\nFollowing our meeting",
    "#include <stdio.h>\n\nint",
    "Installation\n\nTo get started,",
    "Officials said on Tuesday that",
    "1. Terms of this agreement.",
    "| Year | Revenue | Cost |\n",
    "Theorem. Let n be",
    "How to cook",
    "El gobierno anunció que",
)
_LIKELIEST = 50
_CACHE_BYTES = 1 << 30


def sample_documents(runner: Runner, tokenizer: Any, shape: WindowShape, tokens: int) -> Iterator[list[int]]:
    """At least `tokens` tokens, as documents of half a window each."""
    length = math.ceil(shape.tokens / 2)
    documents = math.ceil(tokens / length)
    largest_batch = max(1, _CACHE_BYTES // (length * runner.layout.width * runner.layout.dtype.itemsize))
    batches = math.ceil(documents / largest_batch)
    openings = itertools.cycle(tokenizer(opening).input_ids for opening in _OPENINGS)
    with tqdm(total=batches * (length - 1), desc="Sampling text", unit="step") as progress:
        for _ in range(batches):
            batch = list(itertools.islice(openings, math.ceil(documents / batches)))
            yield from _continue(runner.model, batch, length, tokenizer.eos_token_id, progress)


@torch.no_grad()
def _continue(model: Any, openings: list[list[int]], length: int, end: int | None, progress: Any) -> list[list[int]]:
    """Openings are fed a token a step, so that ones of different lengths need no padding."""
    samples = [list(opening[:length]) for opening in openings]
    cache = DynamicCache(config=model.config)
    for position in range(length - 1):
        tokens = torch.tensor([[sample[position]] for sample in samples], device=model.device)
        logits = model(input_ids=tokens, **with_cache(cache)).logits[:, -1].float()
        if end is not None:
            logits[:, end] = -math.inf
        likeliest = logits.topk(min(_LIKELIEST, logits.shape[-1]))
        drawn = likeliest.indices.gather(1, torch.multinomial(likeliest.values.softmax(-1), 1))
        for sample, token in zip(samples, drawn.flatten().tolist(), strict=True):
            if len(sample) == position + 1:
                sample.append(token)
        progress.update()
    return samples
