"""Reads text files, a piece at a time."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

_SUFFIXES = (".txt", ".jsonl")
_PIECE_CHARACTERS = 1 << 16
_MAX_LINE_CHARACTERS = 1 << 26

_Parsed = TypeVar("_Parsed")


def text_files(path: Path) -> list[Path]:
    if path.is_dir():
        files = sorted(
            file
            for file in path.rglob("*")
            if file.suffix.lower() in _SUFFIXES
            and file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        )
        if not files:
            raise ValueError(f"the folder {path} holds no .txt or .jsonl file")
        return files
    if not path.exists():
        raise ValueError(f"the text {path} does not exist")
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"the text {path} is not a .txt or .jsonl file, or a folder of them")
    return [path]


class Passage(NamedTuple):
    text: str  # A whole record of a .jsonl file, or a piece of a .txt file.
    record: object = None
    line: int = 0  # The record's.


def read_pieces(files: list[Path], tokenizer: Any) -> Iterator[str]:
    """Each document, with long ones cut into pieces."""
    for path in files:
        for text, record, _ in read_passages(path, tokenizer):
            size = _PIECE_CHARACTERS if record else len(text)
            yield from filter(None, (text[start : start + size].strip() for start in range(0, len(text), size)))


def read_passages(path: Path, tokenizer: Any) -> Iterator[Passage]:
    """The tokenizer gives conversations their chat template."""
    if path.suffix.lower() == ".jsonl":
        records = read_records(path, lambda record: (checked_text(_document_of(record, tokenizer)), record))
        yield from (Passage(text, record, line) for line, (text, record) in records)
        return
    with _opened(path) as file:
        while piece := file.read(_PIECE_CHARACTERS):
            yield Passage(piece + file.readline(_PIECE_CHARACTERS))


def read_records(path: Path, parse: Callable[[object], _Parsed]) -> Iterator[tuple[int, _Parsed]]:
    """Each line's number, and what `parse` makes of its JSON. A ValueError from `parse` gets the line's name."""
    with _opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), 1):
            if line.isspace():
                continue
            try:
                if len(line) == _MAX_LINE_CHARACTERS:
                    raise ValueError(f"it is past the limit of {_MAX_LINE_CHARACTERS} characters")
                parsed = parse(json.loads(line))
            except json.JSONDecodeError as error:
                reason = f"it is not JSON ({error.msg}); write one object a line"
                raise ValueError(f"{path}, line {number}: {reason}") from None
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            yield number, parsed


def checked_text(text: str) -> str:
    text.encode()  # JSON can spell half of a surrogate pair, which tokenizers refuse.
    return text


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def field_of(record: object, name: str) -> Any:
    if not isinstance(record, dict):
        return None
    values = [value for key, value in record.items() if key.lower() == name]
    if len(values) > 1:
        raise ValueError(f'it has "{name}" in more than one spelling')
    return values[0] if values else None


def _document_of(record: object, tokenizer: Any) -> str:
    if isinstance(text := field_of(record, "text"), str):
        return text
    if not isinstance(messages := field_of(record, "messages"), list):
        raise ValueError('it needs a "text" string or a "messages" list')
    turns = [_turn(message) for message in messages]
    if not turns or not tokenizer.chat_template:
        return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False))
    except Exception as error:  # A template is the model's own program, and raises what it likes.
        raise ValueError(f"the model's chat template refuses its messages: {error}") from None


def _turn(message: object) -> dict[str, str]:
    role, content, calls = (field_of(message, name) for name in ("role", "content", "tool_calls"))
    if isinstance(content, list):
        content = "".join(text for part in content if isinstance(text := field_of(part, "text"), str))
    if not isinstance(role, str) or not isinstance(content, str | None):
        raise ValueError('each message needs a "role" string, and text as its "content"')
    return {"role": role.lower(), "content": (content or "") + (json.dumps(calls, ensure_ascii=False) if calls else "")}
