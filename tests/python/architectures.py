"""Small random models, one for each way in which transformers keeps a cache."""

from dataclasses import dataclass, field

import torch
import transformers
from support import WORDS, tiny_config

WINDOW = 24

_MIXED = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": WINDOW}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_STRETCHED = {"rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 96}
_LLAMA3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = _STRETCHED | {"rope_type": "yarn"}
_LATENT = (
    _EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": 32, "kv_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 24}
)
# Prompts are longer than the tokens that it selects. Scores would tie with few heads, or for a padding token's zero
# embedding, and transformers breaks a tie differently at each length.
_INDEXER = {"index_topk": 16, "index_head_dim": 32, "index_n_heads": 24, "pad_token_id": None}
_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
_DELTA_NET |= {"linear_value_head_dim": 8, "head_dim": 24}
_QWEN4 = (
    _DELTA_NET
    | {"layer_types": ["linear_attention", "indexed_attention", "linear_attention"], "hc_count": 2, "hc_lowrank": 8}
    | {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 24, "indexer_budget": 16}
    | {"indexer_compress_ratio": 4}
)
_VISION = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 96}
_VISION |= {"num_heads": 2, "num_attention_heads": 2, "projection_intermediate_size": 32}
_MULTIMODAL_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [1, 1, 1]}}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 500}
_NGRAMS |= {"split_ngram_parts": 2, "num_experts": 4, "shared_expert_intermediate_size": 32}


@dataclass(frozen=True)
class Architecture:
    config_name: str
    changes: dict = field(default_factory=dict)
    pairs: tuple[int, ...] = (12, 12, 12)  # The rotated pairs of each layer of the layout.
    windowed: int = 0  # How many of those layers have a window.
    neighbours: bool = False
    recurrent: bool = False
    indexed: int = 0  # How many layers keep an index with a row for each token.
    pooled: int = 0  # How many streams have a row for each group of tokens.
    inside: str = ""  # The configuration of a vision-language model, of which this is the text model.

    def config(self, **changes):
        text = tiny_config(getattr(transformers, self.config_name), **self.changes | changes)
        if not self.inside:
            return text
        return getattr(transformers, self.inside)(text_config=text.to_dict(), vision_config=dict(_VISION))

    def model(self, dtype=torch.float32, **changes):
        torch.manual_seed(0)
        kind = transformers.AutoModelForImageTextToText if self.inside else transformers.AutoModelForCausalLM
        return kind.from_config(self.config(**changes), dtype=dtype).eval()


