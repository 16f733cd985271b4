"""Which releases of vLLM are tested, and whether another has all that the connector reads."""

import dis
import functools
import inspect
import pkgutil
import re
from collections.abc import Iterator
from types import FunctionType
from typing import Any

OLDEST, NEWEST = (0, 32), (0, 36)

_CONNECTORS = "distributed.kv_transfer.kv_connector"
_BEAM_FIELDS = "kv_transfer_params to_beam_search_params vllm_xargs"
_LAYERS = "model_executor.layers.attention"

# By module and class, in every tested release.
_READS = {
    "config:VllmConfig": "attention_config cache_config compilation_config device_config instance_id"
    " kv_transfer_config load_config lora_config model_config num_prefill_lookahead_tokens parallel_config"
    " observability_config scheduler_config speculative_config weight_transfer_config",
    "config:AttentionConfig": "backend use_non_causal",
    "config:CacheConfig": "block_size cache_dtype enable_prefix_caching",
    "config:CompilationConfig": "static_forward_context",
    "config:DeviceConfig": "device_type",
    "config:KVTransferConfig": "kv_connector kv_connector_extra_config kv_load_failure_policy kv_role",
    "config:LoadConfig": "download_dir load_format",
    "config:LoRAConfig": "enable_mixed_moe_lora_format enable_moe_shared_loras enable_tower_connector_lora lora_dtype"
    " target_modules",
    "config:ModelConfig": "architecture disable_sliding_window dtype enable_sleep_mode get_hidden_size hf_config"
    " is_diffusion is_encoder_decoder max_model_len model model_class_overrides model_weights multimodal_config"
    " quantization quantization_config revision runner_type served_model_name trust_remote_code"
    " tokenizer tokenizer_mode tokenizer_revision using_transformers_backend",
    "config:MultiModalConfig": "media_io_kwargs mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_processor_kwargs"
    " video_pruning_method video_pruning_rate",
    "config:ObservabilityConfig": "otlp_traces_endpoint",
    "config:ParallelConfig": "cp_kv_cache_interleave_size decode_context_parallel_size distributed_executor_backend"
    " enable_eplb enable_fault_tolerance eplb_config pipeline_parallel_size prefill_context_parallel_size"
    " tensor_parallel_size use_ubatching worker_extension_cls",
    "config:EPLBConfig": "use_async",
    "config:SchedulerConfig": "scheduler_cls",
    "config:SpeculativeConfig": "draft_model_config method",
    f"{_CONNECTORS}.v1.base:KVConnectorBase_V1": "bind_connector_metadata bind_kv_cache_manager build_connector_meta"
    " build_connector_worker_meta get_block_ids_with_load_errors get_num_new_matched_tokens get_transfer_results"
    " has_pending_block_frees has_pending_push_work on_new_request register_kv_caches request_finished save_kv_layer"
    " register_finished_partial_tail update_connector_output update_state_after_alloc wait_for_save",
    f"{_CONNECTORS}.v1.base:KVConnectorTransferResults": "failed_recving finished_recving",
    "entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": _BEAM_FIELDS,
    "entrypoints.openai.completion.protocol:CompletionRequest": _BEAM_FIELDS,
    "envs": "VLLM_BATCH_INVARIANT environment_variables",
    "lora.request:LoRARequest": "is_3d_lora_weight lora_int_id lora_name lora_path",
    "lora.worker_manager:WorkerLoRAManager": "_load_adapter",
    f"{_LAYERS}.attention:Attention": "attn_type get_attn_backend kv_sharing_target_layer_name sliding_window",
    f"{_LAYERS}.mla_attention:MLAAttention": "get_attn_backend kv_lora_rank",
    "model_executor.layers.linear:QKVParallelLinear": "total_num_kv_heads",
    "model_executor.models.config": "MODELS_CONFIG_MAP",
    "multimodal.inputs:MultiModalFeatureSpec": "identifier mm_position",
    "multimodal.inputs:PlaceholderRange": "length offset",
    "renderers.base:BaseRenderer": "_process_mm_uuids _process_multimodal config",
    "sampling_params:SamplingParams": "extra_args skip_reading_prefix_cache",
    "v1.core.block_pool:BlockPool": "blocks enable_kv_cache_events free_blocks get_num_free_blocks hash_block_size"
    " num_gpu_blocks touch",
    "v1.core.kv_cache_manager:KVCacheManager": "block_pool coordinator evict_blocks get_blocks reset_prefix_cache",
    "v1.core.kv_cache_coordinator:KVCacheCoordinator": "find_longest_cache_hit single_type_managers",
    "v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager": "block_size",
    "v1.core.kv_cache_utils:KVCacheBlock": "block_id is_null",
    "v1.core.sched.output:CachedRequestData": "new_block_ids req_ids",
    "v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads",
    "v1.core.sched.output:SchedulerOutput": "kv_connector_block_state num_scheduled_tokens preempted_req_ids"
    " scheduled_cached_reqs",
    "v1.engine.core:EngineCore": "collective_rpc model_executor set_weight_version",
    "v1.engine.input_processor:InputProcessor": "process_inputs vllm_config",
    "v1.kv_cache_interface:AttentionSpec": "dcp_sharded head_size kv_quant_mode max_tp_shards num_kv_heads",
    "v1.kv_cache_interface:KVCacheConfig": "cache_hit_alignment_tokens kv_cache_groups num_blocks",
    "v1.kv_cache_interface:MambaSpec": "dtypes mamba_type shapes tp_replicated",
    "v1.outputs:KVConnectorOutput": "kv_connector_worker_meta",
    "v1.request:Request": "all_token_ids arrival_time block_hashes cache_salt kv_transfer_params lora_request"
    " kv_hints max_tokens mm_features session_id"
    " num_computed_tokens num_in_flight_tokens num_preemptions num_prompt_tokens num_tokens prompt_embeds"
    " request_id resumable sampling_params status trace_headers update_block_hashes",
    "v1.worker.gpu.model_runner:GPUModelRunner": "reload_weights",
    "v1.worker.gpu_worker:Worker": "apply_model discard finish_weight_update get_draft_model get_model model_runner"
    " reset_weights sleep start_draft_weight_update start_weight_update update_weights vllm_config wake_up",
}

