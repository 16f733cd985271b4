"""The connector in the official vLLM."""

import shutil
import time
from unittest.mock import Mock

import prometheus_client
import pytest
import torch
from connector_cases import *  # noqa: F403
from connector_cases import HAND_OFF, _slow_model  # noqa: F401
from engine_support import prompt, save_model
from event_subscriber import Events, Subscriber
from oracle import Run
from promise_cases import *  # noqa: F403
from promise_cases import LOSSY, overwrite


@pytest.mark.parametrize("layout", ["LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_kv_crosses_between_page_layouts_and_sizes(start, node, layout):
    start(node.address).ask(prompt(600))
    engine = start(node.address, engine={"layout": layout, "block_size": 64})
    assert engine.ask(prompt(600) + prompt(300, 1)).computed == 900 - 592
    assert start(node.address).ask(prompt(600) + prompt(300, 1)).computed == 4


def test_latent_attention_is_stored_and_loaded(start, node, tmp_path):
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
    model = save_model(tmp_path, "DeepseekV3Config", first_k_dense_replace=4, num_key_value_heads=4, **sizes)
    engine = start(node.address, model, engine={"block_size": 16})
    assert [engine.ask(prompt(600)).computed for _ in range(2)] == [600, 8]


def test_an_fp8_cache_is_stored_apart(start, node):
    start(node.address).ask(prompt(600))
    engine = start(node.address, engine={"kv_cache_dtype": "fp8"})
    assert [engine.ask(prompt(600)).computed for _ in range(2)] == [600, 8]


# With few blocks, requests are preempted. Windowed rows would then be given up.
@pytest.mark.parametrize(("model", "blocks"), [("full", 120), ("windows", 800)])
def test_steps_may_be_scheduled_ahead(start, node, model, blocks):
    engine = start(node.address, model, blocks=blocks, engine={"async_scheduling": True})
    runs = [engine.submit(Run(prompt(300 + seed, seed), new_tokens=400)) for seed in range(6)]
    engine.drain()
    assert min(engine.ask(run.conversation).computed for run in runs) < 20


def test_a_hand_off_waits_for_blocks_that_another_request_computes_in_the_same_step(start, node):
    engine = start(node.address, caching=True)
    engine.ask(prompt(20, 1))
    engine.submit(Run(prompt(257), params={"kvtrie": "off"}))
    second = engine.submit(Run(prompt(257), params=HAND_OFF))
    time.sleep(0.2)  # For its lookup.
    engine.before_layers = lambda: time.sleep(0.3)
    engine.drain()
    assert second.computed == 1
    assert start(node.address).ask(prompt(257)).computed == 1


def test_a_hand_off_has_a_time_to_live_of_its_own(start, node):
    engine = start(node.address, hand_off_ttl=0.5)
    engine.ask(prompt(300), params=HAND_OFF)
    engine.ask(prompt(300, 1))
    assert engine.counts["saved_tokens"] == 299 + 288
    time.sleep(3)
    assert [engine.ask(prompt(300, seed)).computed for seed in (0, 1)] == [300, 12]


def test_the_model_is_known_by_its_contents(start, node, models, tmp_path):
    def computed(model="full", **options):
        return start(node.address, model, **options).ask(prompt(100)).computed

    assert computed() == 100
    assert computed(str(shutil.copytree(models["full"], tmp_path / "copy")), engine={"served_model_name": "x"}) == 4
    assert (
        computed(save_model(tmp_path / "other", initializer_range=0.15, rms_norm_eps=1e-6, tie_word_embeddings=True))
        == 100
    )
    assert computed(engine={"hf_overrides": {"rms_norm_eps": 0.5}}) == 100
    assert computed(engine={"dtype": "float16"}) == 100
    assert computed(weights_id="second") == 100


def test_stored_blocks_are_published_under_vllms_own_hashes(start, node, tmp_path):
    from vllm.config import KVEventsConfig

    events = KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", endpoint="inproc://events")
    engine = start(node.address, caching=True, engine={"kv_events_config": events})
    engine.ask(prompt(900), salt="a")
    assert {event.medium for event in engine.events} == {"GPU"}
    own = {one for event in engine.events for one in event.block_hashes}
    assert len(own) == 900 // 32
    name = engine.core.vllm_config.model_config.served_model_name
    with Events(node.address, tmp_path, name) as published, Subscriber(*published.endpoints) as subscriber:
        subscriber.wait_for(own)


def test_beside_another_connector_it_hands_off_and_reports(start, node):
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

    engine = start(node.address, other_connector=True)
    reply = engine.ask(prompt(300), params=HAND_OFF).reply
    assert engine.ask(prompt(300), params=reply).computed == 1

    registry = prometheus_client.CollectorRegistry()
    kinds = (prometheus_client.Counter, prometheus_client.Gauge, prometheus_client.Histogram)
    types = {kind: lambda *arguments, kind=kind: kind(*arguments, registry=registry) for kind in kinds}
    stats = MultiConnector.build_kv_connector_stats({"KVTrieConnector": dict(engine.counts)})
    MultiConnector.build_prom_metrics(engine.config, types, ["engine"], {0: ["0"]}).observe(stats.to_dict())
    assert registry.get_sample_value("vllm:kvtrie_loaded_tokens_total", {"engine": "0"}) == 299
    assert registry.get_sample_value("kvtrie_client_served_tokens_total", {"engine": "0", "operation": "get"}) == 299


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"qualty": "high"}, "did you mean 'quality'"),
        ({"quality": "high", "profile": "/no/such/file"}, "/no/such/file"),
        ({"engine": {"load_format": "dummy"}}, "weights_id"),
        ({"other_connector": True, "engine": {"policy": "fail"}}, '"kv_load_failure_policy": "recompute"'),
        ({"other_connector": True} | LOSSY, "share_lossy_kv"),
        ({"engine": {"attention_config": {"use_non_causal": True}}}, "not causal"),
    ],
)
def test_what_it_cannot_serve_is_refused_at_start_up(start, node, options, reason):
    with pytest.raises(ValueError, match=reason):
        start(node.address, **options)


