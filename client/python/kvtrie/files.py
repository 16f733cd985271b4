"""Where kvtrie keeps what it can make again, and how it writes a file."""

import os
import secrets
import shutil
import stat
from pathlib import Path


def cache_folder(purpose: str) -> Path:
    """A folder that only this user can read or write. Raises OSError if there can be none."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kvtrie"  # noqa: PTH111
    root = Path(os.environ.get("KVTRIE_CACHE_DIR") or usual)
    folder = root / purpose
    root.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    folder.mkdir(stat.S_IRWXU, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user: set KVTRIE_CACHE_DIR to a folder of your own")
    folder.chmod(stat.S_IRWXU)
    if status.st_mode & stat.S_IWOTH:  # Anyone may have planted something.
        shutil.rmtree(folder)
        folder.mkdir(stat.S_IRWXU)
    return folder


def write_whole(path: Path, contents: bytes) -> None:
    """Leaves either the old file or the new one, never a part."""
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        unfinished.write_bytes(contents)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
