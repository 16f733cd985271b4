"""Where kvtrie keeps what it can make again, and how it writes a file."""

import os
import secrets
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("KVTRIE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kvtrie"  # noqa: PTH111


def write_whole(path: Path, contents: bytes) -> None:
    """Leaves either the old file or the new one, never a part."""
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        unfinished.write_bytes(contents)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
