"""`kvtrie calibrate --publish` and `kvtrie profiles`, with writers that are already running."""

import json
import logging
import subprocess

import pytest
import torch
from support import prefill, prompt, series, wait_until
from vllm_workers import Workers, paged

from kvtrie.calibration import command
from kvtrie.node_process import PROGRAM
from kvtrie.transformers import connect


def profiles(node, *flags, check=True):
    return subprocess.run([PROGRAM, "profiles", node.address, *flags], capture_output=True, text=True, check=check)


def states(node):
    return [one["state"] for one in json.loads(profiles(node, "--json").stdout)]


def test_a_running_writer_goes_from_exact_to_high_and_back(
    node, model, model_folder, text_file, profile, monkeypatch, caplog
):
    writer, reader, seeds = (
        connect(node.address, model, "high"),
        connect(node.address, model, "high"),
        iter(range(10**6)),
    )

    def is_compressed():
        tokens = prompt(256, next(seeds))
        sent = writer.put(tokens, prefill(model, tokens))
        assert reader.get(tokens).tokens == 192
        return sent.bytes < 256 * 288

    with caplog.at_level(logging.WARNING, "kvtrie"):
        assert not is_compressed()
    assert "KV is stored exactly, because no profile is published" in caplog.text
    assert "No profile is published" in profiles(node).stdout

    measured = {"high": command.Measured(1, 1, {}, {})}
    monkeypatch.setattr(command, "calibrate", lambda *_: (profile.read_bytes(), measured))
    command.run(str(model_folder), text_file, None, "cpu", None, publish=node.address)
    wait_until(is_compressed)
    assert states(node) == ["current"]

    assert "rolled back" in profiles(node, "--roll-back", str(model_folder)).stdout
    wait_until(lambda: not is_compressed())
    assert series(writer.metrics(), "kvtrie_client_profile_changes_total") == 2


@pytest.mark.parametrize("width", [1, 2])
def test_vllms_workers_take_a_published_profile_up(node, model, model_folder, profile, width):
    layers = [paged(layer.keys[0], layer.values[0]) for layer in prefill(model, prompt(320)).layers]
    profiles(node, "--publish", profile)
    sent = Workers(model_folder, node.address, layers, width, quality="high").save(prompt(320))
    assert 0 < sent.bytes < torch.stack(layers).nbytes / 4


def test_what_is_refused_leaves_the_current_profile(node, profile, text_file):
    profiles(node, "--publish", profile)
    for flags, cause in [
        (("--publish", text_file), "not a safetensors"),
        (("--roll-back", "other"), "no current profile"),
    ]:
        refused = profiles(node, *flags, check=False)
        assert refused.returncode == 1
        assert cause in refused.stderr
    assert states(node) == ["current"]
