"""Predictive payload."""

import numpy as np

from .coefficients import HEADER_TABLE, Coefficients, Span, matches, split_headers
from .entropy import EntropyStream
from .reader import Reader, require


class Payload:
    """A payload, read as far as its coefficients. That is all that a residual needs of a base.

    `ids` are those of the frame's tokens.
    """

    def __init__(self, frame, geometry, profile, quality, ids):
        reader = Reader(frame.payload)
        version = reader.version(latest=2)
        require(reader.u(8) == quality, "wrong quality")
        _refined, self.has_stand_ins = reader.u(8), reader.u(8)
        self.span = Span(frame, geometry, profile, quality)
        require(version == 1 or frame.first == 0, "there is no token 0 to code")
        read_first_row = self.span.read_first_row if version == 1 else self.span.decode_first_row
        self.first_row = read_first_row(reader) if frame.first == 0 else None
        self.ids = list(ids[1:] if frame.first == 0 else ids)
        if self.has_stand_ins:
            for row in np.flatnonzero(reader.planes(len(self.ids), 1)):
                self.ids[row] = reader.u(24)
        self.exact_rows = self.span.read_exact_rows(reader)
        streams = []
        while reader.left:
            streams.append(EntropyStream(reader))
        require(1 <= len(streams) <= 32, "there must be 1 to 32 streams")
        self.coefficients = read_coefficients(streams, self.span, self.ids)
        for stream in streams:
            stream.finish()

    def rows(self):
        return self.span.rows(self.ids, self.coefficients, self.first_row, self.exact_rows)


def read_coefficients(streams, span, ids):
    rows, groups = len(ids), len(span.groups)
    headers = span.read_list(streams[0], groups * rows, HEADER_TABLE).reshape(groups, rows)
    coefficients, z = [], []
    for g, group in enumerate(span.groups):
        levels, energies = split_headers(headers[g])
        symbols = [
            span.read_symbols(streams[(g * rows + row) % len(streams)], group.tables(levels[row], energies[row] - 26))
            for row in range(rows)
        ]
        coefficients.append(Coefficients(levels, group.quarters(levels, symbols, group.chained(z, rows), matches(ids))))
        z.append(group.z(coefficients[-1]))
    return coefficients
