"""What differs between the supported releases of transformers."""

from typing import Any

import transformers
from transformers import cache_utils

_RELEASE = tuple(int(number) for number in transformers.__version__.split(".")[:2])

# Stands in a cache for a layer that keeps nothing.
EMPTY_LAYERS: tuple[type, ...] = (cache_utils.DummyLayer,) if _RELEASE >= (5, 23) else ()

# Those of sparse attention. Earlier releases keep its index in other ways.
COMPRESSED_LAYERS: tuple[type, ...] = (
    (cache_utils.DynamicCompressedLayer, cache_utils.DynamicSlidingWindowCompressedLayer) if _RELEASE >= (5, 27) else ()
)

# Without a count, nothing says after which token a recurrent state was taken.
COUNTS_RECURRENT_TOKENS = _RELEASE >= (5, 25)


def with_cache(cache: Any) -> dict[str, Any]:
    """The arguments that make a model carry on from `cache`. A model passes over a name that it does not know."""
    return {"cache" if _RELEASE >= (5, 24) else "past_key_values": cache, "use_cache": True}
