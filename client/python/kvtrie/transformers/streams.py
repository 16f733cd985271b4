"""What a sparse-attention layer keeps beside its keys and values: an index, or KV that is pooled over tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Shape = tuple[tuple[int, ...], torch.dtype]


@dataclass(frozen=True)
class Stream:
    """One row for each group of tokens. A group's row never changes once the group is whole."""

    index: int  # Its layer's place in the model's cache.
    name: str
    group: int
    dim: int
    dtype: torch.dtype
    device: torch.device
    tail: Shape | None  # Of the inputs that the next group will be pooled from.

    @property
    def is_pooled(self) -> bool:
        """If so, it is valid only at the position where it was taken, as a recurrent state is."""
        return self.group > 1 or self.tail is not None

    def shapes(self, tokens: int) -> list[Shape]:
        return [((tokens // self.group, self.dim), self.dtype), *([self.tail] if self.tail else [])]

    def tensors_of(self, cache: Any) -> list[torch.Tensor]:
        """The row of an unfinished group is left out. No token reads it, and it may hold tokens that were cropped."""
        held = cache.layers[self.index]
        rows = held.compressed_states[self.name].detach()[0, : int(held.get_seq_length()) // self.group]
        return [rows, held.compression_tails[self.name].detach()[0]] if self.tail else [rows]

    def check(self, cache: Any, tokens: int) -> None:
        held = cache.layers[self.index]
        rows = getattr(held, "compressed_states", {}).get(self.name)
        if (
            rows is None
            or rows.shape[1] < tokens // self.group
            or (self.name in held.compression_tails) != bool(self.tail)
        ):
            raise ValueError(f"layer {self.index} of the cache lacks its {self.name}'s state for {tokens} tokens")

    def fill(self, cache: Any, tokens: int, tensors: Iterator[torch.Tensor]) -> None:
        """Takes its own from `tensors`, and copies them, since the model writes in place."""
        held, whole = cache.layers[self.index], tokens // self.group
        rows = next(tensors)[None, :whole].to(self.device, copy=True)
        if tokens % self.group:
            rows = torch.nn.functional.pad(rows, (0, 0, 0, 1))
        held.compressed_states[self.name] = rows
        if self.tail:
            held.compression_tails[self.name] = next(tensors)[None].to(self.device, copy=True)


def streams_of(index: int, held: Any, groups: dict[tuple[int, str], int]) -> list[Stream]:
    """Of a layer that has taken one token. `groups` has the sizes that the model named, by layer and stream."""
    streams = []
    for name, rows in sorted(getattr(held, "compressed_states", {}).items()):
        if (index, name) not in groups or rows.ndim != 3 or rows.shape[1] != 1:
            raise ValueError(f"layer {index} of this model keeps its {name}'s state in an unknown way")
        tail = held.compression_tails.get(name)
        tail_shape = None if tail is None else (tuple(tail.shape[1:]), tail.dtype)
        streams.append(Stream(index, name, groups[index, name], rows.shape[2], rows.dtype, rows.device, tail_shape))
    return streams


def tensors_of(cache: Any, streams: Sequence[Stream]) -> list[torch.Tensor]:
    return [tensor for stream in streams for tensor in stream.tensors_of(cache)]
