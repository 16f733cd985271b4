"""Residual payload."""

from typing import NamedTuple

import numpy as np

from . import predictive
from .cards import parse_address
from .coefficients import HEADER_TABLE, TICKS, Coefficients, Span, clamp, matches, split_headers
from .entropy import EntropyStream
from .frame import Codec
from .reader import Reader, require


class Base(NamedTuple):
    payload: predictive.Payload
    first: int  # Its first token.
    paired: dict[int, int]  # From tokens of the prompt to its own.


def decode(frame, geometry, profile, quality, prompt, fetch):
    """`prompt` has the ids from token 0 on, and `fetch(checksum, address)` gives a base's frame."""
    reader = Reader(frame.payload)
    reader.version()
    require(reader.u(8) == quality, "wrong quality")
    count = reader.varint()
    require(1 <= count <= 8, "there must be 1 to 8 bases")
    span = Span(frame, geometry, profile, quality)
    bases = [read_base(reader, frame, geometry, profile, quality, prompt, fetch) for _ in range(count)]
    require(not any(base.payload.has_stand_ins for base in bases), "a base has stand-ins")
    first_row = read_first_row(reader, span, bases) if frame.first == 0 else None
    exact_rows = span.read_exact_rows(reader)
    level_table, energy_table = reader.u(8), reader.u(8)
    require(max(level_table, energy_table) <= 40, "unknown table")
    stream = EntropyStream(reader)
    reader.finish()

    ids = [prompt[token] for token in span.positions]
    guides = find_guides(span.positions.tolist(), bases)
    levels, energies = read_headers(stream, span, guides, level_table, energy_table)
    coefficients = read_coefficients(stream, span, ids, guides, levels, energies)
    stream.finish()
    return span.rows(ids, coefficients, first_row, exact_rows)


def read_base(reader, frame, geometry, profile, quality, prompt, fetch):
    name = reader.sized()
    base = fetch(name[:16], parse_address(name[16:]))
    require((base.codec, base.profile_hash, base.part) == (Codec.PREDICTIVE, profile.hash, frame.part), "unfit base")
    ids, paired, token = [], {}, 0
    for _ in range(reader.varint()):
        literals, gap, run = reader.varint(), reader.varint(), reader.varint()
        ids += [reader.varint() for _ in range(literals)]
        token += gap
        require(token < token + run <= frame.end, "a run is empty or ends past the frame")
        for _ in range(run):
            paired[token] = base.first + len(ids)
            ids.append(prompt[token])
            token += 1
    require(0 < len(ids) <= base.tokens, "the stretches do not fit the base")
    ids += [0] * (base.tokens - len(ids))  # No paired row depends on these.
    return Base(predictive.Payload(base, geometry, profile, quality, ids), base.first, paired)


def read_first_row(reader, span, bases):
    count = reader.varint()
    if count == 0:
        return span.read_first_row(reader)
    if count == 2**24:
        return span.decode_first_row(reader)
    rows = [base.payload.first_row for base in bases if base.paired.get(0) == 0]
    require(rows, "no base has a row of token 0 to patch")
    row, at = bytearray(rows[0].tobytes()), 0
    for _ in range(count - 1):
        at += reader.varint()
        require(at < len(row), "a patch lies past the row")
        row[at] = reader.u(8)
        at += 1
    return np.frombuffer(row, rows[0].dtype)


def find_guides(positions, bases):
    """For each guided row, in order: the coefficients of its base, and its row in them."""
    guides = {}
    for row, token in enumerate(positions):
        for base in bases:
            if base.paired.get(token, 0) > 0:
                guides[row] = (base.payload.coefficients, base.paired[token] - max(base.first, 1))
                break
    return guides


def read_headers(stream, span, guides, level_table, energy_table):
    """Levels and energies, as [group][row]."""
    groups, rows = len(span.groups), len(span.positions)
    fresh = [row for row in range(rows) if row not in guides]
    headers = span.read_list(stream, groups * len(fresh), HEADER_TABLE).reshape(groups, len(fresh))
    level_changes = iter(span.read_list(stream, groups * len(guides), level_table))
    energy_changes = iter(span.read_list(stream, groups * len(guides), energy_table))

    levels, energies = np.zeros((2, groups, rows), np.int64)
    levels[:, fresh], energies[:, fresh] = split_headers(headers)
    for g in range(groups):
        for row, (base, base_row) in guides.items():
            before = energies[g - 1, row] if g else energies[0, row - 1] if row - 1 in guides else 0
            levels[g, row] = base[g].levels[base_row] + next(level_changes)
            energies[g, row] = before + next(energy_changes)
            require(0 <= levels[g, row] <= 11 and 0 <= energies[g, row] <= 13, "a header is out of range")
    return levels, energies


def read_coefficients(stream, span, ids, guides, all_levels, all_energies):
    nothing = np.zeros(0, np.int64)
    coefficients, z = [], []
    for g, (group, levels, energies) in enumerate(zip(span.groups, all_levels, all_energies, strict=True)):
        fresh_symbols, guided_quarters = [], {}
        for row, (level, energy) in enumerate(zip(levels, energies, strict=True)):
            if row not in guides:
                fresh_symbols.append(span.read_symbols(stream, group.tables(level, energy - 26)))
                continue
            tables = group.tables(level, 2 * energy - 40)
            symbols = span.read_symbols(stream, tables) if energy else np.zeros_like(tables)
            base, base_row = guides[row]
            guided_quarters[row] = guided(symbols, level, base[g].quarters[base_row], base[g].levels[base_row])
            fresh_symbols.append(nothing)
        quarters = group.quarters(levels, fresh_symbols, group.chained(z, len(ids)), matches(ids))
        for row, own in guided_quarters.items():
            quarters[row, : len(own)] = own
        coefficients.append(Coefficients(levels, quarters))
        z.append(group.z(coefficients[-1]))
    return coefficients


def guided(symbols, level, q, base_level):
    ratio = 1024 * TICKS[base_level] // TICKS[level]
    guess = clamp((q[: len(symbols)] * ratio + 512) >> 10, 32000)
    return clamp(guess + 4 * symbols - np.sign(symbols), 32000)
