"""Shrunk configurations of the model families in docs/models.md. They keep each family's layout of KV."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from engine_support import VOCABULARY
from safetensors.numpy import save_file

_SMALL = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 4096}
_SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64}
_SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "dtype": "bfloat16"}
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "n_group": 1}
_EXPERTS |= {"topk_group": 1, "first_k_dense_replace": 1, "n_shared_experts": 1}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_LATENT |= {"num_attention_heads": 64, "num_key_value_heads": 64, "num_nextn_predict_layers": 1}
_INDEXED = _LATENT | _EXPERTS | {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}


@dataclass(frozen=True)
class Checkpoint:
    architecture: str
    model_type: str
    settings: dict = field(default_factory=dict)

    def save(self, folder):
        """Its weights are never read, but they have a name."""
        folder.mkdir(parents=True, exist_ok=True)
        config = _SMALL | {"architectures": [self.architecture], "model_type": self.model_type} | self.settings
        (folder / "config.json").write_text(json.dumps(config))
        save_file({}, folder / "model.safetensors", {"name": self.architecture})
        return str(folder)


def _eagle3(architecture="Eagle3LlamaForCausalLM", model_type="llama", **settings):
    return Checkpoint(architecture, model_type, {"num_hidden_layers": 1, "draft_vocab_size": VOCABULARY} | settings)


_DEEPSEEK_V3 = Checkpoint("DeepseekV3ForCausalLM", "deepseek_v3", _LATENT | _EXPERTS)
_DEEPSEEK_V4 = Checkpoint(
    "DeepseekV4ForCausalLM",
    "deepseek_v4",
    _EXPERTS
    | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0], "num_hash_layers": 0, "num_key_value_heads": 1}
    | {"num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 128, "o_lora_rank": 128}
    | {"dspark_target_layer_ids": [1, 2], "dspark_block_size": 5, "dspark_markov_rank": 32}
    | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}},
)
_KIMI_K2 = Checkpoint("DeepseekV3ForCausalLM", "kimi_k2", _LATENT | _EXPERTS | {"num_hidden_layers": 4})
_KIMI_K3 = Checkpoint(
    "KimiLinearForCausalLM",
    "kimi_linear",
    _LATENT
    | {"first_k_dense_replace": 2, "mla_use_nope": True, "num_nextn_predict_layers": 0}
    | {
        "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 8, "head_dim": 128}
        | {"short_conv_kernel_size": 4}
    },
)
_QWEN3_5 = Checkpoint(
    "Qwen3_5ForCausalLM",
    "qwen3_5_text",
    {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 256, "mtp_num_hidden_layers": 1}
    | {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "linear_key_head_dim": 64}
    | {"linear_value_head_dim": 64, "mamba_ssm_dtype": "float32"},
)
_DFLASH = Checkpoint(
    "DFlashDraftModel",
    "qwen3",
    {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "sliding_window": 128, "use_sliding_window": True}
    | {"dflash_config": {"target_layer_ids": [1, 3], "mask_token_id": 3}, "num_target_layers": 5, "block_size": 4},
)
_GEMMA4 = Checkpoint(
    "Gemma4ForCausalLM",
    "gemma4_text",
    _ALTERNATING
    | {"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 16, "num_global_key_value_heads": 4}
    | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
)

# By the first column of the page's table: the target, and the draft that has a checkpoint of its own.
FAMILIES = {
    "DeepSeek V3.1, R1": (_DEEPSEEK_V3, None),
    "DeepSeek V3.2": (Checkpoint("DeepseekV32ForCausalLM", "deepseek_v32", _INDEXED), None),
    "DeepSeek V4": (_DEEPSEEK_V4, None),
    "GLM-5": (Checkpoint("GlmMoeDsaForCausalLM", "glm_moe_dsa", _INDEXED), None),
    "Kimi K2.5 to K2.7": (_KIMI_K2, _eagle3("Eagle3DeepseekV2ForCausalLM", "kimi_k2", **_LATENT)),
    "Kimi K3": (_KIMI_K3, None),
    "Qwen3": (Checkpoint("Qwen3ForCausalLM", "qwen3", {"num_hidden_layers": 5}), _DFLASH),
    "Qwen3-VL": (
        Checkpoint(
            "Qwen3VLForConditionalGeneration",
            "qwen3_vl",
            {"text_config": _SMALL | {"rope_parameters": {"rope_type": "default", "mrope_section": [12, 10, 10]}}}
            | {"vision_config": {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 256}},
        ),
        None,
    ),
    "GLM-4.7": (Checkpoint("Glm4MoeForCausalLM", "glm4_moe", _EXPERTS | {"num_nextn_predict_layers": 1}), None),
    "MiniMax M2": (
        Checkpoint(
            "MiniMaxM2ForCausalLM", "minimax_m2", {"num_local_experts": 8, "rotary_dim": 32, "scoring_func": "sigmoid"}
        ),
        None,
    ),
    "Qwen3.5 to 3.8": (_QWEN3_5, None),
    "gpt-oss": (
        Checkpoint("GptOssForCausalLM", "gpt_oss", _ALTERNATING | {"num_local_experts": 8}),
        _eagle3(eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 1]}),
    ),
    "Llama 3": (Checkpoint("LlamaForCausalLM", "llama"), _eagle3()),
    "Llama 4": (
        Checkpoint(
            "Llama4ForCausalLM",
            "llama4_text",
            {"num_hidden_layers": 4, "attention_chunk_size": 512, "num_local_experts": 8, "intermediate_size_mlp": 256},
        ),
        None,
    ),
    "Gemma 4": (
        _GEMMA4,
        Checkpoint(
            "Gemma4AssistantForCausalLM",
            "gemma4_assistant",
            {"backbone_hidden_size": 256, "text_config": _SMALL | _GEMMA4.settings | {"model_type": "gemma4_text"}},
        ),
    ),
    "MiniMax M3": (
        Checkpoint(
            "MiniMaxM3SparseForCausalLM",
            "minimax_m3_vl_text",
            {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "num_local_experts": 8}
            | {"dense_intermediate_size": 256, "shared_intermediate_size": 256, "mlp_layer_types": ["dense", "dense"]}
            | {"layer_types": ["full_attention", "minimax_m3_sparse"]},
        ),
        _eagle3(head_dim=128),
    ),
    "Nemotron 3": (
        Checkpoint(
            "NemotronHForCausalLM",
            "nemotron_h",
            {"hybrid_override_pattern": "M*M-", "num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 128}
            | {"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 64, "n_groups": 8, "expand": 2}
            | {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
            | _EXPERTS,
        ),
        None,
    ),
    "MiMo-V2-Flash": (
        Checkpoint(
            "MiMoV2FlashForCausalLM",
            "mimo_v2_flash",
            {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 0], "layernorm_epsilon": 1e-5}
            | {"num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "swa_head_dim": 192, "swa_v_head_dim": 128}
            | {"swa_num_attention_heads": 16, "swa_num_key_value_heads": 8, "sliding_window_size": 128},
        ),
        None,
    ),
}


@dataclass(frozen=True)
class Row:
    """Of the table in docs/models.md."""

    family: str
    flags: list[str]
    draft: tuple[str, int] | None  # Its method, and how many tokens it drafts.
    paths: list[str]
    hit_tokens: int | None  # None stands for a state's.


def documented_rows():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    table = page.partition("| Family | Flags |")[2].partition("\n\n")[0]
    rows = []
    for line in table.splitlines()[2:]:
        family, flags, draft, paths, hit = (cell.strip() for cell in line.strip("|").split("|"))
        drafted = re.fullmatch(r"`(\w+)`, (\d+)", draft)
        hit_tokens = int(hit) if hit.isdigit() else None
        draft = drafted and (drafted[1], int(drafted[2]))
        rows.append(Row(family, flags.replace("`", "").split(), draft, paths.split(", "), hit_tokens))
    return rows
