"""Ways to wrong KV, to a lost opt-out or to a dead engine. These need the fixtures `start` and `checkpoints`."""

import signal
import subprocess
import time
from unittest.mock import Mock, patch

import pytest
import torch
from connector_cases import HAND_OFF
from engine_support import make_clients_patient, prompt
from oracle import Run

from kvtrie.node_process import PROGRAM
from kvtrie.vllm import costs, held_blocks
from kvtrie.vllm.inheritance import Inheritance
from kvtrie.vllm.loads import Loads
from kvtrie.vllm.pages import SectionPages
from kvtrie.vllm.saves import Saves

LOSSY = {"quality": "high", "codec": "turbo"}


def save_adapter(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(weights)
    (folder / "adapter_config.json").write_text("{}")
    return str(folder)


class Trainer:
    """For --worker-extension-cls."""

    def write_weights(self):
        overwrite(self.get_model())


def overwrite(model):
    with torch.no_grad():
        next(model.parameters()).view(-1)[5000] += 1


def test_an_adapter_is_known_by_its_weights_and_not_by_its_name(start, node, tmp_path):
    def computed(name=None, number=0, weights=None):
        lora = name and (name, number, save_adapter(tmp_path / name, weights))
        return engine.ask(prompt(100), lora=lora).computed

    engine = start(node.address)
    assert [computed("a", 1, b"first"), computed("b", 2, b"second"), computed()] == [100, 100, 100]
    assert computed("copy", 3, b"first") == 4
    # Under the number 1, vLLM still holds the first weights.
    assert [computed("a", number, b"new") for number in (1, 1, 4, 4)] == [100, 100, 100, 4]


def test_an_adapter_that_is_loaded_again_under_its_name_gets_none_of_the_old_ones_blocks(start, node, tmp_path):
    engine = start(node.address, caching=True)
    for number, weights in enumerate((b"first", b"second"), 1):
        assert engine.ask(prompt(100), lora=("a", number, save_adapter(tmp_path / "a", weights))).computed == 100


@pytest.mark.parametrize("shift", [7, -7.0])
def test_kv_at_shifted_positions_reaches_no_other_request(start, node, shift):
    engine, shifted = start(node.address, caching=True), {"mrope_position_delta": shift}
    assert [engine.ask(prompt(700), params=params).computed for params in (shifted, None, shifted)] == [700, 700, 28]
    engine = start(node.address)
    assert [engine.ask(prompt(700), params=params).computed for params in (shifted, None)] == [700, 12]


def test_a_request_with_an_unknown_field_is_left_out_until_that_is_named_harmless(start, node):
    engine = start(node.address, caching=True)
    assert [engine.ask(prompt(100), xargs=xargs).computed for xargs in ({"steer": 1}, {}, {"steer": 2})] == [100] * 3
    assert engine.ask(prompt(100), xargs={"steer": 2}).computed == 4  # From the engine's own cache.
    assert start(node.address).ask(prompt(100), xargs={"session_id": "a"}).computed == 4
    assert start(node.address).ask(prompt(100), xargs={"team": "a"}).computed == 100
    assert start(node.address, harmless_fields="user, team").ask(prompt(100), xargs={"team": "a"}).computed == 4


def test_an_image_under_a_clients_own_name_ends_what_is_shared(start, node):
    engine, images = start(node.address), [(170, 200, "uuid:image-0")]
    assert [engine.ask(prompt(500), images=images, pixels=shown).computed for shown in ("cat", "dog")] == [500, 340]
    engine = start(node.address, trust_media_uuids=True)
    assert [engine.ask(prompt(500), images=images, pixels="cat").computed for _ in range(2)] == [340, 4]
    assert start(node.address).ask(prompt(500), images=images, pixels="dog").computed == 340


def test_an_opt_out_survives_a_router_that_writes_its_own_transfer_params(start, node):
    engine = start(node.address)
    prefill = engine.ask(prompt(300), params=HAND_OFF, xargs={"kvtrie": "off"})
    engine.ask(prompt(300), params=prefill.reply)  # A router that drops `vllm_xargs` passes the reply on.
    assert engine.counts["saves"] == 0
    assert engine.ask(prompt(300)).computed == 300


@pytest.mark.parametrize(("most", "stored"), [(0, 0), (100, 96), (100.0, 96), ("many", 0)])
def test_max_offload_tokens_bounds_what_is_stored(start, node, most, stored):
    engine = start(node.address)
    engine.ask(prompt(700), params={"max_offload_tokens": most}, new_tokens=40)
    assert engine.ask(prompt(700)).computed == 700 - stored
    assert engine.ask(prompt(700), params={"max_load_tokens": most}).computed == 700 - stored


@pytest.mark.parametrize("params", [{"kvtrie_tokens": 299.0}, {"do_remote_prefill": True}])
def test_a_hand_off_is_loaded_whatever_a_router_makes_of_the_promise(start, node, params, monkeypatch):
    engine = start(node.address)
    engine.ask(prompt(300), params=HAND_OFF)
    monkeypatch.setattr(costs.Costs, "prefill_seconds", lambda *_: 0.0)  # No mere hit is worth loading.
    assert [engine.ask(prompt(300), params=given).computed for given in (None, params)] == [300, 1]


def test_a_short_hit_does_not_displace_another_connectors_hand_off(start, node):
    engine = start(node.address, other_connector=True)
    engine.ask(prompt(300)[:100])
    engine.ask(prompt(300), params={"do_remote_prefill": True})
    assert engine.counts["loads"] == 0


def test_a_request_that_opts_out_gets_no_lossy_kv_from_the_engines_own_cache(start, node, monkeypatch):
    start(node.address, **LOSSY).ask(prompt(300))
    engine = start(node.address, caching=True, **LOSSY)
    with monkeypatch.context() as briefly:
        briefly.setattr(torch, "equal", lambda *_: True)  # The oracle would object to lossy rows.
        assert engine.ask(prompt(300)).computed == 60
    assert [engine.ask(prompt(300), params={"kvtrie": "off"}).computed for _ in range(2)] == [300, 12]


def test_reloaded_weights_have_keys_of_their_own_on_every_server(start, node, checkpoints):
    first, retrained = checkpoints
    engine = start(node.address, caching=True)
    engine.ask(prompt(300))
    engine.worker.reload_weights(weights_path=retrained)
    assert engine.reset()
    assert [engine.ask(tokens, weights="new").computed for tokens in (prompt(300), prompt(300, 1))] == [300, 300]

    engine = start(node.address)
    assert [engine.ask(tokens).computed for tokens in (prompt(300), prompt(300, 1))] == [12, 300]
    engine.worker.reload_weights(weights_path=retrained)
    engine.reset()
    assert engine.ask(prompt(300), weights="new").computed == 12
    engine.worker.reload_weights(weights_path=first)
    engine.reset()
    assert engine.ask(prompt(300)).computed == 12


@pytest.mark.parametrize("way", ["reload_weights", "apply_model", "load_weights", "reset_weights"])
def test_new_weights_are_noticed_without_a_reset(start, node, checkpoints, way):
    engine = start(node.address)
    engine.ask(prompt(300))
    runs = [engine.submit(Run(prompt(300, seed), params=HAND_OFF, weights="new")) for seed in (0, 1)]
    time.sleep(0.3)  # For their lookups, so that the next step has a load and a save.
    {
        "reload_weights": lambda: engine.worker.reload_weights(weights_path=checkpoints[1]),
        "apply_model": lambda: engine.worker.apply_model(overwrite),
        "load_weights": lambda: engine.worker.get_model().load_weights([]),
        "reset_weights": lambda: engine.worker.reset_weights(),
    }[way]()
    engine.drain()
    assert [run.computed for run in runs] == [300, 300]
    assert [engine.ask(prompt(300, 2), weights="new").computed for _ in range(2)] == [300, 12]
    engine = start(node.address)
    assert [engine.ask(prompt(300, seed)).computed for seed in (1, 2)] == [300, 300]


def test_weights_that_were_overwritten_unseen_are_noticed_at_the_reset(start, node):
    engine = start(node.address)
    engine.ask(prompt(300))
    overwrite(engine.worker.get_model())
    engine.reset()
    assert [engine.ask(prompt(300), weights="new").computed for _ in range(2)] == [300, 12]


def test_so_are_those_that_are_overwritten_during_a_pause_after_its_reset(start, node):
    engine = start(node.address)
    engine.ask(prompt(300))
    engine.reset()
    for _ in range(3):
        engine.step()
    overwrite(engine.worker.get_model())
    assert engine.ask(prompt(300), weights="new").computed == 300


def test_so_are_those_that_are_overwritten_before_the_first_step(start, node):
    start(node.address).ask(prompt(300))
    engine = start(node.address)
    overwrite(engine.worker.get_model())
    assert engine.ask(prompt(300), weights="new").computed == 300


def test_nothing_is_stored_of_a_request_that_ran_across_an_update_nor_from_its_blocks(start, node):
    engine = start(node.address, caching=True)
    across = engine.submit(Run(prompt(100), new_tokens=300))
    while across.computed < 150:
        engine.step()
    engine.worker.apply_model(overwrite)
    engine.drain()
    assert engine.counts["saved_tokens"] == 96
    # vLLM may have cached that request's blocks anew. Then they are not stored either.
    is_hit = engine.ask(across.conversation).computed < 400
    assert engine.counts["saved_tokens"] == (96 if is_hit else 96 + 400)
    assert start(node.address).ask(across.conversation).computed == 400 - 96


def transfer_weights(engine, version=None, step=1):
    """As a trainer does. It checks that nothing reads the parameters meanwhile."""
    worker, model = engine.worker, engine.worker.get_model()
    worker.weight_transfer_engine = Mock(update_weights=lambda _: [overwrite(model) for _ in range(step)])
    engine.reset()
    worker.start_weight_update()
    with patch("kvtrie.vllm.weights.checksum_of", side_effect=SystemExit):
        engine.step()
        worker.update_weights({})
        engine.step()
    worker.finish_weight_update()
    if version:
        engine.set_weight_version(version)


def test_servers_share_the_kv_of_a_trainers_version_only_if_they_have_its_name_and_its_weights(start, node):
    def computed(version, step):
        engine = start(node.address)
        engine.ask(prompt(300))
        transfer_weights(engine, version, step)
        return engine.ask(prompt(300), weights=f"step {step}").computed

    assert [computed("1", 1), computed("1", 1), computed("1", 2), computed("2", 1)] == [300, 12, 300, 300]
    assert [computed(None, 1), computed(None, 1)] == [300, 300]


def test_a_server_goes_on_after_a_transfer_that_fails(start, node):
    engine = start(node.address)
    engine.worker.weight_transfer_engine = Mock(update_weights=Mock(side_effect=ConnectionError))
    engine.worker.start_weight_update()
    with pytest.raises(ConnectionError):
        engine.worker.update_weights({})
    engine.reset()
    assert [engine.ask(prompt(300), weights="half new").computed for _ in range(2)] == [300, 12]


def test_the_kv_of_one_version_can_be_dropped(start, node, checkpoints):
    def computed(version):
        engine = start(node.address)
        if version:
            transfer_weights(engine, version, int(version))
        return engine.ask(prompt(300), weights=version).computed

    assert [computed(version) for version in ("", "1", "2")] == [300, 300, 300]
    subprocess.run([PROGRAM, "drop", node.address, "--model", f"{checkpoints[0]}@1"], check=True)
    assert [computed(version) for version in ("", "1", "2")] == [12, 300, 12]


@pytest.mark.parametrize("loses_weights", [False, True])
def test_a_server_that_sleeps_touches_no_memory_and_stores_none_of_what_it_wakes_to(start, node, loses_weights):
    engine = start(node.address)
    engine.ask(prompt(300))
    unsaved = engine.run_to_end(Run(prompt(300, 1), new_tokens=100))  # The save of its reply is still to be sent.
    engine.reset()
    engine.worker.sleep(1 + loses_weights)
    for pages in engine.pages:
        pages.zero_()
    if loses_weights:
        overwrite(engine.worker.get_model())
    with patch("kvtrie.vllm.weights.checksum_of", side_effect=SystemExit):
        engine.step()
        engine.worker.wake_up(["kv_cache"])
        engine.step()
    engine.worker.wake_up(["weights"])
    assert engine.ask(prompt(300), weights="lost" * loses_weights).computed == (300 if loses_weights else 12)
    assert start(node.address).ask(unsaved.conversation).computed >= 400 - 288


def test_a_reset_succeeds_while_saves_hold_blocks_and_loses_no_hit(start, node, monkeypatch):
    make_clients_patient(monkeypatch)
    engine = start(node.address, caching=True, timeout=60)
    engine.ask(prompt(100, 1))
    node.process.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as briefly:
            briefly.setattr(costs, "_LOOKUP_SECONDS", (0.01, 0.01))
            run = engine.run_to_end(Run(prompt(300), new_tokens=40))
        engine.step()
        assert engine.blocks_in_use > 0
        assert engine.reset()
        assert engine.blocks_in_use > 0
    finally:
        node.process.send_signal(signal.SIGCONT)
    engine.drain()
    assert engine.ask(run.conversation).computed == 4


def test_no_request_is_preempted_for_blocks_that_a_save_is_about_to_free(start, node, monkeypatch):
    make_clients_patient(monkeypatch)
    monkeypatch.setattr(held_blocks, "_PATIENCE_SECONDS", 60.0)
    monkeypatch.setattr(costs, "_LOOKUP_SECONDS", (0.01, 0.01))
    engine = start(node.address, blocks=52, timeout=60)
    engine.ask(prompt(20))
    node.process.send_signal(signal.SIGSTOP)
    try:
        engine.run_to_end(Run(prompt(380)))
        growing = engine.submit(Run(prompt(1100, 1), new_tokens=400, params={"kvtrie": "off"}))
        for _ in range(420):
            engine.step()
        assert 1100 < growing.computed < 1499
    finally:
        node.process.send_signal(signal.SIGCONT)
    engine.drain()
    assert (engine.preemptions, growing.computed) == (0, 1499)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Loads, "offer"),
        (Loads, "order"),
        (Inheritance, "follow"),
        (Saves, "advance"),
        (Saves, "finish"),
        (costs.Costs, "load_ended"),
        (SectionPages, "load"),
        (SectionPages, "save"),
    ],
)
def test_an_exception_in_a_hook_fails_no_request_and_keeps_no_block(start, node, monkeypatch, caplog, owner, name):
    engine, failures = start(node.address), []
    engine.ask(prompt(300))

    def fail(*_, **__):
        failures.append(name)
        raise RuntimeError("a surprise")

    monkeypatch.setattr(owner, name, fail)
    runs = [engine.submit(Run(prompt(300) + prompt(300, seed), new_tokens=30)) for seed in (1, 2)]
    engine.drain()
    assert failures
    assert all(run.has_finished for run in runs)
    assert "a surprise" in caplog.text


def test_a_token_that_no_key_can_hold_leaves_only_its_request_out(start, node):
    engine = start(node.address)
    assert engine.ask([-1, *prompt(99)]).computed == 100
    assert [engine.ask(prompt(100)).computed for _ in range(2)] == [100, 4]
