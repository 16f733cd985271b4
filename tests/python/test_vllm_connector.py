"""The logic of the connector for vLLM, against real nodes."""

import hashlib
import math
import re
import subprocess
import sys
import threading
import time
from array import array
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from connector_cases import *  # noqa: F403
from connector_cases import HAND_OFF, _slow_model, by_cause, status_once  # noqa: F401
from engine_support import cluster, prompt
from mini_vllm import HEADS, MiniVllm, describe, lora_request
from oracle import Run
from promise_cases import *  # noqa: F403
from promise_cases import overwrite, save_adapter
from support import wait_until

from kvtrie import _native
from kvtrie.engine.connection import ModelFacts
from kvtrie.node_process import PROGRAM
from kvtrie.vllm import identity, lookups, releases
from kvtrie.vllm.caches import read_caches
from kvtrie.vllm.costs import Costs
from kvtrie.vllm.groups import read_groups
from kvtrie.vllm.identity import Engine
from kvtrie.vllm.keys import keyed
from kvtrie.vllm.kv_layout import Group, KVCacheLayout, Layer, Section
from kvtrie.vllm.lineage import Lineage, Lineages
from kvtrie.vllm.messages import Prompt
from kvtrie.vllm.pages import PageCall
from kvtrie.vllm.paths import choose_paths, draw_sections
from kvtrie.vllm.request_params import RequestParams
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.state_pages import StatePages
from kvtrie.vllm.tracked import Tracked

prefill_seconds = Costs.prefill_seconds


@pytest.fixture
def checkpoints(tmp_path):
    for name in ("first", "retrained"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(name)
    return str(tmp_path / "first"), str(tmp_path / "retrained")


@pytest.fixture
def start(checkpoints):
    engines = []

    def start_engine(address, model="full", **options):
        engines.append(MiniVllm(checkpoints[0], address, model, **options))
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.close()


@pytest.mark.parametrize("model", ["full", "windows"])
@pytest.mark.parametrize(("writers", "readers"), [(2, 1), (1, 2), (4, 2)])
def test_a_conversation_moves_between_engines_of_other_widths(start, node, model, writers, readers):
    prefill, decode = start(node.address, model, width=writers), start(node.address, model, width=readers)
    first = decode.ask(prompt(600), params=prefill.ask(prompt(600), params=HAND_OFF).reply, new_tokens=1)
    assert first.computed == 1
    second = prefill.ask(prompt(600) + prompt(300, 1), new_tokens=200)
    assert second.computed <= 1099 - 512
    assert decode.ask(second.conversation + prompt(30, 2)).computed <= 1130 - 1024


@pytest.mark.parametrize("heads", [(2, 4, 2), (4, 2, 2), (-2, -4, 2)])
def test_layers_may_differ_in_heads_where_each_rank_holds_one(start, node, heads):
    start(node.address, width=4, heads=heads).ask(prompt(600))
    assert start(node.address, width=4, heads=heads).ask(prompt(600)).computed == 8


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"backend": "ROCM_ATTN"},
        {"backend": "ROCM_ATTN", "model": "windows"},
        {"backend": "ROCM_ATTN", "has_draft": True},
        {"model": "hybrid"},
        {"model": "hybrid", "has_draft": True},
    ],
    ids=str,
)
def test_opaque_pages_and_states_serve_a_hand_off_and_the_next_turn(start, node, options, width):
    prefill, decode = (start(node.address, width=width, **options) for _ in range(2))
    first = decode.ask(prompt(600), params=prefill.ask(prompt(600), params=HAND_OFF).reply, new_tokens=100)
    assert first.computed == 699 - 576
    assert prefill.ask(first.conversation + prompt(30, 1)).computed == 730 - 672
    assert prefill.counts["failed_saves"] + decode.counts["failed_saves"] + decode.counts["dropped_states"] == 0
    assert by_cause(decode, "missed_hand_offs") == {}
    assert start(node.address, width=3 - width, **options).ask(prompt(600)).computed == 600


