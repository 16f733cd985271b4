"""What the predictive and the residual payload share: how symbols become quarters, and quarters become rows."""

from dataclasses import dataclass

import numpy as np

from . import entropy
from .keys import QUALITIES
from .reader import require

TICKS = np.array([256, 181, 128, 91, 64, 45, 32, 23, 16, 11, 8, 6])  # m, by level.
HEADER_TABLE = 41


def clamp(n, b):
    return np.minimum(np.maximum(n, -b), b)


def scale(n, s, b):
    return np.rint(clamp(n.astype(np.float32) * np.float32(s), b)).astype(np.int64)


def split_headers(headers):
    """Levels and energies."""
    require(((headers >= -72) & (headers < 72)).all(), "a header is out of range")
    return np.divmod(headers + 72, 12)


def matches(ids):
    """For each row, the length of its repeat and the row of its match, or (0, None)."""
    latest, found = {}, []
    for row in range(len(ids)):
        repeats = [tuple(ids[row + 1 - length : row + 1]) for length in (3, 2, 1) if length <= row + 1]
        found.append(next(((len(repeat), latest[repeat]) for repeat in repeats if repeat in latest), (0, None)))
        latest.update(dict.fromkeys(repeats, row))
    return found


@dataclass(frozen=True)
class Coefficients:
    """Those of one group."""

    levels: np.ndarray  # [row]
    quarters: np.ndarray  # [row][column]


class Group:
    def __init__(self, profile, quality, number, part):
        self.profile, self.part, self.name = profile, part, f"group{number}"
        self.step = profile[f"{QUALITIES[quality]}.step"][0]
        self.columns, self.chain_scale, self.chain_gain, self.taps, self.spread = (
            profile[f"{QUALITIES[quality]}.{self.name}.{tensor}"]
            for tensor in ("columns", "chain_scale", "chain_gain", "taps", "spread")
        )

    def tables(self, level, offset):
        """The table of each column that a row of this level sends."""
        return np.clip(self.spread[: self.columns[level]] + 2 * level + offset, 0, 40)

    def chained(self, earlier_z, rows):
        z = np.hstack([np.zeros((rows, 0), np.int64), *earlier_z[-2:]])
        product = self.profile.product(z, f"{self.name}.chain")[:, : len(self.chain_scale)]
        return scale(product, self.chain_scale, 2**21)

    def quarters(self, levels, symbols, chained, matches):
        """`symbols` holds, for each row, those of the columns that it sends."""
        quarters, h = np.zeros_like(chained), np.zeros_like(chained)
        total = np.zeros(chained.shape[1], np.int64)  # The page's sum.
        none = np.zeros_like(total)
        for row, (length, match) in enumerate(matches):
            sent, m = slice(len(symbols[row])), TICKS[levels[row]]
            contexts = np.array([h[row - 1] if row else none, total >> 4, h[match] if length else none])
            tapped = (contexts * self.taps[3 * length : 3 * length + 3]).sum(axis=0) >> 6
            guess = scale(chained[row] + tapped, 1 / m, 32000)
            quarters[row, sent] = clamp(guess[sent] + 4 * symbols[row], 32000)
            h[row, sent] = clamp(quarters[row, sent] * m - chained[row, sent], 2**21)
            total[sent] += h[row, sent] - (total[sent] >> 4)
        return quarters

    def z(self, coefficients):
        ticks = coefficients.quarters * TICKS[coefficients.levels, None]
        return scale(ticks[:, : len(self.chain_gain)], self.chain_gain, 127)

    def values(self, ids, coefficients):
        """The group's rows, with keys not yet rotated."""
        quarters, m = coefficients.quarters, TICKS[coefficients.levels, None]
        factors = np.hstack([(quarters[:, :32] + 16) >> 5, quarters])
        predicted = self.profile.scaled_product(self.profile.features(ids), f"{self.name}.predictor")
        synthesized = self.profile.scaled_product(factors, f"{self.name}.synthesis")
        return self.profile[f"{self.name}.mean"] + predicted + synthesized * self.step * m / 256


class Span:
    """The groups of a frame's part, at one quality."""

    def __init__(self, frame, geometry, profile, quality):
        self.geometry, self.part, self.ropes = geometry, frame.part, profile.ropes(geometry)
        self.profile = profile
        self.positions = np.arange(max(frame.first, 1), frame.end)  # Of the rows.
        self.groups = [Group(profile, quality, *group) for group in profile.groups(frame.part).items()]
        self.tables = entropy.tables(profile[f"{QUALITIES[quality]}.frequencies"])

    def read_symbols(self, stream, tables):
        return stream.symbols([self.tables[table] for table in tables.tolist()])

    def read_list(self, stream, count, table):
        return stream.padded([self.tables[table]] * count, self.tables[table])

    def read_first_row(self, reader):
        return reader.array(self.geometry.dtype.element, self.geometry.width(self.part))

    def decode_first_row(self, reader):
        start = self.geometry.width(self.part._replace(first_layer=0, end_layer=self.part.first_layer))
        own = slice(start, start + self.geometry.width(self.part))
        mean, step, tables = (self.profile[f"first_token.{name}"][own] for name in ("mean", "step", "table"))
        stream = entropy.EntropyStream(reader)
        symbols = stream.padded([self.tables[table] for table in tables.tolist()], self.tables[0])
        stream.finish()
        return self.geometry.dtype.elements(
            (symbols * step + mean).astype(np.float32) / self.geometry.scales(self.part)
        )

    def read_exact_rows(self, reader):
        exact_rows = []
        for _ in range(reader.u(16)):
            group, row = reader.u(16), reader.u(8)
            require(group < len(self.groups) and row < len(self.positions), "an exact row is out of range")
            width = self.geometry.width(self.groups[group].part)
            exact_rows.append((group, row, reader.array(self.geometry.dtype.element, width)))
        return exact_rows

    def rows(self, ids, coefficients, first_row, exact_rows):
        elements = [
            self.geometry.dtype.elements(
                self.rotate_keys(group.values(ids, own), group.part) / self.geometry.scales(group.part)
            )
            for group, own in zip(self.groups, coefficients, strict=True)
        ]
        for group, row, exact in exact_rows:
            elements[group][row] = exact
        return np.hstack(elements) if first_row is None else np.vstack([first_row, np.hstack(elements)])

    def rotate_keys(self, values, part):
        start = 0
        for head in self.geometry.heads(part):
            if head.is_key:
                rope = self.ropes[head.layer]
                angles = self.positions[:, None].astype(np.float32) * np.array(rope.frequencies, np.float32)
                cosine, sine = np.cos(angles), np.sin(angles)
                first, second = (start + dimensions for dimensions in rope.pairs())
                x, y = values[:, first], values[:, second]
                values[:, first], values[:, second] = x * cosine - y * sine, x * sine + y * cosine
            start += head.dimension
        return values
