"""Takes each row's scale out of a state, without loss. The codec exact finds only that of each column.

A delta rule's state is a sum of outer products, so its magnitudes vary along both axes.
"""

import numpy as np

# The unsigned type of each dtype with an 8-bit exponent, and that exponent's lowest bit.
_EXPONENTS = {"float32": ("uint32", 23), "bfloat16": ("uint16", 7)}
_FEWEST_COLUMNS = 64  # A scale takes a byte.
_USUAL_EXPONENT = 120

Bytes = np.typing.NDArray[np.uint8]


def has_row_scales(dtype: str, columns: int) -> bool:
    return dtype in _EXPONENTS and columns >= _FEWEST_COLUMNS


def take_scales(rows: Bytes, dtype: str) -> Bytes:
    """Changes `rows`, [..., byte], in place. The integers wrap around, so every bit pattern comes back."""
    kind, shift = _EXPONENTS[dtype]
    words = rows.view(kind)
    mean = (words >> shift).astype(np.uint8).sum(-1, dtype=np.uint32) / words.shape[-1]
    scales: Bytes = mean.round().astype(np.uint8) - np.uint8(_USUAL_EXPONENT)
    words -= scales.view(np.int8).astype(kind)[..., None] << shift
    return scales


def restore_scales(rows: Bytes, scales: Bytes, dtype: str) -> None:
    kind, shift = _EXPONENTS[dtype]
    words = rows.view(kind)
    words += scales.view(np.int8).astype(kind)[..., None] << shift
