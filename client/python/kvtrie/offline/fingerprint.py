"""A short name for a value, which is the same on every machine."""

import hashlib
import json
from typing import Any


def fingerprint(*parts: Any) -> str:
    """Of anything that JSON can hold, and of bytes."""
    text = json.dumps(parts, sort_keys=True, default=lambda contents: hashlib.sha256(contents).hexdigest())
    return hashlib.sha256(text.encode()).hexdigest()[:32]
