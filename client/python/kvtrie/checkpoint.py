"""Names weights by the contents of their files, wherever those lie."""

import contextlib
import fcntl
import hashlib
import logging
import random
import re
import stat
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvtrie.files import cache_folder

# Settings that leave the KV as it is. The dtype is keyed as the model really has it.
IGNORED_SETTINGS = frozenset(
    {"architectures", "dtype", "id2label", "label2id", "return_dict", "transformers_version", "use_cache"}
    | {"bos_token_id", "eos_token_id", "pad_token_id", "output_attentions", "output_hidden_states"}
)

_READERS = 4
_LOGGED_BYTES = 1 << 30


def weight_files(
    name: str,
    revision: str | None = None,
    cache: str | None = None,
    marker: str = "config.json",
    pattern: str = "*.safetensors",
) -> list[Path]:
    """The weights' files in a folder, or those beside the `marker` of a model in a Hugging Face cache."""
    if name and Path(name).is_dir():
        return list(Path(name).glob(pattern))
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # Not the name of a repository either.
        if isinstance(config := try_to_load_from_cache(name, marker, cache, revision), str):
            return list(Path(config).parent.glob(pattern))
    return []


def files_digest(files: Iterable[Path]) -> str:
    """It depends on neither their names nor their order. The processes of a host read each file once between them."""
    files = list(files)
    random.SystemRandom().shuffle(files)  # Ranks that start together then begin at different files.
    with ThreadPoolExecutor(_READERS, "kvtrie-digest") as readers:
        return hashlib.sha256(b"".join(sorted(readers.map(_file_digest, files)))).hexdigest()


def stamp(path: Path) -> str:
    """Changes whenever the file does."""
    status = path.stat()
    return f"{path.resolve()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def has_changed(path: Path, since_ns: int) -> bool:
    """Whether the path may have led to other bytes at that time. A download that ended later does not count."""
    if _is_download(path):
        return False
    times = [path.stat().st_ctime_ns, path.lstat().st_ctime_ns]
    for status in map(Path.lstat, path.absolute().parents):
        # A new entry sets both of a folder's times, and a move only one.
        if stat.S_ISLNK(status.st_mode) or status.st_ctime_ns > status.st_mtime_ns:
            times.append(status.st_ctime_ns)
    return max(times) > since_ns


def are_unchanged(files: Iterable[Path], began_ns: int) -> bool:
    """For files that an engine has read since it began, and whose digest was taken after that. It logs if not."""
    if changed := next((file for file in files if has_changed(file, began_ns)), None):
        logging.getLogger("kvtrie").warning(
            "%s may have changed since the engine started, so it shares no KV with others until it restarts", changed
        )
    return changed is None


def _is_download(path: Path) -> bool:
    """Whether this is a link of a Hugging Face cache, to a file that nothing has written since the link was made."""
    return (
        path.is_symlink()
        and path.readlink().parent.name == "blobs"
        and path.stat().st_mtime_ns <= path.lstat().st_mtime_ns
    )


def _file_digest(path: Path) -> bytes:
    if _is_download(path) and re.fullmatch("[0-9a-f]{64}", name := path.readlink().name):
        return bytes.fromhex(name)  # The Hub names a large file by its SHA-256.
    name = hashlib.sha256(stamp(path).encode()).hexdigest()
    # A read-only home costs only time.
    with contextlib.suppress(OSError), (cache_folder("digests") / name).open("a+b") as memo:
        fcntl.flock(memo, fcntl.LOCK_EX)
        memo.seek(0)
        if len(digest := memo.read()) != hashlib.sha256().digest_size:
            digest = _read_digest(path)
            memo.truncate(0)
            memo.write(digest)
        return digest
    return _read_digest(path)


def _read_digest(path: Path) -> bytes:
    if path.stat().st_size >= _LOGGED_BYTES:
        logging.getLogger("kvtrie").warning("kvtrie reads %s to name the model, once on this host", path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
