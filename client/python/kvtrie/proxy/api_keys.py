"""Who may use the proxy."""

import hashlib
import hmac
from collections.abc import Iterable


class ApiKeys:
    """Takes the bearer tokens that vLLM would. Without any key, it admits everyone."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def admit(self, authorization: str) -> bool:
        if not self._digests:
            return True
        scheme, _, token = authorization.partition(" ")
        given = _digest(token)
        return scheme.lower() == "bearer" and any(hmac.compare_digest(given, digest) for digest in self._digests)


def _digest(key: str) -> bytes:
    """Of one length, so that the time of a comparison tells nothing of a key."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
