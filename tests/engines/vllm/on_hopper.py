"""The connector on vLLM's NVIDIA models and backends. test_families.py runs this in a process of its own."""

from oracle import Run

from oracle_ranks import OracleRanks  # isort: skip
import sys
import time

import pytest
import vllm
from connector_cases import HAND_OFF, _slow_model, node  # noqa: F401
from engine_support import prompt
from families import FAMILIES, documented_rows
from hopper import Hopper
from safetensors.numpy import save_file
from vllm import EngineArgs
from vllm.platforms.interface import DeviceCapability
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend

MEASURE = {"kvtrie": "measure"}
_PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())
_DEFAULTS = vars(_PARSER.parse_args([]))


@pytest.fixture
def start(node, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("KVTRIE_CACHE_DIR", str(tmp_path / "cache"))
    folders = {}

    def start_engine(family, flags="", draft=None, settings=None, **more):
        if family not in folders:
            checkpoints = enumerate(FAMILIES[family])
            folders[family] = [one and one.save(tmp_path / f"{len(folders)}-{at}") for at, one in checkpoints]
        target, drafter = folders[family]
        given = vars(_PARSER.parse_args(flags.split()))
        arguments = {name: value for name, value in given.items() if value != _DEFAULTS[name]}
        if draft:
            arguments["speculative_config"] = {"method": draft[0], "num_speculative_tokens": draft[1], "model": drafter}
        return OracleRanks(target, node.address, arguments | more, **settings or {})

    return start_engine


def floor(tokens, step):
    return tokens - tokens % step


def hit_of(engine, tokens, **more):
    return len(tokens) - engine.ask(tokens, **more).computed


@pytest.mark.parametrize("is_wide", [False, True], ids=["one rank", "wide"])
@pytest.mark.parametrize("row", documented_rows(), ids=lambda row: f"{row.family} {row.flags[-1]} {row.draft}")
def test_each_documented_family_stores_and_hits_from_a_second_engine(start, row, is_wide):
    flags, narrow = " ".join(row.flags), {"tensor_parallel_size": 1, "decode_context_parallel_size": 1}
    widths = {"async_scheduling": is_wide} | ({} if is_wide else narrow)
    with start(row.family, flags, row.draft, **widths) as engine:
        first = engine.ask(prompt(1250), new_tokens=50)
        handed = engine.ask(prompt(1100, 5), params=HAND_OFF).reply
        assert engine.counts["failed_saves"] == 0
    with start(row.family, flags, row.draft, **widths) as engine:
        hits = [hit_of(engine, first.conversation + prompt(50, 1), new_tokens=5)]
        hits.append(hit_of(engine, prompt(1100, 5), params=handed, new_tokens=5))
        layout = engine.layout
    step = layout.boundary_tokens if layout.states else layout.link_tokens
    assert hits == [floor(1299, step), floor(1099, 1 if set(engine.paths) <= {"rows", "draft rows"} else step)]
    assert min(hits) >= 512
    if is_wide:
        assert (engine.paths, None if layout.states else step) == (row.paths, row.hit_tokens)


class TestLayerwise:
    def test_tensor_ranks_each_wait_for_their_own_layers(self, start, monkeypatch):
        monkeypatch.setattr("kvtrie.engine.audit.Audit.is_due", False)
        with start("Llama 3") as engine:
            engine.ask(prompt(600))
        with start("Llama 3", "-tp 2", settings={"layerwise": True}, async_scheduling=False) as engine:
            run = engine.submit(Run(prompt(600)))
            while not run.computed:
                assert not engine.counts["loads"]
                engine.step()
            engine.drain()
            assert (run.computed, engine.counts["loaded_tokens"], engine.counts["failed_loads"]) == (8, 592, 0)

    @pytest.mark.parametrize(("draft", "ahead", "reason"), [(None, True, "async"), (("eagle3", 3), False, "draft")])
    def test_it_is_refused_beside_steps_that_run_ahead(self, start, draft, ahead, reason):
        with pytest.raises(ValueError, match=reason):
            start("Llama 3", draft=draft, settings={"layerwise": True}, async_scheduling=ahead)


class TestDrafts:
    EAGLE = "eagle3", 3

    @pytest.mark.parametrize("backend", ["FLASH_ATTN", "ROCM_ATTN"])
    def test_a_hit_ends_before_a_row_whose_next_token_differs(self, start, monkeypatch, backend):
        monkeypatch.setattr(FlashAttentionBackend, "get_name", _named_at_start(backend))
        with start("Llama 3", draft=self.EAGLE) as engine:
            engine.ask(prompt(600))
        with start("Llama 3", draft=self.EAGLE) as engine:
            assert hit_of(engine, prompt(600)[:320] + prompt(40, 1), params=MEASURE) == floor(
                319, engine.layout.link_tokens
            )
            assert hit_of(engine, prompt(600)[:321] + prompt(40, 1), params=MEASURE) == 320

    def test_other_widths_share_the_drafts_rows_and_a_server_without_one_the_targets(self, start):
        with start("Llama 3", "-tp 4", self.EAGLE) as engine:
            engine.ask(prompt(600))
        for flags, draft in (("-tp 2 --block-size 64", self.EAGLE), ("", None)):
            with start("Llama 3", flags, draft) as engine:
                assert hit_of(engine, prompt(600)) == 592

    def test_another_draft_gets_none_of_its_rows(self, start, tmp_path):
        with start("Llama 3", draft=self.EAGLE) as engine:
            engine.ask(prompt(600))
        save_file({}, tmp_path / "0-1/model.safetensors", {"name": "retrained"})
        time.sleep(0.02)  # A file's times are coarser than the clock.
        with start("Llama 3", draft=self.EAGLE) as engine:
            assert [hit_of(engine, prompt(600), params=params) for params in (None, MEASURE)] == [0, 592]

    def test_a_window_that_is_backed_only_near_a_prompts_end_is_not_stored_for_a_branch(self, start):
        draft, shared = ("dflash", 3), prompt(400)
        with start("Qwen3", draft=draft) as engine:
            first = engine.ask(shared + prompt(500, 1), new_tokens=100)
            assert any(group.is_lazy for group in engine.layout.groups)
        with start("Qwen3", draft=draft) as engine:
            assert hit_of(engine, first.conversation + prompt(30, 2), new_tokens=5) == 960
            engine.ask(shared + prompt(500, 3))
            assert engine.counts["dropped_states"] == 1
        with start("Qwen3", draft=draft) as engine:
            assert hit_of(engine, shared + prompt(10, 4), new_tokens=5) == 0

    def test_a_window_without_its_first_block_goes_only_to_a_prompt_that_is_long_enough(self, start):
        draft, flags = ("dflash", 3), "--block-size 48"
        with start("Qwen3", flags, draft) as engine:
            engine.ask(prompt(525))
        for length, hit in ((525, 480), (511, 480), (510, 0), (490, 480)):  # The third stores the whole window.
            with start("Qwen3", flags, draft) as engine:
                assert hit_of(engine, prompt(525)[:length], new_tokens=3) == hit

    def test_nor_does_vllms_own_cache_get_the_block_that_is_missing(self, start):
        draft, flags = ("dflash", 3), "--block-size 48"
        with start("Qwen3", flags, draft) as engine:
            engine.ask(prompt(525))
        with start("Qwen3", flags, draft, prefix_cache_retention_interval=None) as engine:
            assert [hit_of(engine, prompt(525)[:length], new_tokens=3) for length in (525, 490)] == [480, 336]


class TestHybrids:
    @pytest.mark.parametrize(
        ("family", "flags"),
        [("Qwen3.5 to 3.8", ""), ("Kimi K3", ""), ("Nemotron 3", ""), ("Nemotron 3", '--hf-overrides {"n_groups":1}')],
    )
    def test_states_cross_between_widths_and_end_inside_a_block(self, start, family, flags):
        flags += " --enable-prefix-caching --prefix-match-unit 32"
        for seed, (writers, readers) in enumerate([(4, 1), (1, 8), (8, 2)]):
            with start(family, f"{flags} -tp {writers}") as engine:
                engine.ask(prompt(1100, seed))
            with start(family, f"{flags} -tp {readers}") as engine:
                assert hit_of(engine, prompt(1100, seed) + prompt(50, 9), new_tokens=3) == 1088

    @pytest.mark.parametrize("draft", [None, ("mtp", 3)])
    def test_a_second_turn_hits_as_far_as_in_vllms_own_cache(self, start, draft):
        with start("Qwen3.5 to 3.8", "--enable-prefix-caching", draft) as engine:
            turn = engine.ask(prompt(300), new_tokens=700).conversation + prompt(40, 1)
            own_hit = hit_of(engine, turn, params={"kvtrie": "off"})
        with start("Qwen3.5 to 3.8", "--enable-prefix-caching", draft) as engine:
            assert hit_of(engine, turn) == own_hit == floor(999, engine.layout.boundary_tokens) > 300
            assert engine.counts["stateless_tokens"] == 992 - own_hit

    def test_a_state_that_is_too_fine_for_an_opaque_page_is_counted_and_a_coarser_one_is_stored(self, start):
        flags = "--enable-prefix-caching --prefix-match-unit 16 --kv-cache-dtype fp8_per_token_head"
        with start("Qwen3.5 to 3.8", flags) as engine:
            engine.ask(prompt(1100), new_tokens=3)
            assert (engine.counts["saved_states"], engine.counts["dropped_states"]) == (1, 1)
        with start("Qwen3.5 to 3.8", flags) as engine:
            assert hit_of(engine, prompt(1100)) == floor(1099, engine.layout.hit_tokens) > 0

    def test_a_prefill_server_hands_off_a_state_that_it_has_only_hit(self, start):
        with start("Qwen3.5 to 3.8", "--enable-prefix-caching") as engine:
            engine.ask(prompt(1100), params={"kvtrie": "off"})
            reply = engine.ask(prompt(1100), params=HAND_OFF).reply
        with start("Qwen3.5 to 3.8", "--enable-prefix-caching") as engine:
            assert hit_of(engine, prompt(1100), params=reply) == reply["kvtrie_tokens"] > 0


class TestOpaquePages:
    @pytest.mark.parametrize(
        ("family", "flags", "paths"),
        [
            ("Qwen3", "-tp 2 --kv-cache-dtype int8_per_token_head", ["opaque pages"]),
            ("Qwen3", "--kv-cache-dtype turboquant_4bit_nc", ["rows", "opaque pages"]),
            ("Qwen3", "--kv-cache-dtype fp8 --kv-cache-dtype-skip-layers 1", ["rows", "opaque pages"]),
            ("DeepSeek V3.1, R1", "-tp 2 --prefill-context-parallel-size 2", ["opaque pages"]),
            ("Llama 4", "-tp 2 --kv-cache-dtype int8_per_token_head", ["opaque pages", "states"]),
            ("Gemma 4", "-tp 2 --kv-cache-dtype int8_per_token_head", ["opaque pages", "states"]),
        ],
    )
    def test_any_cache_has_a_path(self, start, family, flags, paths):
        with start(family, flags) as engine:
            first = engine.ask(prompt(1250), new_tokens=50)
        with start(family, flags) as engine:
            assert hit_of(engine, first.conversation + prompt(30, 1)) >= 1280
            assert engine.paths == paths

    @pytest.mark.parametrize(("family", "dtype"), [("Qwen3", "nvfp4"), ("GLM-5", "nvfp4_ds_mla")])
    def test_fp4_on_blackwell_has_a_path(self, start, monkeypatch, family, dtype):
        monkeypatch.setattr(Hopper, "get_device_capability", lambda *_, **__: DeviceCapability(10, 0))
        monkeypatch.setattr("vllm.v1.attention.backends.flashinfer.supports_trtllm_attention", lambda **_: True)
        monkeypatch.setattr("vllm.v1.attention.backends.mla.flashinfer_mla_sparse.use_prims_ts", lambda *_: False)
        for hit in (0, 1280):
            with start(family, f"-tp 2 --kv-cache-dtype {dtype}") as engine:
                assert (hit_of(engine, prompt(1290)), engine.paths) == (hit, ["opaque pages"])

    def test_prompts_that_branch_inside_a_page_share_none_of_it(self, start):
        branches = [prompt(600)[:300] + prompt(300, seed) for seed in (1, 2)]
        for hits in ([0, 256], [576, 576]):
            with start("GLM-5", "--kv-cache-dtype fp8 --no-enable-prefix-caching") as engine:
                assert [hit_of(engine, tokens) for tokens in branches] == hits

    def test_copies_are_stored_once_and_shared_by_all_widths(self, start):
        sizes = []
        for seed, (writers, readers) in enumerate([(1, 4), (4, 2)]):
            with start("GLM-5", f"--kv-cache-dtype fp8 -tp {writers}") as engine:
                engine.ask(prompt(600, seed))
                sizes.append(engine.counts["saved_bytes"])
            with start("GLM-5", f"--kv-cache-dtype fp8 -tp {readers}") as engine:
                assert hit_of(engine, prompt(600, seed)) == 576
        assert sizes[1] == pytest.approx(sizes[0], rel=0.01)

    def test_whatever_may_change_their_layout_changes_their_keys(self, start, monkeypatch):
        def hit(flags=""):
            with start("Qwen3", f"--kv-cache-dtype int8_per_token_head {flags}") as engine:
                return hit_of(engine, prompt(300))

        assert [hit(), hit(), hit("-tp 2"), hit("--block-size 32")] == [0, 256, 0, 0]
        monkeypatch.setenv("VLLM_QWEN3_FP8_SERVICE_HOST", "10.0.0.1")  # As Kubernetes sets for a Service.
        assert hit() == 256
        monkeypatch.setattr(vllm, "__version__", "0.36.1")
        assert hit() == 0
        monkeypatch.setattr(Hopper, "get_device_capability", lambda *_, **__: DeviceCapability(8, 9))
        assert hit() == 0
        monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "LHBNC")
        assert [hit(), hit()] == [0, 256]

    def test_kv_that_may_follow_a_bounded_replay_is_kept_apart(self, start, monkeypatch):
        def loaded():
            with start("DeepSeek V4", "--kv-cache-dtype fp8 --block-size 256") as engine:
                engine.ask(prompt(1100))
                return engine.counts["loaded_tokens"] + engine.counts["stateless_tokens"], engine.paths

        with monkeypatch.context() as replaying:
            for module in ("attention", "compressor"):
                replaying.setattr(f"vllm.models.deepseek_v4.{module}.dsv4_swa_replay_enabled", lambda _: True)
            assert [loaded(), loaded()] == [(0, ["opaque pages"]), (1024, ["opaque pages"])]
        assert loaded() == (0, ["opaque pages", "states"])

    def test_a_window_is_stored_where_a_second_prompt_branches(self, start):
        flags = "--kv-cache-dtype fp8 --block-size 256"
        with start("DeepSeek V4", flags) as engine:
            branches = [prompt(600) + prompt(500, seed) for seed in (1, 2, 3)]
            engine.ask(branches[0])
        with start("DeepSeek V4", flags) as engine:
            assert (hit_of(engine, branches[1]), engine.counts["stateless_tokens"]) == (0, 512)
        with start("DeepSeek V4", flags) as engine:
            assert hit_of(engine, branches[2]) == 512


def _named_at_start(name):
    """vLLM picks its kernels by the backend's true name."""
    return lambda: name if "kvtrie" in sys._getframe(1).f_globals["__name__"] else "FLASH_ATTN"
