"""A client of a made-up model, whose KV is drawn from a prompt's number. It needs no prefill."""

import numpy as np

from kvtrie import _native, credentials

_SECONDS = 60
_DIM = 64


class MadeUpModel:
    """One layer, with 512 bytes for each token and head."""

    def __init__(self, address, name="made-up", *, weights=None, heads=1, dtype="float32", transport="auto", **caller):
        geometry = _native.Geometry(dtype, [_native.LayerGeometry(heads, _DIM, _DIM, [], False, 1.0)])
        options = _native.ClientOptions(
            address, _native.ModelIdentity(weights or name, "", "", geometry), "exact", "raw"
        )
        options.model_name = name
        options.set_transport(transport)
        options.credentials = credentials.of(**caller)
        self.client = _native.Client(options)
        self._heads = heads

    @staticmethod
    def tokens(number, length):
        return list(range(number, number + length))

    def kv(self, number, length):
        """As [keys or values, head, token, dim]."""
        rows = np.random.default_rng(number).random((length, 2, self._heads, _DIM), np.float32)
        return rows.transpose(1, 2, 0, 3)

    def put(self, number, length=256, *, salt="", ttl=0.0):
        tokens, kv = self.tokens(number, length), [tuple(self.kv(number, length))]
        outcome = self.client.put(tokens, salt, kv, _native.Provenance("exact", 0), _SECONDS, ttl=ttl)
        assert (outcome.tokens, outcome.reason) == (length, "ok")

    def get(self, number, length=256, *, salt=""):
        """The tokens that hit, which must be right."""
        tokens = self.tokens(number, length)
        found = self.client.lookup(tokens, salt, _SECONDS)
        if found.tokens == 0:
            return 0
        loaded = np.zeros((2, self._heads, found.tokens, _DIM), np.float32)
        hit = self.client.get(tokens[: found.tokens], salt, [tuple(loaded)], found, _SECONDS).tokens
        assert np.array_equal(loaded[:, :, :hit], self.kv(number, hit))
        return hit

    def explain(self, tokens, salt=""):
        return self.client.explain(tokens, salt, _SECONDS)
