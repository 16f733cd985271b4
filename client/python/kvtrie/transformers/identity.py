"""Names a model by what it holds, not by what it is called."""

import contextlib
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from kvtrie.files import cache_folder, write_whole

# How much of a checkpoint is compared with the loaded model. A larger one is compared at evenly spaced rows.
_COMPARED_BYTES = 1 << 30

# Settings that leave the KV as it is. The dtype and RoPE tables are keyed as the model really has them.
_IGNORED_SETTINGS = frozenset(
    {"architectures", "dtype", "id2label", "label2id", "return_dict", "transformers_version", "use_cache"}
    | {"bos_token_id", "eos_token_id", "pad_token_id", "output_attentions", "output_hidden_states"}
)


def checkpoint_digest(model: Any) -> str:
    """The digest of the model's weight files, or of its parameters where it has no files or differs from them."""
    files = _weight_files(model.config.name_or_path)
    digest = hashlib.sha256()
    if files and _loaded_from(model, files):
        for file_digest in sorted(map(_file_digest, files)):
            digest.update(bytes.fromhex(file_digest))
    else:
        for name, parameter in model.base_model.named_parameters():
            digest.update(f"{name}{list(parameter.shape)}".encode())
            digest.update(parameter.detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()


def settings(model: Any) -> str:
    """The configuration as loaded, which holds overrides and any quantisation."""
    values = {
        name: value
        for name, value in model.config.to_dict().items()
        if not name.startswith("_") and name not in _IGNORED_SETTINGS
    }
    return json.dumps(values, sort_keys=True, default=str)


class WeightWatch:
    """Notices in-place updates and casts of a model's parameters, as far as PyTorch records them."""

    def __init__(self, model: Any) -> None:
        self._parameters = list(model.parameters())
        self._first = self._state()

    def changed(self) -> bool:
        return self._state() != self._first

    def _state(self) -> list[tuple[int, torch.dtype]]:
        return [
            (0 if parameter.is_inference() else parameter._version, parameter.dtype) for parameter in self._parameters
        ]


def _weight_files(name: str) -> list[Path]:
    if name and Path(name).is_dir():
        return list(Path(name).glob("*.safetensors"))
    with contextlib.suppress(ValueError):  # Not the name of a repository either.
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return list(Path(config).parent.glob("*.safetensors"))
    return []


def _loaded_from(model: Any, files: list[Path]) -> bool:
    """Catches a model that was changed after loading, and a folder or a name that has since moved on."""
    parameters = dict(model.base_model.named_parameters()) | dict(model.named_parameters())
    stride = math.ceil(sum(file.stat().st_size for file in files) / _COMPARED_BYTES)
    compared = 0
    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118 - it is not a mapping.
                    loaded = parameters.get(name, parameters.get(name.removeprefix(f"{model.base_model_prefix}.")))
                    if loaded is None or loaded.is_meta or not loaded.is_floating_point() or loaded.element_size() < 2:
                        continue  # Renamed, offloaded or quantised at load.
                    stored = tensors.get_tensor(name)
                    if stored.shape != loaded.shape:
                        continue
                    rows, loaded_rows = (torch.atleast_1d(x)[::stride] for x in (stored, loaded.detach()))
                    if not torch.equal(rows.to(loaded.dtype), loaded_rows.cpu()):
                        return False
                    compared += 1
        except SafetensorError:
            return False
    return compared > 0


def _file_digest(path: Path) -> str:
    status = path.stat()
    stamp = f"{path.resolve()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    remembered = cache_folder() / "digests" / hashlib.sha256(stamp.encode()).hexdigest()
    with contextlib.suppress(OSError):
        if len(known := remembered.read_bytes()) == hashlib.sha256().digest_size:
            return known.hex()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    with contextlib.suppress(OSError):  # A read-only home costs only time.
        remembered.parent.mkdir(parents=True, exist_ok=True)
        write_whole(remembered, digest.digest())
    return digest.hexdigest()
