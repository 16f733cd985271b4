"""Views SGLang's pools of host memory as pages, without a copy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvtrie import _native

ROWS, DRAFT_ROWS = "rows", "draft rows"

_NUMBERS = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2)
_BYTE = torch.float8_e4m3fn  # The lossless codecs keep every bit pattern, and most packed formats are mainly this.
_OF_SIZE = {1: _BYTE, 2: torch.bfloat16, 4: torch.float32}

_MHA_POOLS = ("MHATokenToKVPoolHost", "AsymmetricMHATokenToKVPoolHost")
_MLA_POOL = "MLATokenToKVPoolHost"
_STATE_POOL = "MambaPoolHost"

# The order of Page, Token, Layer, Head and Dim in a buffer.
_AXES = {"layer_first": "LPTHD", "page_first": "PTLHD", "page_first_direct": "PLTHD", "page_head": "PHTLD"}

Layers = torch.Tensor | Sequence[torch.Tensor]


@dataclass(frozen=True)
class HostPool:
    """A pool, or those of its buffers that have one dtype and shape."""

    keys: Layers  # [layer][page, head, token, dim]
    values: Layers  # For MLA, the keys are the latent and the values its rotated part.
    is_opaque: bool  # Whether the bytes are something else than those axes and the dtype say.

    @property
    def page_tokens(self) -> int:
        return self.keys[0].shape[2]

    @property
    def page_bytes(self) -> int:
        return sum(layer[0].nbytes for layer in (*self.keys, *self.values))

    @property
    def dtype(self) -> str:
        return str(self.keys[0].dtype).removeprefix("torch.")

    def geometry(self) -> _native.Geometry:
        _, heads, _, key_dim = self.keys[0].shape
        layer = _native.LayerGeometry(heads, key_dim, self.values[0].shape[3], [], False, 1.0)
        return _native.Geometry(self.dtype, [layer] * len(self.keys))


Parts = dict[str, HostPool]


def is_plain(pool: Any) -> bool:
    """Whether it holds a row of keys and values, or a latent, for each token and nothing else."""
    return type(pool).__name__ in (*_MHA_POOLS, _MLA_POOL)


def holds_state(pool: Any) -> bool:
    return type(pool).__name__ == _STATE_POOL


def differs_by_rank(pool: Any) -> bool:
    """Whether each tensor rank has its own share, even beside a latent that all of them hold."""
    return type(pool).__name__ in (*_MHA_POOLS, "MHATokenToKVPoolMXFP8Host", _STATE_POOL)


def view_pool(pool: Any, dtype: str | None) -> Parts:
    """Raises ValueError for a pool that cannot be stored.

    `dtype` is that of the rows, since SGLang holds fp8 as bytes, or None if the pool's own is all that is known.
    """
    if (kind := type(pool).__name__) not in _VIEWS:
        raise ValueError(f"kvtrie does not know the layout of SGLang's {kind}")
    if pool.layout not in _AXES:
        raise ValueError(f"kvtrie needs a --hicache-mem-layout of {', '.join(_AXES)}, not {pool.layout}")
    if not holds_state(pool) and pool.page_size % _native.LINK_TOKENS:
        raise ValueError(
            f"kvtrie's prompts branch every {_native.LINK_TOKENS} tokens, "
            f"so --page-size must be a multiple of that, not {pool.page_size}"
        )
    if not holds_state(pool) and pool.layer_num == 0:  # Such as DeepSeek V4's anchor, which only numbers the pages.
        return {}
    parts = _VIEWS[kind](pool, dtype or str(pool.dtype).removeprefix("torch."))
    if (seen := sum(part.page_bytes for part in parts.values())) != (stated := _page_bytes(pool)):
        raise ValueError(f"a page of SGLang's {kind} has {stated} bytes, and kvtrie knows where {seen} of them lie")
    return parts


def _page_bytes(pool: Any) -> int:
    """By SGLang's own account, so that a buffer which a later release adds is not left behind."""
    if is_plain(pool) or type(pool).__name__ == "MHATokenToKVPoolMXFP8Host":  # Some of these give no flat page.
        return int(pool.size_per_token * pool.page_size)
    return int(pool.get_data_page(0).nbytes)


def _mha(pool: Any, dtype: str) -> Parts:
    keys, values = _paged(pool.k_buffer, pool), _paged(pool.v_buffer, pool)
    return _rows(pool, keys, values, dtype, is_opaque=False)


def _mla(pool: Any, dtype: str) -> Parts:
    rows = _paged(_held(pool.kv_buffer), pool)
    keys, values = rows[..., : pool.kv_lora_rank], rows[..., pool.kv_lora_rank :]
    return _rows(pool, keys, values, dtype, is_opaque=values.shape[-1] != pool.qk_rope_head_dim)


def _mxfp8(pool: Any, _: str) -> Parts:
    keys, values = (_paged(buffer, pool).view(_BYTE) for buffer in (pool.k_buffer, pool.v_buffer))
    scales = [*pool.k_scale_host.unbind(1), *pool.v_scale_host.unbind(1)]
    return {"elements": HostPool(keys, values, is_opaque=True), "scales": _blocks(scales, _BYTE, pool.page_size)}


def _index_keys(pool: Any, _: str) -> Parts:
    keys = _as_numbers(_paged(pool.k_buffer, pool))
    return {"keys": HostPool(keys, keys[..., :0], is_opaque=True)}


