"""Names LoRA adapters by their files."""

from pathlib import Path
from typing import Any

from kvtrie.checkpoint import files_digest, has_changed, weight_files


def adapter_digest(lora: Any, unchanged_since: int | None = None) -> str | None:
    """Of a LoRARequest. None if the weights behind it are not known for certain. It reads files."""
    if getattr(lora, "_lora_tensors", None):
        return None
    try:
        folder = Path(lora.lora_path).expanduser()
        if not folder.is_dir():
            folder = next((file.parent for file in weight_files(lora.lora_path, marker="adapter_config.json")), folder)
        weights = [file for pattern in ("*.safetensors", "*.bin", "*.pt") for file in folder.glob(pattern)]
        files = [*weights, folder / "adapter_config.json"]
        digest = files_digest(files)
        if not weights or (unchanged_since is not None and any(has_changed(file, unchanged_since) for file in files)):
            return None
    except OSError:
        return None
    return digest
