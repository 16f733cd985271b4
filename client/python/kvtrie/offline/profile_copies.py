"""Profiles that are made from another at start-up. Every process makes the same bytes, so frames name one profile."""

import hashlib
import json
from pathlib import Path

from kvtrie.files import cache_folder, write_whole

_SIZE_BYTES = 8


def save_copy(contents: bytes, metadata: dict[str, str]) -> Path:
    """Of a safetensors file, with other metadata. The library would write that in another order on each run."""
    end = _SIZE_BYTES + int.from_bytes(contents[:_SIZE_BYTES], "little")
    header = json.dumps(json.loads(contents[_SIZE_BYTES:end]) | {"__metadata__": metadata}, sort_keys=True).encode()
    header += b" " * (-len(header) % _SIZE_BYTES)
    copy = b"".join([len(header).to_bytes(_SIZE_BYTES, "little"), header, memoryview(contents)[end:]])
    try:
        path = cache_folder("profile-copies") / f"{hashlib.sha256(copy).hexdigest()}.kvprofile"
        write_whole(path, copy)
    except OSError as error:
        raise ValueError(f"this model needs a copy of its profile, so set KVTRIE_CACHE_DIR: {error}") from None
    return path
