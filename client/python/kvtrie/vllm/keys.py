"""Gives each section the prompt by which its KV is keyed."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from kvtrie import _native
from kvtrie.vllm.kv_layout import Section
from kvtrie.vllm.messages import Prompt

_DIGEST_WORDS = 8


def keyed(section: Section, prompt: Prompt) -> _native.Prompt:
    """Raises ValueError if the prompt does not fill the section's pages, or lacks the tokens that a draft reads."""
    length = len(prompt.tokens)
    if length % section.tokens or len(prompt.following) < section.lookahead:
        raise ValueError(f"{section.path} cannot be keyed after {length} tokens")
    if section.path == "rows":
        return prompt.native(prompt.tokens, prompt.media)
    if section.path == "draft rows":
        return _shifted(prompt, section.lookahead)
    if section.path == "states":
        return keyed_states(section, prompt, [(length, prompt.trimmed_blocks)])[0]
    return _of_digests(section, prompt, _page_digests(section, prompt))


def keyed_states(section: Section, prompt: Prompt, states: Sequence[tuple[int, int]]) -> list[_native.Prompt]:
    """For states by their rising lengths and trimmed blocks. Each is a prompt of its own, since none needs another."""
    tokens, running, hashed, prompts = memoryview(prompt.tokens + prompt.following), hashlib.sha256(), 0, []
    for length, trimmed_blocks in states:
        end = length + section.lookahead
        running.update(tokens[hashed:end])
        hashed = end
        rest = repr([trimmed_blocks, *(item for item in prompt.media if item[0] < end)]).encode()
        prompts.append(_of_digests(section, prompt, [hashlib.sha256(running.digest() + rest).digest()]))
    return prompts


def _shifted(prompt: Prompt, lookahead: int) -> _native.Prompt:
    """Each row is keyed by the last token that it depends on."""
    tokens = prompt.tokens + prompt.following[:lookahead]
    media = [(max(begin - lookahead, 0), end - lookahead, one) for begin, end, one in prompt.media if end > lookahead]
    skipped = list(tokens[:lookahead]), [item for item in prompt.media if item[0] < lookahead]
    return prompt.native(tokens[lookahead:], media, repr(skipped))


def _page_digests(section: Section, prompt: Prompt) -> Iterable[bytes]:
    """Any byte of a page may depend on any of its tokens, so two prompts share all of a page's rows or none."""
    tokens, size = memoryview(prompt.tokens + prompt.following), section.tokens
    media: dict[int, bytes] = defaultdict(bytes)
    for item in prompt.media:
        media[max(item[0] - section.lookahead, 0) // size] += repr(item).encode()
    for page in range(len(prompt.tokens) // size):
        yield hashlib.sha256(bytes(tokens[page * size : (page + 1) * size + section.lookahead]) + media[page]).digest()


def _of_digests(section: Section, prompt: Prompt, digests: Iterable[bytes]) -> _native.Prompt:
    """Each digest starts a link, and the links after it follow from that one."""
    words = np.frombuffer(b"".join(digests), np.uint32).reshape(-1, _DIGEST_WORDS)
    tokens = np.zeros((len(words), section.rows), np.uint32)
    tokens[:, :_DIGEST_WORDS] = words
    return prompt.native(tokens.ravel(), [])
