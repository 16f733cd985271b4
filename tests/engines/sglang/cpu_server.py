"""SGLang's server, without its package of compiled kernels. Its child processes import this file too.

Triton's interpreter runs SGLang's own kernels where it has any. The scheduler and the radix tree are untouched.
"""

# ruff: noqa: E402

import contextlib
import sys
from types import ModuleType

import torch


class MissingKernels(ModuleType):
    """SGLang imports many kernels that these tests never call."""

    def __getattr__(self, name):
        def fail(*_, **__):
            raise NotImplementedError(f"sgl_kernel.{name}")

        if name.startswith("__"):
            raise AttributeError(name)
        return fail


sys.modules |= {name: MissingKernels(name) for name in ("sgl_kernel", "sgl_kernel.mamba")}
torch.ops.sgl_kernel = sys.modules["sgl_kernel"]

from sglang.kernels.ops.kvcache import cache_move
from sglang.kernels.ops.speculative import cache_locs, eagle, spec_tree
from sglang.launch_server import run_server
from sglang.srt.arg_groups import mamba_hook
from sglang.srt.layers.attention.mamba import causal_conv1d
from sglang.srt.layers.attention.mamba import mamba as mixer
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.pool_host import base, common, mamba, mha
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative import eagle_utils
from triton.runtime import autotuner, interpreter

from kvtrie.sglang import identity


def copy_between_host_and_device():
    """The host's buffers are [page, layer, slot of the page, ...]."""

    def load(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
        for host, device in zip(src_ptrs, dst_ptrs, strict=True):
            device[dst_indices] = host[src_indices // page_size, layer_id, src_indices % page_size]

    def back_up(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
        for index, device in enumerate(src_ptrs):
            buffer, layer = divmod(index, len(src_ptrs) // len(dst_ptrs))
            dst_ptrs[buffer][dst_indices // page_size, layer, dst_indices % page_size] = device[src_indices]

    for pools in (mha, mamba):
        pools.transfer_kv_per_layer_direct_pf_lf, pools.transfer_kv_all_layer_direct_lf_pf = load, back_up
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # SGLang wants 10 GiB to spare.
    common._cuda_host_register = lambda *_: None
    torch.Tensor.pin_memory = lambda tensor: tensor


def read_windows_at_their_own_slots():
    """`torch_native` reads a window's pool at the full pool's slots, which differ after a load from the host."""

    def translated(attend):
        def call(backend, query, output, keys, values, slots, *others, **named):
            if backend.use_sliding_window_kv_pool and named["sliding_window_size"]:
                slots = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.long().flatten()).view_as(slots)
            return attend(backend, query, output, keys, values, slots, *others, **named)

        return call

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        setattr(TorchNativeAttnBackend, name, translated(getattr(TorchNativeAttnBackend, name)))
    identity._MISREAD_WINDOWS = ()


def choose_tritons_kernels():
    for module in (allocation, cache_locs, cache_move, eagle, eagle_utils, spec_tree):
        module._is_cpu, module._is_xpu = False, True  # An XPU has only those for drafts.
    mixer.causal_conv1d_fn = causal_conv1d.causal_conv1d_fn
    mixer.causal_conv1d_update = causal_conv1d.causal_conv1d_update
    mixer.causal_conv1d_fn_triton = causal_conv1d._causal_conv1d_fn_triton
    mixer.causal_conv1d_update_triton = causal_conv1d._causal_conv1d_update_triton
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    torch.cpu.device = contextlib.nullcontext


def complete_tritons_interpreter():
    """It makes integers of some masks and then refuses them, and it cannot time a kernel."""
    memory = interpreter._interpreter
    load, store = memory.load, memory.store
    memory.load = lambda addresses, mask, *others: load(addresses, mask.astype(bool), *others)
    memory.store = lambda addresses, values, mask: store(addresses, values, mask.astype(bool))
    autotuner.Autotuner._bench = lambda *_, **__: [0]


copy_between_host_and_device()
read_windows_at_their_own_slots()
choose_tritons_kernels()
complete_tritons_interpreter()

if __name__ == "__main__":
    run_server(prepare_server_args(sys.argv[1:]))
