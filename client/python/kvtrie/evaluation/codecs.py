"""The rows of our own codecs, which go through real frames."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kvtrie import _native
from kvtrie.evaluation.rows import Coded, Row, Source
from kvtrie.offline.fingerprint import fingerprint
from kvtrie.offline.promises import CAPS, QUALITY_OF_BITS
from kvtrie.offline.runner import Runner, Sample
from kvtrie.transformers.layout import LayerTensors

_TURBO = ("turbo-4", "turbo-3", "turbo-2", "turbo-4/2", "turbo-2/4")
DEFAULT_CODECS = ("exact", "exact-profile", *_TURBO, *CAPS, "high-no-ids")


@dataclass(frozen=True)
class Choice:
    codec: str
    profile: bool = False
    key_bits: int | None = None
    value_bits: int | None = None
    hide_tokens: bool = False


def codec_rows(names: Sequence[str]) -> list[Row]:
    expanded = [each for name in names for each in (_TURBO if name == "turbo" else [name])]
    return [_row(name) for name in dict.fromkeys(expanded)]


def _row(name: str) -> Row:
    if name in ("raw", "exact", "exact-profile"):
        codec = name.removesuffix("-profile")
        return Row(name, codec, Choice(codec, profile=name != codec), "exact", ours=True)
    if (quality := name.removesuffix("-no-ids")) in CAPS:
        choice = Choice("predictive", profile=True, hide_tokens=name != quality)
        return Row(name, "predictive, no token ids" if choice.hide_tokens else "predictive", choice, quality, ours=True)
    if widths := re.fullmatch(r"turbo-([234])(?:/([234]))?", name):
        keys, values = int(widths[1]), int(widths[2] or widths[1])
        choice = Choice("turbo", key_bits=keys, value_bits=values)
        curve = "turbo" if keys == values else "turbo, mixed widths"
        return Row(name, curve, choice, QUALITY_OF_BITS[min(keys, values)], ours=True)
    raise ValueError(
        f"--codecs has no {name!r}: choose from raw, exact, exact-profile, turbo, turbo-BITS, turbo-KEYS/VALUES "
        "(2, 3 or 4 bits), high, medium, low and QUALITY-no-ids, or say none"
    )


class Codecs(Source):
    def __init__(self, runner: Runner, profile: bytes | None) -> None:
        self._runner = runner
        self._build = fingerprint(Path(_native.__file__).read_bytes())
        self._profile_digest = fingerprint(profile)
        backend = os.environ.get("KVTRIE_BACKEND", "")
        self._without_profile = _native.LocalCodec(runner.geometry, None, backend)
        try:
            self._with_profile = _native.LocalCodec(runner.geometry, profile, backend)
        except ValueError as error:
            raise ValueError(f"cannot use the profile: {error}") from None

    def inputs(self, row: Row) -> Any:
        return self._build, self._profile_digest if row.settings.profile else None

    def code(self, sample: Sample, rows: Sequence[Row]) -> Iterator[Coded]:
        runner = self._runner
        elements = runner.elements(sample.rows)
        # Each head lies in one piece, as in a transformers cache, since the layout bears on the speed.
        source = [(keys.contiguous(), values.contiguous()) for keys, values in runner.layers(elements.cpu())]
        for row in rows:
            choice: Choice = row.settings
            codec = self._with_profile if choice.profile else self._without_profile
            # Zeros, so that decoding pays for no page faults.
            destination: LayerTensors = [(torch.zeros_like(keys), torch.zeros_like(values)) for keys, values in source]
            options = {name: getattr(choice, name) for name in ("key_bits", "value_bits", "hide_tokens")}
            trip = codec.round_trip(str(row.quality), choice.codec, sample.prefix, source, destination, **options)
            decoded = torch.cat([plane.transpose(0, 1).flatten(1) for layer in destination for plane in layer], dim=1)
            counters = ("encode_seconds", "decode_seconds", "frames", "refined_frames", "fallback_frames")
            yield Coded(
                runner.values(decoded).to(sample.rows.device),
                trip.bytes,
                {name: getattr(trip, name) for name in counters},
            )