def test_ranks_and_replicas_count_a_request_once(start):
    with cluster(2, "64MiB") as (node, other):
        wait_until(lambda: all(len(status_once(one)["nodes"]) == 2 for one in (node, other)))
        engine = start(node.address, width=2, has_draft=True)
        assert [engine.ask(prompt(322)).computed for _ in range(2)] == [322, 2]
        assert status_once(node, prompt_tokens=644, reused_tokens=320)["hit_rate"] == pytest.approx(0.5, abs=0.01)
        shown = subprocess.check_output([PROGRAM, "status", other.address], text=True)
    assert "Prefill saved: 320 of 644 prompt tokens (49.7%), about 320.0 s\n" in shown


def test_a_hand_off_from_other_weights_names_both_model_ids(start, node, checkpoints, caplog):
    with caplog.at_level("INFO", "vllm.kvtrie"):
        reply = start(node.address).ask(prompt(300), params=HAND_OFF).reply
    (model,) = status_once(node)["models"]
    assert f"at {node.address} in the mode on, at the quality exact, with the model id {model['id']}" in caplog.text
    with closing(MiniVllm(checkpoints[1], node.address)) as decode:
        assert decode.ask(prompt(300), params=reply).reply["kvtrie_cause"] == "model"
    assert f"prefill has '{model['id']}', and decode has '" in caplog.text


def test_a_hand_off_from_a_dead_cluster_or_whose_load_fails_says_so(start, node):
    engine = start(node.address)
    reply = engine.ask(prompt(300), params=HAND_OFF).reply
    engine.before_load = lambda: (node.process.kill(), node.process.wait())
    causes = [engine.ask(prompt(300), params=reply).reply["kvtrie_cause"] for _ in range(2)]
    assert causes == ["load_failed", "lookup_failed"]


