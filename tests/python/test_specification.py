"""docs/formats.md is enough to read the golden files: spec_decoder follows the page, and shares no code with kvtrie."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from spec_decoder import archive, cards, frame, keys, placement, prompt
from spec_decoder.dtypes import DTYPES
from spec_decoder.geometry import Geometry, Layer, Rope
from spec_decoder.profile import Profile
from spec_decoder.reader import FormatError

TESTS = Path(__file__).parents[1]
GOLDEN = TESTS / "golden" / "format-1"
FIRST_TOKEN = TESTS / "golden" / "format-1-first-token"
ENTRIES = {
    entry["name"]: entry | {"folder": folder}
    for folder in (GOLDEN, TESTS / "golden" / "format-1-scales", FIRST_TOKEN)
    for entry in json.loads((folder / "prompts.json").read_text())
}
TURBO_BY_QUALITY = {1: "turbo-4-4", 2: "turbo-3-3", 3: "turbo-2-2"}


def golden(name, folder=GOLDEN):
    return (folder / name).read_bytes()


@pytest.fixture(scope="module")
def profile():
    return Profile(golden("toy.kvprofile"))


def prompt_of(name):
    entry = ENTRIES[name]
    geometry = entry["geometry"]
    layers = [Layer(**{**layer, "rope": Rope(**layer["rope"])}) for layer in geometry["layers"]]
    return prompt.Prompt(
        Geometry(DTYPES[geometry["dtype"]], layers, geometry["recurrent"]),
        entry["tokens"],
        weights="toy",
        quality=entry["quality"],
        salt=entry["salt"],
        uncalibrated_codec=TURBO_BY_QUALITY[entry["quality"]] if entry["codec"] == "turbo" else "",
        media=[keys.Media(item["begin"], item["end"], bytes(32)) for item in entry["media"]],
    )


class Fetched:
    """What a get fetches, sorted out. Bases follow the tie."""

    def __init__(self, name):
        self.rows, self.state, self.addresses, self.bases = [], [], [], {}
        for index in range(ENTRIES[name]["frames"]):
            data = golden(f"{name}-{index}.frame", ENTRIES[name]["folder"])
            if data.startswith(b"KVTT"):
                self.addresses += cards.parse_tie(data)
                continue
            parsed = frame.parse(data)
            if self.addresses:
                self.bases[parsed.checksum] = parsed
            else:
                (self.state if parsed.codec == frame.Codec.STATE else self.rows).append(parsed)

    def base(self, checksum, address):
        assert address in self.addresses
        return self.bases.pop(checksum)


def address_of(chain):
    """That of a prompt's first segment."""
    return cards.Address(0, 16, placement.home(chain, 0, len(chain.ids)), [chain.link(16)])


@pytest.mark.parametrize("name", ENTRIES)
def test_frames_have_the_prompts_links_and_decode_to_its_rows(name, profile):
    asked, fetched = prompt_of(name), Fetched(name)
    dtype = asked.geometry.dtype
    if ENTRIES[name]["folder"] == FIRST_TOKEN:
        profile = Profile(golden("toy.kvprofile", FIRST_TOKEN))
    rows = prompt.decode(asked, fetched.rows, profile, fetched.base)
    expected = np.frombuffer(golden(f"{name}.rows", ENTRIES[name]["folder"]), dtype.element).reshape(rows.shape)

    assert not fetched.bases, "a base went unused"
    if asked.quality == 0:
        np.testing.assert_array_equal(rows, expected)
    else:
        values, expected = dtype.values(rows), dtype.values(expected)
        errors = np.abs(values - expected) / np.maximum(np.abs(expected), 1)
        assert errors.max() <= (0.125 if dtype.size == 1 else 0.01)
        assert (errors > 0.01).mean() < 1e-4
    state = prompt.decode_state(asked, fetched.state, "text") if fetched.state else b""
    assert state.decode() == ENTRIES[name]["state"]


@pytest.mark.parametrize("name", ["tokens", "token_ids"])
def test_archives_decode_to_their_ids(name):
    # Unlike a model, the golden logits also predict the first token.
    ids = archive.decode(golden(f"{name}.archive"), "toy", logits=lambda _ids: -np.arange(200) / 2)
    assert ids == np.frombuffer(golden("archive.ids"), "<u4").tolist()


@pytest.mark.parametrize("vector", json.loads((TESTS / "common" / "key_vectors.json").read_text()))
def test_links_are_those_of_the_key_vectors(vector):
    layers = [
        Layer(
            *(layer[field] for field in ("heads", "key_dim", "value_dim")),
            Rope(int(layer["neighbours"]), layer["gain"], layer["frequencies"]),
            layer["window"],
        )
        for layer in vector["layers"]
    ]
    dtype = next(dtype for dtype in DTYPES if dtype.name == vector["dtype"])
    chain = prompt.Prompt(
        Geometry(dtype, layers, recurrent=False),
        vector["tokens"],
        quality=keys.QUALITIES.index(vector["quality"]),
        **{field: vector[field] for field in ("weights", "settings", "adapter", "salt")},
    ).chain()
    assert [link.hex() for link in chain.links(0, len(chain.ids))] == vector["links"]


def test_the_tie_holds_the_address_of_the_base():
    assert Fetched("residual").addresses == [address_of(prompt_of("base").chain())]


def test_anchors_lead_to_the_card_of_the_base(profile):
    # Only the data folder has these, and they can be found in its bytes without RocksDB.
    stored = b"".join(path.read_bytes() for path in sorted(GOLDEN.glob("data/*/*.blob")))
    chain = prompt_of("base").chain()
    end = len(chain.ids)
    start = stored.index(b"\1" + profile.hash + chain.link(0) + chain.link(end))
    candidates = {keys.sha256(card)[:16]: card for card in (stored[start : start + size] for size in range(512))}
    anchors = cards.anchors(chain, 0, end)

    [name] = [name for name in candidates if name in stored]
    assert len(anchors) == 2
    assert all(anchor + name in stored for anchor in anchors)
    card = cards.parse_card(candidates[name], name)
    assert (card.address, card.first, card.ids) == (address_of(chain), 0, chain.ids)


def test_a_frame_is_refused_if_damaged_or_of_another_prompt():
    data = golden("raw-0.frame")
    with pytest.raises(FormatError, match="checksum"):
        frame.parse(data[:100] + bytes([data[100] ^ 1]) + data[101:])
    with pytest.raises(FormatError, match="links"):
        prompt.decode(dataclasses.replace(prompt_of("raw"), salt="other"), [frame.parse(data)])
