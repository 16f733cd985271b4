"""A whole vLLM engine in a child process, on the real CPU kernels."""

import multiprocessing
import os
import traceback
from collections import Counter
from dataclasses import dataclass

import engine_support

os.environ.update(engine_support.ENVIRONMENT)
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.engine.core", "kvtrie.vllm.start"])


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[float]
    params: dict | None
    cached: int

    @property
    def loaded(self):
        return self.params["kvtrie_loaded_tokens"]


def _hide_llvmlite_from_vllm():
    """LMCache imports it. vLLM 0.32 on a CPU reads every global's `__dict__`, which llvmlite takes for a symbol."""
    from llvmlite.binding import ffi

    find_symbol = type(ffi.lib).__getattr__
    type(ffi.lib).__getattr__ = lambda library, name: {} if name == "__dict__" else find_symbol(library, name)


def _serve(pipe, options):
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="WARNING")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    from vllm import LLM, SamplingParams

    def generate(token_ids, params, new_tokens=8, lora=None, **more):
        sampling = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0, extra_args={"kv_transfer_params": params}
        )
        prompt = more if token_ids is None else {"prompt_token_ids": token_ids} | more
        (reply,) = llm.generate(prompt, sampling, lora_request=lora, use_tqdm=False)
        # An engine inside a process steps only while it has requests.
        core = llm.llm_engine.engine_core.engine_core
        while core.scheduler.has_requests():
            core.step_fn()
        output = reply.outputs[0]
        logprobs = [one[token].logprob for token, one in zip(output.token_ids, output.logprobs, strict=True)]
        return Answer(list(output.token_ids), logprobs, reply.kv_transfer_params, reply.num_cached_tokens)

    try:
        _hide_llvmlite_from_vllm()
        llm = LLM(**options)
        if "pipeline_parallel_size" in options:
            llm.collective_rpc("execute_dummy_batch")  # Eager mode skips a warm-up that the stages need.
        pipe.send(None)
        while (call := pipe.recv()) is not None:
            name, arguments, more = call
            try:
                pipe.send((generate if name is None else getattr(llm, name))(*arguments, **more))
            except ValueError:
                pipe.send(RuntimeError(traceback.format_exc()))
        llm.llm_engine.engine_core.shutdown()
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


class Engine:
    def __init__(self, model, kv_transfer_config, **options):
        usual = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 2048}
        usual |= {"kv_cache_memory_bytes": 64 << 20, "enable_prefix_caching": False, "block_size": 32}
        usual |= {"max_num_batched_tokens": 384, "max_num_seqs": 4}
        self._has_failed = False
        self._pipe, theirs = _context.Pipe()
        options = usual | options | {"model": model, "kv_transfer_config": kv_transfer_config}
        self._process = _context.Process(target=_serve, args=(theirs, options))
        self._process.start()
        theirs.close()
        self._receive()

    def generate(self, token_ids, wish="on", **more):
        return self.call(None, token_ids, wish if isinstance(wish, dict) else {"kvtrie": wish}, **more)

    def counters(self):
        """It needs `disable_log_stats=False`."""
        metrics = self.call("get_metrics")
        return Counter({one.name.removeprefix("vllm:"): one.value for one in metrics if hasattr(one, "value")})

    def call(self, name, *arguments, **more):
        """A method of vLLM's LLM. Any exception but a ValueError ends the engine."""
        self._pipe.send((name, arguments, more))
        return self._receive()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure is None and not self._has_failed:
            self._pipe.send(None)
            self._process.join(30)
        self._process.terminate()

    def _receive(self):
        if isinstance(answer := self._pipe.recv(), Exception):
            self._has_failed = True
            raise answer
        return answer