def test_tracing_that_cannot_begin_fails_no_request(start, node, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    engine = start(node.address)
    engine._side.is_traced = True
    assert [engine.ask(prompt(100)).computed for _ in range(2)] == [100, 4]


@pytest.mark.parametrize(("backend", "step"), [("FLASH_ATTN", 16), ("ROCM_ATTN", 32)])
def test_a_drafts_kv_is_keyed_by_the_token_and_the_image_that_follow(start, node, backend, step):
    engine = start(node.address, backend=backend, has_draft=True)
    engine.ask(prompt(600), images=[(416, 50, "cat")])
    hits = [600 - engine.ask(prompt(shared) + prompt(600 - shared, shared)).computed for shared in (320, 321)]
    assert hits == [320 - step, 320]
    assert engine.ask(prompt(600), images=[(416, 50, "dog")]).computed == 600 - 416 + step
    assert engine.ask([2, *prompt(600)[1:]]).computed == 600


@pytest.mark.parametrize(("drafts", "loaded", "cause"), [((True, False), 288, None), ((False, True), 0, "model")])
def test_decode_takes_a_hand_off_unless_it_has_a_draft_that_prefill_lacks(start, node, drafts, loaded, cause):
    prefill, decode = (start(node.address, has_draft=draft, heads=(HEADS,) * (2 + draft)) for draft in drafts)
    reply = decode.ask(prompt(300), params=prefill.ask(prompt(300), params=HAND_OFF).reply).reply
    assert (reply["kvtrie_loaded_tokens"] // 16 * 16, reply.get("kvtrie_cause")) == (loaded, cause)
    assert decode.counts["reused_tokens"] == 0


@pytest.mark.parametrize(
    "options", [{"model": "windows"}, {"backend": "ROCM_ATTN", "width": 2, "caching": True}], ids=str
)
def test_a_gpu_without_kernels_shares_its_kv_through_the_host(start, node, monkeypatch, options):
    in_place = start(node.address, **options)
    monkeypatch.setattr("kvtrie.vllm.start.lacks_kernels", lambda _: True)
    staged = start(node.address, **options)
    for seed, (writer, reader) in enumerate([(staged, in_place), (in_place, staged)]):
        reader.ask(prompt(200, seed))
        reply = writer.ask(prompt(600, seed), params=HAND_OFF).reply
        assert reader.ask(prompt(600, seed), params=reply, new_tokens=40).reply["kvtrie_loaded_tokens"] >= 384
    assert staged.counts["failed_saves"] + staged.counts["failed_loads"] == 0


def test_a_state_is_keyed_by_the_images_before_it(start, node):
    engine = start(node.address, "hybrid")
    computed = [engine.ask(prompt(300), images=[(100, 50, name)]).computed for name in ("cat", "dog", "cat", "dog")]
    assert computed == [300, 300, 12, 12]


def test_a_state_far_behind_the_stored_rows_is_found_and_the_rows_past_it_are_counted(start, node, monkeypatch):
    monkeypatch.setattr(lookups, "_FIRST_STATES", 2)
    engine = start(node.address, "hybrid")
    engine.ask(prompt(100))
    engine.ask(prompt(900))
    assert engine.ask(prompt(800) + prompt(100, 1)).computed == 900 - 96
    assert engine.counts["stateless_tokens"] == 800 - 96


def test_a_requests_own_saves_keep_neither_its_state_nor_its_last_rows_out(start, node, monkeypatch):
    engine = start(node.address, "hybrid", blocks=30)
    engine.ask(prompt(10))
    with monkeypatch.context() as slow:
        slow.setattr(PageCall, "done", False)
        engine.run_to_end(Run(prompt(380)))
    engine.drain()
    assert start(node.address, "hybrid").ask(prompt(380)).computed == 380 - 352


def test_a_state_whose_load_has_failed_is_stored_again(start, node):
    start(node.address, "hybrid").ask(prompt(300))
    engine = start(node.address, "hybrid")
    engine.before_load = lambda: subprocess.run([PROGRAM, "drop", node.address, "--tenant", "default"], check=True)
    assert engine.ask(prompt(300)).computed == 300
    assert start(node.address, "hybrid").ask(prompt(300)).computed == 12


def test_no_state_is_copied_on_the_engines_thread(start, node, monkeypatch):
    threads, pieces = set(), StatePages._pieces
    monkeypatch.setattr(StatePages, "_pieces", lambda *given: threads.add(threading.get_ident()) or pieces(*given))
    engine = start(node.address, "hybrid")
    assert [engine.ask(prompt(300)).computed for _ in range(2)] == [300, 12]
    assert threads
    assert threading.get_ident() not in threads


def test_windowed_rows_that_are_given_up_are_counted(start, node):
    engine = start(node.address, "windows", blocks=45)
    engine.ask(prompt(380))
    assert engine.counts["dropped_windows"] == 1


def test_the_log_says_which_path_each_group_takes(start, node, caplog):
    caplog.set_level("INFO")
    start(node.address, "hybrid", backend="ROCM_ATTN")
    assert "2 layers of cache group 0 as opaque pages, at exact, since its backend is ROCM_ATTN" in caplog.text
    assert "1 layers of cache group 1 as states" in caplog.text


def test_a_change_on_one_rank_keeps_every_rank_from_storing_under_the_old_keys(start, node):
    engine = start(node.address, width=2)
    engine.ask(prompt(10))
    engine.submit(Run(prompt(300), params=HAND_OFF, weights="new"))
    wait_until(lambda: engine.has_looked_up)  # So that the next step computes it.
    engine.workers[0].apply_model(overwrite)
    engine.workers[1].apply_model(lambda model: None)
    engine.drain()
    assert (engine.counts["failed_saves"], engine.counts["saved_bytes"]) == (1, 0)


@pytest.mark.parametrize("is_during_load", [False, True])
def test_an_adapter_that_is_rewritten_before_its_first_request_is_left_out(start, node, tmp_path, is_during_load):
    engine, lora = start(node.address), ("a", 1, save_adapter(tmp_path / "a", b"first"))
    run = Run(prompt(100), lora=lora)

    def rewrite(*_):
        time.sleep(0.02)  # A file's times are coarser than the clock.
        save_adapter(tmp_path / "a", b"second")

    engine.worker.read_adapter = rewrite if is_during_load else engine.worker.read_adapter
    engine.worker.model_runner.lora_manager._load_adapter(lora_request(*lora))
    if not is_during_load:
        rewrite()
    engine.run_to_end(run)
    engine.drain()
    assert start(node.address).ask(prompt(100), lora=lora).computed == 100


def test_an_engine_whose_checkpoint_was_rewritten_after_it_began_has_keys_of_its_own(start, node, monkeypatch, caplog):
    start(node.address).ask(prompt(100))
    began = time.time_ns() - 60 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: began)
    engine = start(node.address)
    assert [engine.ask(prompt(100), weights="other").computed for _ in range(2)] == [100, 4]
    assert "may have changed since the engine started" in caplog.text


def paths_of(config, cache_config, model, pages):
    tensors = dict.fromkeys(config.compilation_config.static_forward_context, pages)
    caches = read_caches(config, cache_config, read_groups(config, cache_config), tensors, model)
    return choose_paths(config, caches, 1, False, lambda own: [own])


def test_a_kind_of_attention_that_is_not_known_to_be_causal_is_refused(tmp_path):
    config, cache_config, model = describe(tmp_path, [0], 1)
    model.layers[1].attn.__class__ = type("PrefillPrefixLMAttention", (type(model.layers[1].attn),), {})
    with pytest.raises(ValueError, match="does not know a PrefillPrefixLMAttention to be causal"):
        paths_of(config, cache_config, model, torch.zeros(2, 2, 32, 16))


class TestIdentity:
    def draw(self, folder, engine=None, **changes):
        config, cache_config, model = describe(folder, [0], 1)
        vars(config.model_config).update(changes)
        paths, settings = (
            paths_of(config, cache_config, model, torch.zeros(2, 2, 32, 16)),
            ConnectorSettings(address="a:1"),
        )
        _, media, (rows,) = draw_sections(config, settings, engine or Engine("0.36.0"), [], paths, lambda own: [own])
        return SimpleNamespace(model=rows.model, media_settings=media)

    def test_a_usual_server_has_the_keys_of_the_first_release(self, checkpoints):
        facts = self.draw(checkpoints[0]).model
        assert facts.checkpoint == hashlib.sha256(hashlib.sha256(b"first").digest()).hexdigest()
        assert facts.settings == (
            '{"config": {"windows": [0]}, "disable_sliding_window": null, "dtype": "torch.bfloat16", "engine": "vllm",'
            ' "in_transformers": false, "media_io_kwargs": null, "mm_processor_kwargs": null, "model_class_overrides":'
            ' null, "quantization": null, "quantization_config": null, "scales": [[1.0, 1.0], [1.0, 1.0], [1.0, 1.0]],'
            ' "video_pruning_method": null, "video_pruning_rate": null}'
        )

    def test_all_else_that_decides_the_kv_is_keyed(self, checkpoints):
        folder = checkpoints[0]
        drawn = [self.draw(folder), self.draw(folder, architecture="MistralForCausalLM")]
        drawn += [self.draw(folder, Engine(version, is_tested=False)) for version in ("0.37.0", "0.38.0")]
        drawn.append(self.draw(folder, Engine("0.36.0", is_batch_invariant=True)))
        for code in ("one", "other"):
            Path(folder, "modeling.py").write_text(code)
            drawn.append(self.draw(folder, trust_remote_code=True, using_transformers_backend=lambda: True))
        assert len({one.model.settings for one in drawn}) == len(drawn)

    def test_a_processors_settings_key_images_and_not_text(self, checkpoints):
        drawn = []
        for size, dtype in ((224, None), (448, None), (448, "fp8")):
            Path(checkpoints[0], "preprocessor_config.json").write_text(f'{{"size": {size}}}')
            media = SimpleNamespace(mm_encoder_attn_dtype=dtype, mm_encoder_fp8_scale_path=None)
            drawn.append(self.draw(checkpoints[0], multimodal_config=media))
        assert (len({one.media_settings for one in drawn}), len({one.model for one in drawn})) == (3, 1)


def test_a_growing_request_has_each_token_read_once():
    class Tokens(list):
        read = 0

        def __getitem__(self, part):
            self.read += len(super().__getitem__(part))
            return super().__getitem__(part)

    request = SimpleNamespace(all_token_ids=Tokens(range(1000)), num_prompt_tokens=900, mm_features=[])
    tracked = Tracked(request, RequestParams(), "")
    assert [len(tracked.prompt(length).tokens) for length in (899, 256, 512, 1000)] == [899, 256, 512, 1000]
    assert request.all_token_ids.read == 1000
    request.all_token_ids[899], request.num_prompt_tokens = 7, 899
    assert tracked.prompt(900).tokens[-1] == 7


@pytest.mark.parametrize(("path", "leaves"), [("rows", False), ("draft rows", True)])
def test_only_the_models_own_windows_excuse_a_predictive_hit_from_leaving_its_last_tokens(path, leaves):
    facts, settings = ModelFacts("m", "w", ""), ConnectorSettings(address="a:1", quality="high")
    full = Section("rows", facts, "bfloat16", (Layer("a", 0, 1, 8, 8),))
    windowed = Section(path, facts, "bfloat16", (Layer("b", 1, 1, 8, 8, window=64),))
    layout = KVCacheLayout(facts, (Group(16), Group(16, window=64)), (full, windowed), 1, False)
    assert layout.leaves_last_tokens(settings) == leaves


def test_every_attribute_that_is_read_with_a_default_is_one_that_each_release_is_probed_for():
    probed = {name for release in ((0, 32), (0, 36)) for _, name in releases.reads(release)}
    asked = {*identity._LORA_OPTIONS, *identity._MEDIA_OPTIONS}
    for file in Path(releases.__file__).parent.glob("*.py"):
        asked |= set(re.findall(r'(?:getattr|hasattr)\([^"\n]*?"(\w+)"', file.read_text()))
    # Without these, a layer counts as having no copies, and a checkpoint as being of the revision that was asked for.
    assert asked - probed == {"qkv_proj", "_commit_hash"}


def test_images_one_bit_apart_share_only_the_text_before_them(node):
    section = Section("rows", ModelFacts("m", "weights", ""), "float32", (Layer("attn", 0, 1, 2, 2),))
    client = section.connect(ConnectorSettings(address=node.address))
    pages = _native.Pages(client, [(torch.ones(1, 1, 48, 2), torch.ones(1, 1, 48, 2))], [0], 1)

    def showing(digest):
        return keyed(section, Prompt(array("I", range(48)), "", [(20, 30, digest.to_bytes(32))]))

    stored = int.from_bytes(bytes(range(32)))
    assert client.put(showing(stored), pages, array("I", [0]), _native.Provenance("exact", 0), 30).wait().tokens == 48
    assert {client.lookup(showing(stored ^ 1 << bit), 30).wait().tokens for bit in range(256)} == {16}
    assert client.lookup(showing(stored), 30).wait().tokens == 48
    with pytest.raises(ValueError, match="no page 1 in a pool of 1"):
        client.get(showing(stored), pages, array("I", [1]), 30)


def test_a_cpus_keys_are_read_transposed(tmp_path):
    config, cache_config, model = describe(tmp_path, [0], 1)
    module = model.layers[0].attn
    module.get_attn_backend, module.isa = lambda: SimpleNamespace(get_name=lambda: "CPU_ATTN"), "vec"
    pages = torch.arange(2048.0).view(2, 2, 32, 16)
    rows = paths_of(config, cache_config, model, pages).rows["layers.0.attn"]
    page, head, token, dim = 1, 1, 5, 3
    assert rows.keys[page, head, token, dim] == 1024 + 512 + dim * 32 + token
    assert rows.values[page, head, token, dim] == 1024 + 512 + 256 + token * 8 + dim
    module.isa = "amx"
    assert list(paths_of(config, cache_config, model, pages).blocks) == ["layers.0.attn"]


def test_a_hit_inherits_the_worst_of_its_blocks():
    lineages = Lineages(4)
    lineages.mark([1, 2], Lineage(decoded_tokens=500))
    lineages.mark([2], Lineage(is_foreign=True))
    assert [lineages.worst(blocks, 64) for blocks in ([], [0, 1], [1, 2])] == [(0, False), (64, False), (64, True)]


class TestCosts:
    @pytest.fixture
    def costs(self, monkeypatch):
        """A millisecond for each token at the start of a prompt, and twice that at token 6,000."""
        monkeypatch.setattr(Costs, "prefill_seconds", prefill_seconds)
        self.now = 0.0
        costs = Costs(hidden_size=1000, timeout=30, clock=lambda: self.now)
        assert costs.prefill_seconds(0, 10) == math.inf
        for number in (1, 2):  # The second is scheduled while the first runs.
            costs.step_began(number, [(0, 600)])
        for number in (1, 2):
            self.now += 0.63
            costs.step_ended(number)
        return costs

    def test_a_report_that_comes_a_step_early_ends_only_the_oldest_step(self, costs):
        costs.step_began(3, [(0, 1)])
        costs.step_began(4, [(0, 600)])
        for seconds in (0.01, 0.63):
            self.now += seconds
            costs.step_ended(4)
        assert costs.prefill_seconds(0, 600) == pytest.approx(0.63)

    def test_later_tokens_cost_more(self, costs):
        assert costs.prefill_seconds(5950, 6050) == pytest.approx(0.2)
        assert costs.deadline(5950, 6050) == pytest.approx(0.2 + costs.step_seconds)

    def test_a_slow_link_is_worth_it_only_for_long_prompts_and_without_a_queue(self, costs):
        costs.load_ended(1000, 1.5)
        assert costs.worth_loading(0, 2000, backlog=0) == 0
        assert costs.worth_loading(0, 8000, backlog=0) == 8000
        assert costs.worth_loading(0, 8000, backlog=4000) == 0

    def test_a_load_is_cut_to_what_arrives_in_time(self, costs):
        costs.load_ended(1000, 1.5)
        assert costs.worth_loading(0, 100_000, backlog=0) == 20_000
        assert costs.worth_loading(0, 100_000, backlog=0, unit=None) == 0

    def test_latency_rules_short_hits_out(self, costs):
        for tokens in (1000, 4000):
            costs.load_ended(tokens, 0.1 + tokens * 1e-5)
        assert [costs.worth_loading(0, end, backlog=0) for end in (64, 128)] == [0, 128]

    def test_a_busy_engine_waits_for_lookups_only_while_they_find_enough(self, costs):
        assert costs.lookup_patience(0, 1000, step_seconds=0.1) > 0
        costs.lookup_ended(asked=1000, found=50)
        assert costs.lookup_patience(0, 1000, step_seconds=0.1) == 0
        assert costs.lookup_patience(0, 1000, step_seconds=0) > 0
        assert [costs.worth_loading(0, end, 0, step_seconds=0.1) for end in (64, 128)] == [0, 128]

    def test_a_slow_cluster_is_tried_again(self, costs):
        costs.load_ended(0, 5.0)
        assert costs.worth_loading(0, 1000, backlog=0) == 0
        self.now += 21
        assert costs.worth_loading(0, 1000, backlog=0) == 1000


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({}, "needs the setting 'address'"),
        ({"address": "a:1", "Mode": "on"}, "did you mean 'mode'"),
        ({"address": "a:1", "mode": "readonly"}, "one of off, shadow, read_only, on"),
        ({"address": "a:1", "timeout": "5"}, "a positive number"),
        ({"address": "a:1", "threads": True}, "a positive whole number"),
    ],
)
def test_a_wrong_setting_is_named(given, reason):
    with pytest.raises(ValueError, match=reason):
        ConnectorSettings.parse(given)
