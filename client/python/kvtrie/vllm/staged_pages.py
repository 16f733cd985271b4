"""Moves a section through the host's memory, for a GPU that kvtrie has no kernels for."""

import time
from dataclasses import replace
from functools import partial

import torch

from kvtrie.vllm.copier import CopyCall, Copying
from kvtrie.vllm.messages import Load, Result, Save
from kvtrie.vllm.pages import SectionPages, as_integers


def lacks_kernels(device: torch.device) -> bool:
    """PyTorch calls a ROCm GPU `cuda` too."""
    return device.type == "cuda" and torch.version.hip is not None


class StagedPages(SectionPages):
    codes_in_place = False

    def load(self, load: Load) -> CopyCall:
        return self._copier.start(load, load.seconds, partial(self._load, load))

    def save(self, save: Save, streams: bool = False) -> CopyCall:
        return self._copier.start(save, self._settings.timeout, partial(self._save, save))

    def _load(self, load: Load, deadline: float, copying: Copying) -> Result:
        table, held = self._compact(load)
        planes = [
            (
                torch.zeros(len(pages), *keys.shape[1:], dtype=keys.dtype),
                torch.zeros(len(pages), *values.shape[1:], dtype=keys.dtype),
            )
            for pages, (keys, values) in zip(held, self._planes.values(), strict=True)
        ]
        left = replace(load, seconds=deadline - time.monotonic())
        result = self._get(left, self._paged(self.client, planes), table).wait()
        with copying():
            for pages, on_device, on_host in zip(held, self._planes.values(), planes, strict=True):
                for half, loaded in zip(on_device, on_host, strict=True):
                    # The first is the null page.
                    as_integers(half)[pages[1:].to(self.device)] = as_integers(loaded)[1:].to(self.device)
        return result

    def _save(self, save: Save, deadline: float, copying: Copying) -> Result:
        table, held = self._compact(save)
        with copying():
            planes = self._copies(held)
        pages = self._paged(self.client, planes)
        return self._put(self.client, save, pages, table, seconds=deadline - time.monotonic()).wait()
