import random
import re
import time

import torch
from kvtrie._native import RECOMPUTED_TOKENS
from transformers import DynamicCache, LlamaConfig

from kvtrie.transformers.releases import with_cache

WORDS = [f"w{index}" for index in range(300)]


def tiny_config(config_class=LlamaConfig, **changes):
    sizes = {
        "vocab_size": len(WORDS),
        "hidden_size": 96,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 768,
        "initializer_range": 0.08,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    return config_class(**sizes | changes)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(len(WORDS)), k=length)


@torch.no_grad()
def prefill(model, tokens, cache=None):
    """Extends `cache`, or a new one, to all of `tokens`."""
    cache = DynamicCache(config=model.config) if cache is None else cache
    ids = torch.tensor([tokens[cache.get_seq_length() :]], device=model.device)
    model.base_model(input_ids=ids, **with_cache(cache))
    return cache


def get_whole(store, tokens, **options):
    """For a prompt that goes on so far past these tokens that a lossy hit leaves none of them to the model."""
    return store.get([*tokens, *[3] * RECOMPUTED_TOKENS], **options)


def values(cache, tokens=None):
    """All keys and values as [token, value], in their own dtype."""
    planes = [plane[0, :, :tokens].transpose(0, 1).flatten(1) for x in cache.layers for plane in (x.keys, x.values)]
    return torch.cat(planes, dim=1)


def same_bits(one, other):
    return one.dtype == other.dtype and torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def relative_error(decoded, original):
    return float((decoded.float() - original.float()).norm() / original.float().norm())


def series(exposition, name):
    return float(re.search(rf"^{re.escape(name)} (\S+)$", exposition, re.MULTILINE)[1])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
