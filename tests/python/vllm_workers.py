"""The connector's workers over tensors that a test fills itself, with no scheduler."""

import functools
import itertools
import time
from array import array
from types import SimpleNamespace as Record

import torch
from mini_vllm import BLOCK, Attention, Worker, describe

from kvtrie.vllm.identity import Engine
from kvtrie.vllm.messages import Load, Prompt, Result, Save, StateSave, Step
from kvtrie.vllm.settings import ConnectorSettings
from kvtrie.vllm.start import Place, start_worker

_jobs = itertools.count(time.time_ns())


def paged(keys, values):
    """From [head, token, dim] to pages [block, head, token, keys and values]. Block 0 is vLLM's null block."""
    rows = torch.cat([keys, values], dim=-1).unflatten(1, (-1, BLOCK)).transpose(0, 1)
    return torch.cat([torch.zeros_like(rows[:1]), rows]).contiguous()


class Workers:
    def __init__(self, folder, address, layers, width=1, windows=(0,), traits=None, **settings):
        """`layers` are the whole model's pages, of which each rank gets a view. `traits` are those of its modules."""
        traits, heads = traits or {}, layers[0].shape[1]
        is_fp8, mailbox = layers[0].element_size() == 1, []
        self._groups, self._sides = len(windows), []
        for rank in range(width):
            config, cache_config, model = describe(folder, windows, width, (heads,) * len(layers), len(layers[0]))
            config.cache_config.cache_dtype = "fp8" if is_fp8 else "auto"
            size = layers[0].shape[3] // (1 if "kv_lora_rank" in traits else 2)
            for group in cache_config.kv_cache_groups:
                sizes = {"head_size": size, "head_size_v": size}
                mode = {"kv_quant_mode": Record(name="FP8_PER_TENSOR" if is_fp8 else "NONE")}
                vars(group.kv_cache_spec).update(sizes | mode)
            for layer in model.layers:
                layer.attn.__class__ = type(
                    "MLAAttention" if "kv_lora_rank" in traits else "Attention", (Attention,), {}
                )
                for name, trait in traits.items():
                    setattr(layer.attn, name, trait)
            own = [pages.narrow(1, rank * heads // width, max(heads // width, 1)) for pages in layers]
            tensors = dict(zip(config.compilation_config.static_forward_context, own, strict=True))
            gather = functools.partial(_gather, mailbox, rank)
            place = Place(0, rank, lambda one: [one], gather, None, Worker(config, model), Engine("mini"))
            parsed = ConnectorSettings.parse({"address": address} | settings)
            self._sides.append(start_worker(parsed, config, cache_config, tensors, place))

    def save(self, tokens):
        return self._carry_out(Step(saves=[Save(next(_jobs), _prompt(tokens), self._tables(tokens), 0, False, True)]))

    def save_state(self, tokens):
        blocks = dict(enumerate(self._tables(tokens)))
        return self._carry_out(Step(state_saves=[StateSave(next(_jobs), _prompt(tokens), blocks, False)]))

    def load(self, tokens):
        return self._carry_out(Step(loads=[Load(next(_jobs), "", _prompt(tokens), self._tables(tokens), 30, False)]))

    def count(self, series):
        return sum(side._counters._seen.get(series, 0) for side in self._sides)

    def _tables(self, tokens):
        return (list(range(1, 1 + len(tokens) // BLOCK)),) * self._groups

    def _carry_out(self, step):
        """It notes how long the engine's thread was kept."""
        results, began = [], time.perf_counter()
        for side in reversed(self._sides):
            side.begin_step(step)
            side.end_step()
        self.blocked_seconds = time.perf_counter() - began
        for side in self._sides:
            side.close()
            side.collect()
            results += side.report().results
        return functools.reduce(Result.joined, results)


def _prompt(tokens):
    return Prompt(array("I", tokens), "", [])


def _gather(mailbox, rank, own):
    """The ranks run in turn, and the first one last."""
    mailbox.insert(0, own)
    if rank > 0:
        return None
    gathered, mailbox[:] = list(mailbox), []
    return gathered
