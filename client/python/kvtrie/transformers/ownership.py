"""Decides whether a profile belongs to a model.

A profile names a checkpoint by the digest of its files, as every engine can. A store's frames name it by the model's
`leading_digest`, which is another where loading renamed or dequantised the tensors. A reader has only that, and drops a
frame whose profile names anything else.
"""

import logging
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from kvtrie.checkpoint import files_digest, weight_files
from kvtrie.offline.profile_copies import save_copy
from kvtrie.transformers.identity import leading_digest
from kvtrie.transformers.stored_weights import has_weights_of


def profile_for(model: Any, digest: str, profile: Path) -> Path | None:
    """The file to write frames with, or None for a profile of other weights. `digest` is the `checkpoint_digest`."""
    try:
        with safe_open(profile, "pt") as file:
            metadata = file.metadata() or {}
    except (OSError, SafetensorError):
        metadata = {}
    # The native client says what is wrong with a file that is no profile.
    if (named := metadata.get("checkpoint", digest)) == digest:
        return profile
    files, own = weight_files(model.config.name_or_path), leading_digest(digest)
    if not files or named != files_digest(files):
        return None
    try:
        belongs = has_weights_of(model, files)
    except Exception as error:  # The loader's rules are private to transformers, and may have changed.
        logging.getLogger("kvtrie").warning("only tensors that kept their names are compared with the files: %r", error)
        belongs = named == own
    if not belongs:
        return None
    return profile if named == own else save_copy(profile.read_bytes(), metadata | {"checkpoint": own})


def name_of_files(model: Any, digest: str) -> str:
    """The checkpoint that a profile for this model is published under, or nothing if that is the model's own name."""
    files = weight_files(model.config.name_or_path)
    named = files_digest(files) if files else digest
    return "" if named == digest == leading_digest(digest) else named


def own_copy(model: Any, digest: str, profile: Path) -> Path:
    if (copy := profile_for(model, digest, profile)) is None:
        raise ValueError("the model's weights are not those of the files that it was calibrated on")
    return copy