def _dsa_index(pool: Any, _: str) -> Parts:
    return {"pages": _blocks(_layers(_held(pool.index_k_with_scale_buffer), pool), _BYTE, pool.page_size)}


def _packed(pool: Any, _: str) -> Parts:
    return {"pages": _blocks(_layers(pool.kv_buffer, pool), _BYTE, pool.page_size)}


def _mirrored(pool: Any, _: str) -> Parts:
    return {"pages": _blocks(_layers(pool.kv_buffer, pool), pool.device_buffers[0].dtype, pool.page_size)}


def _compressor_state(pool: Any, _: str) -> Parts:
    return {"pages": _blocks(_layers(pool.kv_buffer, pool), pool.state_infos[0].dtype, pool.page_size)}


def _mamba(pool: Any, _: str) -> Parts:
    """SGLang keeps states only as [slot, layer, 1, ...]."""
    parts = {"temporal": _matrices(pool.temporal_buffer)} if pool.temporal_buffer.numel() else {}
    for index, buffer in enumerate(pool.conv_buffer):
        parts[f"conv {index}"] = _cut(buffer.flatten(2).unbind(1))
    for index, buffer in enumerate(pool.slot_state_buffers):
        parts[f"side {index}"] = _cut([buffer.view(len(buffer), -1)])
    return parts


# By exact class: a subclass may keep scales or indices in further buffers.
_VIEWS: dict[str, Callable[[Any, str], Parts]] = {
    **dict.fromkeys(_MHA_POOLS, _mha),
    _MLA_POOL: _mla,
    _STATE_POOL: _mamba,
    "MHATokenToKVPoolMXFP8Host": _mxfp8,
    "MHATokenToKOnlyPoolHost": _index_keys,
    "DSAIndexerPoolHost": _dsa_index,
    "QSAIndexerPoolHost": _mirrored,
    "MiniMaxM3Nvfp4MainKVPoolHost": _packed,
    "MiniMaxM3Nvfp4IndexKPoolHost": _packed,
    "LogicalHostPool": lambda *_: {},
    "DeepSeekV4PagedHostPool": _mirrored,
    "DeepSeekV4StateHostPool": _compressor_state,
}


def _held(buffer: torch.Tensor | None) -> torch.Tensor:
    if buffer is None:
        raise ValueError("kvtrie needs a host pool on every rank, and this rank shares another's")
    return buffer


def _paged(buffer: torch.Tensor, pool: Any) -> torch.Tensor:
    axes = _AXES[pool.layout]
    if buffer.ndim < len(axes):  # One axis counts the token slots of all pages.
        buffer = buffer.unflatten(axes.index("P"), (-1, pool.page_size))
    return buffer.permute([axes.index(axis) for axis in "LPHTD"])


def _rows(pool: Any, keys: torch.Tensor, values: torch.Tensor, dtype: str, *, is_opaque: bool) -> Parts:
    """The layers of an MTP head may follow the model's own."""
    is_opaque |= pool.storage_format_tag is not None
    element = getattr(torch, dtype, None)
    if element not in _NUMBERS or element.itemsize != keys.element_size():
        is_opaque, element = True, _OF_SIZE[keys.element_size()]
    keys, values, own = keys.view(element), values.view(element), pool.target_layer_num
    spans = {ROWS: slice(own), DRAFT_ROWS: slice(own, None)}
    return {name: HostPool(keys[span], values[span], is_opaque) for name, span in spans.items() if len(keys[span])}


def _layers(buffer: Layers, pool: Any) -> list[torch.Tensor]:
    """As [page, byte] each, of a buffer that has a run of bytes for each page and layer."""
    if pool.layout == "layer_first":
        return list(buffer)
    assert isinstance(buffer, torch.Tensor)
    return [layer.view(len(layer), -1) for layer in buffer.unbind(1)]


def _as_numbers(buffer: torch.Tensor) -> torch.Tensor:
    return buffer if buffer.dtype in _NUMBERS else buffer.view(_BYTE)


def _blocks(layers: Sequence[torch.Tensor], element: torch.dtype, page_size: int) -> HostPool:
    """Pages whose bytes are not ordered by token. They are cut evenly, into a number of rows that prompts branch at."""
    layers = [layer.view(element if element in _NUMBERS else _BYTE) for layer in layers]
    if (rows := math.gcd(layers[0].shape[1], page_size)) % _native.LINK_TOKENS:
        raise ValueError(f"kvtrie cannot cut pages of {layers[0].shape[1]} elements into {_native.LINK_TOKENS} rows")
    return _cut(layers, rows)


def _cut(layers: Sequence[torch.Tensor], rows: int | None = None) -> HostPool:
    """Takes [page, element] for each layer."""
    layers = [_as_numbers(layer) for layer in layers]
    rows = rows or math.gcd(layers[0].shape[1], _native.BLOCK_TOKENS)
    keys = [layer.unflatten(1, (1, rows, -1)) for layer in layers]
    return HostPool(keys, [layer[..., :0] for layer in keys], is_opaque=True)


def _matrices(states: torch.Tensor) -> HostPool:
    """Keeps the heads and columns of [slot, layer, 1, head, row, column] apart, since each has a scale of its own."""
    if states.ndim != 6 or states.dtype not in _NUMBERS:
        return _cut(states.flatten(2).unbind(1))
    keys = states[:, :, 0].transpose(0, 1)
    return HostPool(keys, keys[..., :0], is_opaque=True)
