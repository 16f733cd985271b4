"""Keeps the finished stages of a long command, so that it resumes after an interruption."""

import contextlib
import json
import secrets
import zlib
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from kvtrie.files import cache_folder, write_whole
from kvtrie.offline.fingerprint import fingerprint

Tensors = dict[str, torch.Tensor]


class Stage:
    """One saved result, of JSON or of tensors. A missing or damaged one reads as None."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read_json(self) -> Any:
        with contextlib.suppress(OSError, ValueError):
            checksum, text = self.path.read_bytes().split(b"\n", 1)
            if int(checksum) == zlib.crc32(text):
                return json.loads(text)
        return None

    def write_json(self, value: Any) -> None:
        text = json.dumps(value).encode()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(self.path, b"%d\n%b" % (zlib.crc32(text), text))

    def read_tensors(self) -> Tensors | None:
        with contextlib.suppress(OSError, SafetensorError), safe_open(self.path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is not a mapping.
            if file.metadata() == _checksums(tensors):
                return tensors
        return None

    def write_tensors(self, tensors: Tensors) -> None:
        # safetensors refuses tensors that share memory, as views may.
        storages = [tensor.untyped_storage().data_ptr() for tensor in tensors.values()]
        plain = {
            name: tensor.detach().to("cpu", copy=storages.count(storage) > 1).contiguous()
            for (name, tensor), storage in zip(tensors.items(), storages, strict=True)
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.path.with_name(f".{self.path.name}.{secrets.token_hex(4)}")
        try:
            save_file(plain, unfinished, _checksums(plain))
            unfinished.replace(self.path)
        except SafetensorError as error:
            raise OSError(f"cannot save work in {self.path.parent}: {error}") from None
        finally:
            unfinished.unlink(missing_ok=True)

    def json(self, compute: Callable[[], Any]) -> Any:
        if (value := self.read_json()) is None:
            self.write_json(value := compute())
        return value

    def tensors(self, compute: Callable[[], Tensors]) -> Tensors:
        """Saved tensors come back on the CPU."""
        if (tensors := self.read_tensors()) is None:
            self.write_tensors(tensors := compute())
        return tensors


class Work:
    """A `with` block that ends without an exception removes the stages that it named, unless `keep` is set."""

    def __init__(self, command: str, *inputs: Any, keep: bool = False) -> None:
        self.folder = cache_folder("work") / f"{command}-{fingerprint(*inputs)}"
        self._keep = keep
        self._named: set[Path] = set()

    def stage(self, name: str, *inputs: Any) -> Stage:
        """`inputs` are what the stage depends on, beyond those of the whole work."""
        path = self.folder / f"{name}-{fingerprint(*inputs)}"
        self._named.add(path)
        return Stage(path)

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"cannot make a work folder ({error}): set KVTRIE_CACHE_DIR to a writable one") from None
        return self

    def __exit__(self, failure: type[BaseException] | None, _: BaseException | None, __: TracebackType | None) -> None:
        if failure is None and not self._keep:
            for path in self._named:
                for file in (path, *self.folder.glob(f".{path.name}.*")):  # A killed run leaves its unfinished file.
                    file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Only an empty folder goes.
            self.folder.rmdir()


def _checksums(tensors: Tensors) -> dict[str, str]:
    described = {
        name: (str(tensor.dtype), tensor.shape, zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data))
        for name, tensor in tensors.items()
    }
    return {"checksum": fingerprint(described)}