def test_a_model_whose_prompt_attends_to_its_own_end_is_refused(start, node, tmp_path):
    with pytest.raises(ValueError, match=r"HrmText.*non-causal"):
        start(node.address, save_model(tmp_path, "HrmTextConfig", head_dim=32, num_key_value_heads=4))


def test_a_layer_says_how_many_heads_it_has(start, node):
    from kvtrie.vllm.rows import heads_of

    layer = start(node.address).worker.get_model().model.layers[0].self_attn
    assert [heads_of(layer, 1, width) for width in (2, 8)] == [2, 2]


def test_a_step_that_fails_stores_nothing(start, node, monkeypatch):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    engine = start(node.address)
    engine.ask(prompt(10))  # The first request waits for a check of the weights.
    engine.submit(Run(prompt(100), params=HAND_OFF | {"kvtrie": "on"}))
    while not (scheduled := engine.core.scheduler.schedule()).num_scheduled_tokens:
        pass
    hooks = get_kv_transfer_group()
    hooks.bind_connector_metadata(scheduled.kv_connector_metadata)
    try:
        raise torch.OutOfMemoryError
    except torch.OutOfMemoryError:
        hooks.wait_for_save()
    assert start(node.address).ask(prompt(100)).computed == 100


class TestFrontEnd:
    @pytest.fixture
    def renderer(self, start, node):
        from vllm.v1.engine.input_processor import InputProcessor

        renderer = Mock(config=start(node.address, mode="off").config)
        InputProcessor(renderer.config, renderer)
        return renderer

    def test_naming_the_connector_lets_no_chat_client_replace_its_rendered_prompt(self, renderer):
        from vllm.renderers import online_renderer

        assert not online_renderer._has_prompt_token_id_reuse_connector(renderer)

    @pytest.mark.parametrize("opt_out", [{"kvtrie": "off"}, {"max_offload_tokens": 0}, {"max_load_tokens": 0}])
    def test_an_opt_out_that_would_not_reach_the_beams_is_refused(self, renderer, opt_out):
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest

        asked = {"prompt": "text", "use_beam_search": True, "n": 2}
        assert CompletionRequest(**asked).to_beam_search_params(8, {}).beam_width == 2
        with pytest.raises(ValueError, match="opt-out beside use_beam_search"):
            CompletionRequest(**asked, vllm_xargs=opt_out).to_beam_search_params(8, {})


def test_weights_that_a_callable_of_collective_rpc_writes_are_noticed(start, node):
    engine = start(node.address)
    engine.ask(prompt(300))
    engine.core.collective_rpc(lambda worker: worker.rank)
    assert [engine.ask(prompt(300)).computed for _ in range(2)][-1] == 12
    engine.core.collective_rpc(lambda worker: overwrite(worker.model_runner.get_model()))
    assert [engine.ask(prompt(300), weights="new").computed for _ in range(3)][::2] == [300, 12]


def test_weights_that_a_worker_extension_writes_are_noticed(start, node):
    engine = start(node.address, engine={"worker_extension_cls": "promise_cases.Trainer"})
    engine.ask(prompt(300))
    engine.core.collective_rpc("write_weights")
    assert [engine.ask(prompt(300), weights="new").computed for _ in range(3)][::2] == [300, 12]