ARCHITECTURES = {
    "llama": Architecture("LlamaConfig"),
    "llama-multi-head": Architecture("LlamaConfig", {"num_key_value_heads": 4}),
    "llama-3": Architecture("LlamaConfig", {"rope_parameters": _LLAMA3}),
    "qwen2-yarn": Architecture("Qwen2Config", {"rope_parameters": _YARN}),
    "gpt-neox": Architecture("GPTNeoXConfig", pairs=(3, 3, 3)),
    "cohere": Architecture("CohereConfig", neighbours=True),
    "glm": Architecture("GlmConfig", {"head_dim": 24}, pairs=(6, 6, 6), neighbours=True),
    "gpt2": Architecture("GPT2Config", pairs=(0, 0, 0)),
    "smollm3": Architecture("SmolLM3Config", {"no_rope_layers": [1, 0, 1]}, pairs=(12, 0, 12)),
    "qwen3-moe": Architecture("Qwen3MoeConfig", _EXPERTS | {"num_experts": 4}),
    "deepseek-v3": Architecture(
        "DeepseekV3Config", _LATENT | {"first_k_dense_replace": 1, "rope_parameters": _YARN}, pairs=(8, 8, 8)
    ),
    "deepseek-v3.2": Architecture("DeepseekV32Config", _LATENT | _INDEXER, pairs=(8, 8, 8), indexed=3),
    "glm-5": Architecture(
        "GlmMoeDsaConfig", _LATENT | _INDEXER | {"indexer_types": ["full", "shared", "full"]}, (8, 8, 8), indexed=2
    ),
    "minimax-m3": Architecture(
        "MiniMaxM3VLTextConfig",
        {"layer_types": ["full_attention", "indexed_attention", "indexed_attention"], "head_dim": 24, "rotary_dim": 12}
        | {"mlp_layer_types": ["dense"] * 3, "dense_intermediate_size": 64}
        | {"index_n_heads": 2, "index_head_dim": 24, "index_block_size": 8, "index_topk_blocks": 3},
        indexed=2,
    ),
    "deepseek-v4": Architecture(
        "DeepseekV4Config",
        _EXPERTS
        | _INDEXER
        | {"layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]}
        | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32}, "index_topk": 6}
        | {"num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16}
        | {"n_routed_experts": 4, "sliding_window": WINDOW, "hc_mult": 2, "hc_sinkhorn_iters": 2},
        pairs=(0, 0, 0),
        windowed=3,
        pooled=3,
    ),
    "qwen4": Architecture("Qwen4TextConfig", _QWEN4, pairs=(12,), recurrent=True, pooled=1),
    "mistral": Architecture("MistralConfig", {"sliding_window": WINDOW}, windowed=3),
    "gemma-3": Architecture("Gemma3TextConfig", _MIXED | {"head_dim": 24}, windowed=2),
    "gpt-oss": Architecture(
        "GptOssConfig",
        _MIXED | {"head_dim": 24, "num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": _YARN},
        windowed=2,
    ),
    "llama-4": Architecture(
        "Llama4TextConfig",
        {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0, 1], "head_dim": 24}
        | {"num_local_experts": 2, "intermediate_size_mlp": 128},
        pairs=(0, 12, 12),
        windowed=2,
        neighbours=True,
    ),
    "gemma-4": Architecture(
        "Gemma4TextConfig",
        {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": WINDOW, "num_hidden_layers": 4}
        | {"num_kv_shared_layers": 2, "head_dim": 24, "global_head_dim": 32}
        | {"vocab_size_per_layer_input": len(WORDS), "hidden_size_per_layer_input": 8},
        pairs=(16, 12),
        windowed=1,
    ),
    "qwen3-next": Architecture(
        "Qwen3NextConfig",
        _EXPERTS
        | {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 24}
        | {"num_experts": 4, "shared_expert_intermediate_size": 32, "linear_num_key_heads": 2}
        | {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
        pairs=(3,),
        recurrent=True,
    ),
    "lfm2": Architecture("Lfm2Config", {"layer_types": ["conv", "full_attention", "conv"]}, (12,), recurrent=True),
    "jamba": Architecture(
        "JambaConfig",
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 4},
        pairs=(0,),
        recurrent=True,
    ),
    "falcon-h1": Architecture(
        "FalconH1Config",
        {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
        recurrent=True,
    ),
    "mamba": Architecture("MambaConfig", {"state_size": 4}, pairs=(), recurrent=True),
    "mamba-2": Architecture(
        "Mamba2Config",
        {"state_size": 8, "num_heads": 8, "head_dim": 24, "n_groups": 1, "chunk_size": 16},
        pairs=(),
        recurrent=True,
    ),
}

# Each keeps its cache as one of those above does, but for a detail, so it gets one test and not all.
RELATIVES = {
    "a.x-k2": Architecture("AXK2Config", _LATENT | _INDEXER),
    "hy-v4": Architecture("HYV4Config", _LATENT | _INDEXER | {"hc_mult": 2}),
    "dots3-note": Architecture(
        "Dots3NoteTextConfig",
        _LATENT
        | _INDEXER
        | _MIXED
        | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_q_lora_rank": 32, "swa_kv_lora_rank": 64}
        | {
            "swa_head_dim": 40,
            "swa_qk_nope_head_dim": 24,
            "swa_v_head_dim": 24,
            "shared_experts_intermediate_size": 32,
        },
    ),
    "kolibri-1.1": Architecture(
        "Kolibri1_1Config",
        _EXPERTS
        | _MIXED
        | {"layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"], "head_dim": 32}
        | {"num_attention_heads": 24, "num_key_value_heads": 1, "shared_expert_intermediate_size": 32}
        | {"num_experts": 4, "index_topk": 16, "index_pool_size": 32, "index_compression": 4, "index_num_heads": 24}
        | {"index_num_local_tokens": 4, "index_num_sink_tokens": 2, "pad_token_id": None},
    ),
    "mistral-large-4": Architecture(
        "MistralLarge4TextConfig", _LATENT | _INDEXER | {"no_rope_layers": [1, 0, 1]}, inside="MistralLarge4Config"
    ),
    "glm-5-next": Architecture(
        "Glm5NextTextConfig",
        _LATENT
        | _INDEXER
        | {"layer_types": ["linear_attention", "indexed_attention", "linear_attention"], "qk_rope_head_dim": 0}
        | {"index_kpool": 4, "linear_head_dim": 8, "linear_num_heads": 4, "hc_mult": 2, "hc_sinkhorn_iters": 2},
        inside="Glm5NextConfig",
    ),
    "qwen4-moe": Architecture("Qwen4MoeTextConfig", _QWEN4 | _EXPERTS | _NGRAMS),
    "qwen4-exp": Architecture("Qwen4ExpTextConfig", _QWEN4 | _EXPERTS | _NGRAMS),
    "qwen3.5": Architecture(
        "Qwen3_5TextConfig",
        _DELTA_NET | _MULTIMODAL_ROPE | {"layer_types": ["linear_attention", "full_attention", "full_attention"]},
        inside="Qwen3_5Config",
    ),
    "qwen3-vl": Architecture("Qwen3VLTextConfig", _MULTIMODAL_ROPE | {"head_dim": 24}, inside="Qwen3VLConfig"),
    "nemotron-h": Architecture(
        "NemotronHConfig",
        {"layers_block_type": ["mamba", "attention", "mlp", "attention"], "num_hidden_layers": 4, "head_dim": 24}
        | {"ssm_state_size": 8, "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "chunk_size": 16},
    ),
}
