"""Chooses the documents to score, and the text on which baselines are fitted."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtrie.offline.text import field_of, read_passages, read_pieces, text_files
from kvtrie.offline.windows import WindowShape, cut_windows, draw_split, tokenise

# A text is taken for a scored one if this share of it, or of a window, recurs there in runs of this length.
_SHARED_SHARE = 0.25
_SHARED_RUN = 32


@dataclass(frozen=True)
class Document:
    domain: str
    tokens: list[int]  # One window.


def read_documents(text: Path, tokenizer: Any, shape: WindowShape, count: int) -> list[Document]:
    """Up to `count` windows in the order of the text, taken from each domain in turn.

    A document's first window comes before its later ones. Documents shorter than a window are joined.
    """
    found: dict[str, list[tuple[int, int, list[int]]]] = {}  # The place in its document and in the text, and a window.
    short: dict[str, list[int]] = defaultdict(list)
    places = itertools.count()
    for domain, piece in _labelled_pieces(text, tokenizer):
        full = sum(not later for later, _, _ in found[domain]) >= count if domain in found else len(found) >= count
        if full:
            continue
        (tokens,) = tokenise([piece], tokenizer)
        windows = list(itertools.islice(cut_windows([tokens], tokenizer, shape), count))
        if not windows:
            short[domain] += tokens
            if windows := list(cut_windows([short[domain]], tokenizer, shape)):
                del short[domain]
        for later, window in enumerate(windows):
            found.setdefault(domain, []).append((later, next(places), window))
    if not found:
        raise ValueError(f"too little text to score: no file or domain of {text} reaches {shape.tokens:,} tokens")
    ranked = sorted(
        (turn, place, domain, window)
        for domain, windows in found.items()
        for turn, (_, place, window) in enumerate(sorted(windows))
    )
    return [Document(domain, window) for _, _, domain, window in sorted(ranked[:count], key=lambda entry: entry[1])]


def read_long_documents(text: Path, tokenizer: Any, shape: WindowShape, count: int) -> list[Document]:
    """The starts of the first `count` documents that fill a window by themselves."""
    windows = (
        Document(domain, window)
        for domain, piece in _labelled_pieces(text, tokenizer)
        if len(piece) >= shape.tokens // 2  # Tokenising is slow, and few tokens are shorter than half a character.
        for window in itertools.islice(cut_windows(tokenise([piece], tokenizer), tokenizer, shape), 1)
    )
    return list(itertools.islice(windows, count))


def _labelled_pieces(text: Path, tokenizer: Any) -> Iterator[tuple[str, str]]:
    for path in text_files(text):
        name = path.relative_to(text).as_posix() if text.is_dir() else path.name
        for passage in read_passages(path, tokenizer):
            try:
                domain = field_of(passage.record, "domain")
                if not isinstance(domain, str | int | None):
                    raise ValueError('its "domain" must be a string')
            except ValueError as error:
                raise ValueError(f"{path}, line {passage.line}: {error}") from None
            if piece := passage.text.strip():
                yield ("" if domain is None else str(domain).strip()) or name, piece


def read_fitting_windows(
    text: Path, tokenizer: Any, shape: WindowShape, tokens: int, scored: Sequence[Document]
) -> list[list[int]]:
    """Windows drawn evenly from `text`, without any document that is also scored."""
    runs = {run for document in scored for run in _runs(document.tokens)}

    def unscored(document: list[int]) -> bool:
        shared = sum(run in runs for run in _runs(document))
        return shared <= _SHARED_SHARE * min(len(document), shape.tokens)

    documents = filter(unscored, tokenise(read_pieces(text_files(text), tokenizer), tokenizer))
    try:
        split = draw_split(cut_windows(documents, tokenizer, shape), shape, tokens)
    except ValueError as error:
        raise ValueError(f"--baseline-text, less any scored documents: {error}") from None
    return split.fitting + split.held_out


def _runs(tokens: list[int]) -> Iterator[tuple[int, ...]]:
    return (tuple(tokens[start : start + _SHARED_RUN]) for start in range(len(tokens) - _SHARED_RUN + 1))
