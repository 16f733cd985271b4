"""Names a model by what it holds, not by what it is called."""

import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from kvtrie.checkpoint import IGNORED_SETTINGS, files_digest, weight_files
from kvtrie.transformers.adapters import base_tensors

# Of a checkpoint with more bytes, the tensors that its files do not vouch for are summed first, and then hashed.
_HASHED_BYTES = 1 << 30

# How many elements are summed at once.
_SUMMED_ELEMENTS = 1 << 22


def checkpoint_digest(model: Any) -> str:
    """The digest of the model's weight files, or of its tensors where it has no files or differs from them.

    A digest of the tensors that the files do not vouch for follows, after a plus sign. Adapters have no part in it.
    """
    files = weight_files(model.config.name_or_path)
    tensors = {name: torch.atleast_1d(x.detach()) for name, x in base_tensors(model.base_model).items()}
    digests, shortened = [], None
    if confirmed := _confirmed_by(files, tensors, model.base_model_prefix):
        digests.append(files_digest(files))
        # The rest was renamed or quantised at load, or added.
        tensors = {name: x for name, x in tensors.items() if name not in confirmed and _has_values(x)}
        is_large = sum(file.stat().st_size for file in files) > _HASHED_BYTES
        shortened = functools.partial(_shortened, is_large=is_large)
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update((shortened(tensor) if shortened else tensor.cpu().float()).contiguous().numpy().data)
    return "+".join([*digests, digest.hexdigest()] if tensors else digests)


def leading_digest(digest: str) -> str:
    """Of the files if they vouch for any tensor by its name, and otherwise of all tensors."""
    return digest.partition("+")[0]


def settings(model: Any) -> str:
    """The configuration as loaded, which holds overrides and any quantisation."""
    values = {
        name: value
        for name, value in model.config.to_dict().items()
        if not name.startswith("_") and name not in IGNORED_SETTINGS
    }
    return json.dumps(values, sort_keys=True, default=str)


def is_plain(tensor: torch.Tensor) -> bool:
    """Neither offloaded nor quantised."""
    return not tensor.is_meta and tensor.is_floating_point() and tensor.element_size() > 1


def _has_values(tensor: torch.Tensor) -> bool:
    """Weights that are here, plain or quantised. Wider integers are indices and counts."""
    return is_plain(tensor) or (not tensor.is_meta and (tensor.element_size() == 1 or tensor.dtype == torch.int32))


def _shortened(tensor: torch.Tensor, is_large: bool) -> torch.Tensor:
    """Rounding keeps it the same in float32. Sums of the bits, by row and by column, are far quicker than a hash."""
    if is_plain(tensor) and not is_large:
        return tensor.bfloat16().cpu().float()
    rows = tensor.reshape(-1, tensor.shape[-1])
    sums: list[torch.Tensor] = []
    for piece in rows.split(max(1, _SUMMED_ELEMENTS // rows.shape[1])):
        bits = piece.bfloat16().view(torch.int16) if is_plain(piece) else piece.contiguous().view(torch.uint8)
        wide = bits.int()
        sums += wide.sum(0, dtype=torch.int32), wide.sum(1, dtype=torch.int32)
    return torch.cat(sums).cpu()


def _confirmed_by(files: list[Path], tensors: dict[str, torch.Tensor], prefix: str) -> set[str]:
    """The tensors that equal the files'. Empty if any differs: the model was changed, or its folder has moved on."""
    confirmed = set()
    for file in files:
        try:
            with safe_open(file, "pt") as stored:
                for stored_name in stored.keys():  # noqa: SIM118 - it is not a mapping.
                    name = stored_name.removeprefix(f"{prefix}.")
                    if name not in tensors or not is_plain(loaded := tensors[name]):
                        continue
                    saved = torch.atleast_1d(stored.get_tensor(stored_name))
                    if saved.shape != loaded.shape or not saved.to(loaded.dtype).equal(loaded.cpu()):
                        return set()
                    confirmed.add(name)
        except SafetensorError:
            return set()
    return confirmed


def media_placeholders(config: Any) -> frozenset[int]:
    """The ids that stand for an image or a sound, and so do not say what their KV is."""
    named = re.findall(r'"\w*(?:image|video|audio)_token_(?:id|index)": (\d+)', config.to_json_string(use_diff=False))
    return frozenset(map(int, named))
