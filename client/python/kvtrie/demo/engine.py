"""What the prefill and the decode process do. Each public function runs in a process of its own."""

import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.utils import logging as transformers_logging

from kvtrie import _native
from kvtrie.transformers import Store, connect
from kvtrie.transformers.releases import with_cache

_ANSWER_TOKENS = 40
_NEW_TOKENS = 64


@dataclass(frozen=True)
class Job:
    address: str
    model: str
    dtype: str
    quality: str
    document: str
    questions: list[str]


@dataclass(frozen=True)
class Prefilled:
    tokens: int
    already_stored: int
    bytes: int
    bf16_bytes: int  # Of the tokens that were not stored already.
    put_seconds: float


@dataclass(frozen=True)
class Answer:
    text: str
    first_token_seconds: float


@dataclass(frozen=True)
class Decoded:
    hit_tokens: int
    cached: Answer
    uncached: Answer


def fastest_dtype() -> str:
    """bfloat16 is several times faster than float32 on some CPUs, and ten times slower on others."""

    def seconds(dtype: str) -> float:
        matrix = torch.ones(512, 512, dtype=getattr(torch, dtype))
        times = []
        for _ in range(4):
            start = time.perf_counter()
            torch.nn.functional.linear(matrix, matrix)
            times.append(time.perf_counter() - start)
        return min(times)

    return min(("bfloat16", "float32"), key=seconds)


@torch.no_grad()
def prefill(job: Job, profile: Path | None) -> list[Prefilled]:
    """Computes and stores each prompt but its last token, which the decoder needs to start from."""
    model, _, prompts = _load(job)
    store = connect(job.address, model, quality=job.quality, profile=profile)
    return [_prefill(model, store, prompt) for prompt in prompts]


@torch.no_grad()
def keep_going(job: Job, profile: Path | None, metrics_listen: str | None) -> None:
    """Traffic for a dashboard, without end: prompts that share a random part of their start with the document's."""
    model, _, (prompt, *_) = _load(job)
    store = connect(job.address, model, quality=job.quality, profile=profile, metrics_listen=metrics_listen)
    while True:
        shared, quoted = random.randrange(len(prompt)), random.randrange(len(prompt) - 1)
        _prefill(model, store, prompt[:shared] + prompt[quoted:][: min(_NEW_TOKENS, len(prompt) - shared + 1)])
        time.sleep(1)


@torch.no_grad()
def decode(job: Job) -> list[Decoded]:
    model, tokenizer, prompts = _load(job)
    store = connect(job.address, model, quality=job.quality)
    _answer(
        model, tokenizer, prompts[0][: 2 * _native.RECOMPUTED_TOKENS], store, 1
    )  # Fetches the profile, which a server does once.
    results = []
    for prompt in prompts:
        hit_tokens, cached = _answer(model, tokenizer, prompt, store, _ANSWER_TOKENS)
        results.append(Decoded(hit_tokens, cached, _answer(model, tokenizer, prompt, None, _ANSWER_TOKENS)[1]))
    return results


def _prefill(model: Any, store: Store, prompt: list[int]) -> Prefilled:
    tokens = prompt[:-1]
    hit = store.get(tokens)
    if hit.tokens < len(tokens):
        model.base_model(input_ids=torch.tensor([tokens[hit.tokens :]]), **with_cache(hit.cache))
    start = time.perf_counter()
    sent = store.put(tokens, hit.cache)
    seconds = time.perf_counter() - start
    values = sum(plane[:, :, hit.tokens :].numel() for x in hit.cache.layers for plane in (x.keys, x.values))
    return Prefilled(len(prompt), hit.tokens, sent.bytes, 2 * values, seconds)


def _load(job: Job) -> tuple[Any, Any, list[list[int]]]:
    transformers_logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=getattr(torch, job.dtype)).eval()
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    prompts = [_prompt(tokenizer, f"{job.document}\n\n{question}") for question in job.questions]
    needed, positions = max(map(len, prompts)) + _ANSWER_TOKENS, getattr(model.config, "max_position_embeddings", None)
    if positions and needed > positions:
        raise ValueError(
            f"prompt and answer need {needed} tokens, and {job.model} takes {positions}: pass a shorter --prompt"
        )
    return model, tokenizer, prompts


def _prompt(tokenizer: Any, text: str) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer(f"{text}\n", verbose=False).input_ids)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
    )
    return list(tokenizer(chat, add_special_tokens=False, verbose=False).input_ids)


def _answer(model: Any, tokenizer: Any, prompt: list[int], store: Store | None, length: int) -> tuple[int, Answer]:
    """Decodes greedily, and returns the length of the hit too. The time covers the fetch."""
    start = time.perf_counter()
    cache = store.get(prompt[:-1]).cache if store else DynamicCache(config=model.config)
    hit_tokens = cache.get_seq_length()
    pending, answer, times = prompt[hit_tokens:], list[int](), []
    while len(answer) < length and tokenizer.eos_token_id not in answer:
        logits = model(input_ids=torch.tensor([pending]), **with_cache(cache), logits_to_keep=1).logits
        pending = [int(logits[0, -1].argmax())]
        answer += pending
        times.append(time.perf_counter() - start)
    return hit_tokens, Answer(tokenizer.decode(answer, skip_special_tokens=True).strip(), times[0])