# Release 0.35 moved a group's way of keeping blocks from its spec to its manager.
_READS_BEFORE_35 = {
    "v1.kv_cache_interface:ChunkedLocalAttentionSpec": "attention_chunk_size",
    "v1.kv_cache_interface:KVCacheGroupSpec": "enable_kv_transfer kv_cache_spec layer_names",
    "v1.kv_cache_interface:KVCacheSpec": "block_size dcp_sharded prefix_cacheable",
    "v1.kv_cache_interface:SlidingWindowSpec": "extra_retained_tokens sliding_window",
    "v1.kv_cache_interface:UniformTypeKVCacheSpecs": "kv_cache_specs",
}
_READS_SINCE_35 = {
    "config:LoRAConfig": "enable_embedding_modules",
    "config.kv_transfer:KVCacheAccess": "LEGACY_IPC",
    "lora.request:_TensorLoRARequest": "_lora_tensors",
    "v1.core.single_type_kv_cache_manager:ChunkedLocalAttentionManager.Params": "attention_chunk_size",
    "v1.core.single_type_kv_cache_manager:SlidingWindowManager.Params": "extra_retained_tokens sliding_window",
    "v1.kv_cache_interface:KVCacheGroup": "block_size dcp_sharded enable_kv_transfer kv_cache_specs layer_names"
    " manager_cls manager_config prefix_cacheable",
    "v1.kv_cache_interface:ManagerConfig": "params",
}
_READS_SINCE_36 = {
    "config:VllmConfig": "max_concurrent_batches",
    f"{_CONNECTORS}.v1.base:KVConnectorBase_V1": "requires_piecewise_for_cudagraph wait_for_layer_load",
    "v1.core.kv_cache_manager:KVCacheBlocks": "get_block_ids",
    "renderers.online_renderer": "_OFFLOAD_ONLY_CONNECTORS",
    "v1.kv_cache_interface:ComponentSpec": "max_tp_shards",
    "v1.kv_cache_interface:MambaSpec": "component_specs components slice_for_tp_transfer",
}

# The arguments of Request. Each is in the keys, leaves its request out, or has no part in the KV.
_KNOWN_ARGUMENTS = frozenset(
    {"self", "request_id", "prompt_token_ids", "sampling_params", "pooling_params", "client_index", "arrival_time"}
    | {"prompt_embeds", "prompt_is_token_ids", "mm_features", "lora_request", "cache_salt", "priority", "resumable"}
    | {"trace_headers", "block_hasher", "block_hashes", "session_id", "reasoning_ended", "reasoning_parser_kwargs"}
    | {"abort_immediately", "kv_hints"}
)


def version() -> str:
    import vllm

    return str(vllm.__version__)


def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version())[:2]))


def is_tested() -> bool:
    return OLDEST <= release() <= NEWEST


def reads(of_release: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    """Each class or module that the connector relies on, with one attribute of it."""
    tables = [_READS, _READS_SINCE_35 if of_release >= (0, 35) else _READS_BEFORE_35]
    for table in [*tables, _READS_SINCE_36] if of_release >= (0, 36) else tables:
        yield from ((f"vllm.{owner}", name) for owner, names in table.items() for name in names.split())


def probe() -> list[str]:
    """What keeps the connector from serving the installed release."""
    if release() < OLDEST:
        return ["it is too old"]
    faults = [f"it has no {owner}.{name}" for owner, name in reads(release()) if not _has(owner, name)]
    if not faults:
        hidden = [name for name in new_request_arguments() if not _has("vllm.v1.request:Request", name)]
        faults += [f"its requests take {name}, which may change their KV, and do not show it" for name in hidden]
    return faults


def describe_refusal(reason: object) -> str:
    tested = " to ".join(".".join(map(str, end)) for end in (OLDEST, NEWEST))
    return (
        f"kvtrie is off, and vLLM {version()} runs without it: {reason}. "
        f"This kvtrie is tested with vLLM {tested}, so upgrade kvtrie or install one of those"
    )


def new_request_arguments() -> dict[str, Any]:
    """Those that no tested release has, with their defaults."""
    from vllm.v1.request import Request

    arguments = inspect.signature(Request.__init__).parameters
    return {name: argument.default for name, argument in arguments.items() if name not in _KNOWN_ARGUMENTS}


@functools.cache
def assigned_names(kind: type) -> frozenset[str]:
    """The attributes that the methods of a class and of its bases assign."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if isinstance(member, FunctionType | staticmethod))
    instructions = (instruction for method in methods for instruction in dis.get_instructions(method))
    return frozenset(instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR")


def _has(path: str, name: str) -> bool:
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, name):
        return True
    return isinstance(owner, type) and (
        any(name in inspect.get_annotations(base) for base in owner.__mro__) or name in assigned_names(owner)
    )
