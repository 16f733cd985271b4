"""Names LoRA adapters by their files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvtrie.checkpoint import files_digest, has_changed, weight_files


@dataclass(frozen=True)
class AdapterFiles:
    digest: str
    paths: list[Path]

    def are_older_than(self, time_ns: int) -> bool:
        try:
            return not any(has_changed(path, time_ns) for path in self.paths)
        except OSError:
            return False


def read_adapter(lora: Any) -> AdapterFiles | None:
    """Of a LoRARequest. None if the weights behind it are not known for certain."""
    if getattr(lora, "_lora_tensors", None):
        return None
    try:
        folder = Path(lora.lora_path).expanduser()
        if not folder.is_dir():
            folder = next((file.parent for file in weight_files(lora.lora_path, marker="adapter_config.json")), folder)
        weights = [file for pattern in ("*.safetensors", "*.bin", "*.pt") for file in folder.glob(pattern)]
        paths = [*weights, folder / "adapter_config.json"]
        return AdapterFiles(files_digest(paths), paths) if weights else None
    except OSError:
        return None
