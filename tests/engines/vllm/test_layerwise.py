"""Loads that run inside the step that uses them."""

import pytest
from connector_cases import HAND_OFF, _slow_model  # noqa: F401
from engine_support import prompt
from oracle import Run

from kvtrie.engine import audit
from kvtrie.vllm.pages import PageCall, SectionPages
from kvtrie.vllm.support import has_unordered_collectives


@pytest.fixture
def engine(start, node, monkeypatch):
    """The cluster has 592 tokens of `prompt(600)`."""
    monkeypatch.setattr(audit.Audit, "is_due", False)
    start(node.address).ask(prompt(600))
    engine = start(node.address, caching=True, layerwise=True)
    engine.ask(prompt(10, 9))  # The first request waits for a check of the weights.
    return engine


class _LateLoss:
    """A native call whose last layer loses its rows from token 256 on."""

    def __init__(self, native, spoil):
        self._native, self._spoil = native, spoil

    def __getattr__(self, name):
        return getattr(self._native, name)

    def wait_for_layer(self, layer):
        tokens = self._native.wait_for_layer(layer)
        if layer < 3:
            return tokens
        self._spoil()
        return 256

    def wait(self):
        outcome = self._native.wait()
        return type("Outcome", (), {"tokens": 256, "bytes": outcome.bytes, "seconds": 0.0, "reason": "damaged"})


@pytest.fixture
def late_loss(engine, monkeypatch):
    load = SectionPages.load

    def lose(pages, order):
        call = load(pages, order)
        if not order.is_layerwise:
            return call
        blocks = order.tables[0][256 // 32 :]

        def spoil():
            engine.pages[-1][blocks] = 0

        return PageCall(call.job, call.section, _LateLoss(call.native, spoil))

    monkeypatch.setattr(SectionPages, "load", lose)


def steps_until_computed(engine, run):
    """Returns the loads of the step in which the request is first computed."""
    loads, steps = [], engine.steps
    engine.submit(run)
    while not run.computed:
        engine.step()
        loads = steps[-1].loads
    return loads


def test_a_hit_is_loaded_by_the_step_that_computes_the_rest(start, node, engine):
    run = Run(prompt(600) + prompt(100, 1), params=HAND_OFF)
    assert [load.is_layerwise for load in steps_until_computed(engine, run)] == [True]
    engine.drain()
    assert (run.computed, run.reply["kvtrie_loaded_tokens"], engine.counts["failed_loads"]) == (700 - 592, 592, 0)
    assert start(node.address).ask(run.prompt, params=run.reply).computed == 1


def test_a_node_that_dies_inside_the_step_costs_only_time(node, engine):
    engine.before_load = lambda: (node.process.kill(), node.process.wait())
    run = engine.ask(prompt(600), new_tokens=3)
    assert (run.computed, run.wrong_steps, engine.counts["failed_loads"]) == (8 + 602, 1, 1)


@pytest.mark.usefixtures("late_loss")
@pytest.mark.parametrize("params", [None, HAND_OFF])
def test_what_was_computed_on_a_late_layer_that_failed_is_neither_used_nor_stored(start, node, engine, params):
    run = Run(prompt(600) + prompt(200, 1), params=params)
    steps_until_computed(engine, run)
    assert (run.wrong_steps, run.has_finished, engine.steps[-1].saves) == (1, False, [])
    engine.drain()
    assert run.computed == (800 - 592) + (800 - 256)
    assert start(node.address).ask(run.prompt + prompt(10, 2)).computed <= 10 + 16


@pytest.mark.usefixtures("late_loss")
def test_a_request_with_the_same_prefix_waits_to_hear_how_the_load_ended(engine):
    first, second = engine.submit(Run(prompt(600))), Run(prompt(600) + prompt(40, 1), params={"max_load_tokens": 0})
    engine.core.scheduler.connector._scheduler._requests["1"].lookup.result()
    engine.submit(second)
    engine.drain()
    assert (first.wrong_steps, second.wrong_steps, second.has_finished) == (1, 0, True)


@pytest.mark.usefixtures("late_loss")
def test_a_request_that_is_aborted_during_its_failed_load_leaves_no_wrong_kv(start, node, engine):
    run = Run(prompt(600) + prompt(200, 1))
    engine.after_layers = lambda: engine.core.aborts_queue.put(["1"])
    steps_until_computed(engine, run)
    engine.after_layers = lambda: None
    engine.drain()
    assert (run.wrong_steps, engine.counts["saves"]) == (1, 0)
    assert engine.ask(run.prompt, params={"max_load_tokens": 0}).computed == 800 - 256


def test_a_model_that_skips_a_layers_hook_is_computed_and_later_loads_come_first(engine):
    engine.skipped_hooks = 1
    first = engine.ask(prompt(600))
    assert first.computed == 8 + 600
    engine.reset()
    assert engine.ask(prompt(600)).computed == 8
    assert [load.is_layerwise for step in engine.steps for load in step.loads] == [True, False]


def test_a_load_that_the_connector_fails_to_order_is_computed(engine, monkeypatch):
    monkeypatch.setattr("kvtrie.vllm.loads.Loads.order", lambda *_: 1 / 0)
    run = engine.ask(prompt(600))
    assert (run.computed, run.wrong_steps) == (8 + 600, 1)


def test_a_hand_off_is_loaded_before_its_step(engine):
    assert engine.ask(prompt(593), params={"kvtrie_tokens": 592}).computed == 1
    assert [load.is_layerwise for step in engine.steps for load in step.loads] == [False]


def test_it_keeps_whole_steps_out_of_cuda_graphs():
    from kvtrie.vllm.connector import KVTrieConnector

    needs = KVTrieConnector.requires_piecewise_for_cudagraph
    assert (needs({"layerwise": True}), needs({})) == (True, False)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": "windows"}, "full attention"),
        ({"other_connector": True}, "another connector"),
    ],
)
def test_it_is_refused_where_a_failure_could_not_be_undone(start, node, options, reason):
    with pytest.raises(ValueError, match=reason):
        start(node.address, layerwise=True, **options)


def test_pipelines_and_background_rebalancing_have_collectives_that_a_team_cannot_wait_for(engine, monkeypatch):
    parallel = engine.config.parallel_config
    assert not has_unordered_collectives(engine.config)
    for name, value in (("pipeline_parallel_size", 2), ("enable_eplb", True)):
        with monkeypatch.context() as patch:
            patch.setattr(parallel, name, value)
            assert has_unordered_collectives(engine.config)
