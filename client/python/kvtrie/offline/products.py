"""Large float32 products. On a CPU PyTorch gives them to MKL, which has under half of oneDNN's speed on AMD's."""

from typing import Any

import torch

# Below this many multiplications, changing the layout costs more than it saves.
_LEAST_WORK = 1 << 22


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """As `torch.nn.functional.linear`."""
    suited = rows.is_cpu and rows.dtype == weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if not suited or rows.numel() * len(weight) < _LEAST_WORK:
        return torch.nn.functional.linear(rows, weight, bias)
    return torch.nn.functional.linear(rows.contiguous().to_mkldnn(), weight.contiguous(), bias).to_dense()


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return linear(left, right.T)


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:  # noqa: A002 - the name is PyTorch's.
        return linear(input, self.weight, self.bias)


def speed_up(model: Any) -> Any:
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _Linear
    return model
