"""Profile: the tensors that calibration leaves."""

import itertools
import json

import numpy as np

from .geometry import Part, Rope
from .keys import sha256
from .reader import FormatError, Reader, require

TYPES = {"U8": "u1", "I8": "i1", "I16": "<i2", "I32": "<i4", "F32": "<f4"}


class Profile:
    def __init__(self, data):
        self.hash = sha256(data)
        reader = Reader(data)
        self.header = json.loads(reader.take(reader.u(64)))
        self.data = reader.rest()
        require(self.header["__metadata__"]["kvtrie_profile"] in ("1", "2"), "unknown version")

    def __getitem__(self, name):
        """A tensor. Integers are widened, so that no product of them overflows."""
        entry = self.header[name]
        begin, end = entry["data_offsets"]
        tensor = np.frombuffer(self.data[begin:end], TYPES[entry["dtype"]]).reshape(entry["shape"])
        return tensor if entry["dtype"] == "F32" else tensor.astype(np.int64)

    def product(self, factors, name):
        """factors · weights, modulo 2^32. The result still has the weights' columns of padding."""
        stored = self[name]
        strips, quads = stored.shape[0], stored.shape[1] // 64
        weights = stored.reshape(strips, quads, 16, 4).transpose(1, 3, 0, 2).reshape(4 * quads, 16 * strips) - 64
        return (factors @ weights[: factors.shape[1]]).astype(np.int32).astype(np.int64)

    def scaled_product(self, factors, name):
        scale = self[f"{name}_scale"]
        return self.product(factors, name)[:, : len(scale)].astype(np.float32) * scale

    def features(self, ids):
        features = self["token_features"]
        require(max(ids, default=0) < len(features), "an id lies outside the vocabulary")
        return features[np.array(ids, np.int64)]

    def groups(self, part):
        """The numbers of the groups in the span that is this part, each with its own part."""
        layers, ends = [0, *self["group_ends"].tolist()], [0, *self["span_ends"].tolist()]
        for first, end in itertools.pairwise(ends):
            if Part(layers[first], layers[end], 0, self["layers"][:, 0].max()) == part:
                return {g: Part(layers[g], layers[g + 1], 0, part.end_head) for g in range(first, end)}
        raise FormatError("the part is not a span")

    def ropes(self, geometry):
        """Each layer's RoPE: the model's, or the profile's if the model names none."""
        if any(layer.rope.frequencies for layer in geometry.layers):
            return [layer.rope for layer in geometry.layers]
        pairs, pairings = self["layers"][:, 3], self["layers"][:, 4]
        frequencies = np.split(self["rope_frequencies"], np.cumsum(pairs)[:-1])
        return [Rope(*rope) for rope in zip(pairings, self["rope_gains"], map(list, frequencies), strict=True)]
