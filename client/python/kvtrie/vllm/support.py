"""Refuses, at start-up, the configurations whose KV the connector could get wrong."""

from typing import Any

from kvtrie.vllm.kv_layout import KVCacheLayout
from kvtrie.vllm.releases import assigned_names, release
from kvtrie.vllm.settings import ConnectorSettings

_PLAIN_SCHEDULERS = ("vllm.v1.core.sched.scheduler.Scheduler", "vllm.v1.core.sched.async_scheduler.AsyncScheduler")


class UnsupportedError(ValueError):
    def __init__(self, what: str, why: str) -> None:
        super().__init__(f"kvtrie cannot serve {what}: {why}")

    def __reduce__(self) -> tuple[type[ValueError], tuple[Any, ...]]:
        return ValueError, self.args


def has_context_parallelism(config: Any) -> bool:
    parallel = config.parallel_config
    return bool(max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1)


def has_unordered_collectives(config: Any) -> bool:
    """Whether some of vLLM's may be under way at any moment, so that a team's could deadlock with them.

    A pipeline's last stage broadcasts tokens that the others receive only steps later. EPLB may have its own thread.
    """
    parallel = config.parallel_config
    return bool(parallel.pipeline_parallel_size > 1 or (parallel.enable_eplb and parallel.eplb_config.use_async))


def check_engine(config: Any, settings: ConnectorSettings) -> None:
    """`config` is a VllmConfig."""
    parallel, speculative = config.parallel_config, config.speculative_config
    check_model(config)
    if speculative is not None and speculative.method == "extract_hidden_states":
        raise UnsupportedError(
            "the method extract_hidden_states", "its cache holds states that another connector takes"
        )
    if parallel.distributed_executor_backend == "external_launcher":
        raise UnsupportedError("the executor external_launcher", "its ranks' schedulers would see different hits")
    if parallel.enable_fault_tolerance:
        raise UnsupportedError("--enable-fault-tolerance", "a step may turn out to have failed after its KV was stored")


def check_layerwise(config: Any, kv_layout: KVCacheLayout, is_in_place: bool) -> None:
    """What a step computes on top of a load that fails must be undone before anything uses it."""
    if release() < (0, 36):
        why = "it needs vLLM 0.36"
    elif config.max_concurrent_batches > 1:
        why = "the next step would be under way by the time a load fails. Give --no-async-scheduling, and no pipeline"
    elif config.speculative_config is not None:
        why = "a draft model may run after vLLM has asked how the loads ended"
    elif not kv_layout.resumes_loads or [section.path for section in kv_layout.sections] != ["rows"]:
        why = "it is only for models whose KV is all rows of full attention"
    elif kv_layout.shares_engine:
        why = "another connector could store what was computed on top of a load that failed"
    elif not is_in_place:
        why = "this GPU's pages are copied through the host"
    else:
        return
    raise UnsupportedError("the setting layerwise", why)


def check_neighbours(outermost: Any, settings: ConnectorSettings) -> None:
    """Beside other connectors. `outermost` is the KVTransferConfig that vLLM itself reads."""
    if outermost.kv_load_failure_policy != "recompute":
        raise UnsupportedError(
            f"inside a {outermost.kv_connector} that fails a request when a load fails",
            'give that "kv_load_failure_policy": "recompute"',
        )
    if settings.loads_lossy_kv and not settings.share_lossy_kv:
        raise UnsupportedError(
            f"the quality {settings.quality} inside a {outermost.kv_connector}",
            "another connector would take lossy KV for exact. Set share_lossy_kv if that is acceptable",
        )


def check_model(config: Any) -> None:
    """Its KV must follow from the tokens before it, and from weights that can be named."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    model, scheduler = config.model_config, config.scheduler_config.scheduler_cls
    if model.runner_type != "generate":
        raise UnsupportedError(f"a {model.runner_type} model", "its KV may depend on the tokens that follow")
    if model.is_diffusion or model.is_encoder_decoder or config.attention_config.use_non_causal:
        raise UnsupportedError(model.architecture, "its attention is not causal")
    if isinstance(scheduler, str) and scheduler.startswith("vllm.") and scheduler not in _PLAIN_SCHEDULERS:
        raise UnsupportedError(model.architecture, f"{scheduler} limits its hits in ways of its own")
    # A user's --no-enable-prefix-caching is harmless, but not that of the model's own hook.
    hook = MODELS_CONFIG_MAP.get(model.architecture)
    if hook and not config.cache_config.enable_prefix_caching and "enable_prefix_caching" in assigned_names(hook):
        raise UnsupportedError(model.architecture, "vLLM turns prefix caching off for it, as for non-causal attention")
