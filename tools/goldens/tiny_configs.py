"""Configs of the tiny models, in the spellings that publishers use. Each turns on what is special to its family."""

from typing import Any

Config = dict[str, Any]

VOCABULARY = 256
WINDOW = 24
SLIDING, FULL = "sliding_attention", "full_attention"

BASE: Config = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "bfloat16",
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
LLAMA: Config = BASE | {"model_type": "llama", "rope_theta": 50000.0, "rope_scaling": LLAMA3}
LLAMA_BIASED: Config = LLAMA | {
    "rope_scaling": {"type": "linear", "factor": 4.0},
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": True,
    "num_key_value_heads": 1,
    "torch_dtype": "float16",
}
# Wide enough for groups of 128, and with enough matrices for every pair of width and group.
LLAMA_WIDE: Config = LLAMA | {"hidden_size": 128, "num_hidden_layers": 3}
# Two FP8 blocks each way, the second one short.
LLAMA_RAGGED: Config = LLAMA | {"hidden_size": 160, "intermediate_size": 192, "num_hidden_layers": 1}

QWEN2: Config = BASE | {
    "model_type": "qwen2",
    "hidden_size": 96,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "max_window_layers": 1,
}
del QWEN2["head_dim"]
QWEN3: Config = BASE | {
    "model_type": "qwen3",
    "rope_theta": 1e6,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096},
}
EXPERTS: Config = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_MOE: Config = (
    BASE
    | EXPERTS
    | {
        "model_type": "qwen3_moe",
        "rope_theta": 1e6,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [0],
    }
)
# Whole FP8 blocks, which transformers insists on.
QWEN3_MOE_BLOCKS: Config = QWEN3_MOE | {
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "num_key_value_heads": 4,
    "num_experts": 3,
    "moe_intermediate_size": 256,
    "mlp_only_layers": [],
    "norm_topk_prob": False,
    "tie_word_embeddings": True,
}

QWEN3_5_TEXT: Config = BASE | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
QWEN3_5_MOE_TEXT: Config = (
    QWEN3_5_TEXT
    | EXPERTS
    | {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", FULL],
        "shared_expert_intermediate_size": 64,
    }
)
QWEN_VISION: Config = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
}

GEMMA4_TEXT: Config = BASE | {
    "model_type": "gemma4_text",
    "layer_types": [SLIDING, FULL],
    "sliding_window": WINDOW,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 5.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
}
GEMMA4_SMALL_TEXT: Config = GEMMA4_TEXT | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}

GEMMA4_MOE_TEXT: Config = GEMMA4_TEXT | {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "intermediate_size": 64,
}
# As published, it leaves out its layers' types, its rotary bases and its context.
GEMMA3_TEXT: Config = BASE | {
    "model_type": "gemma3_text",
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 48,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}
del GEMMA3_TEXT["max_position_embeddings"]
VISION: Config = {
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}

GPT_OSS: Config = BASE | {
    "model_type": "gpt_oss",
    "layer_types": [SLIDING, FULL],
    "sliding_window": WINDOW,
    "intermediate_size": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "experts_per_token": 2,
    "initial_context_length": 4096,
    "swiglu_limit": 1.25,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096, "truncate": False},
}
MISTRAL: Config = BASE | {"model_type": "mistral", "rope_theta": 1e6, "sliding_window": WINDOW}
MINISTRAL3: Config = BASE | {
    "model_type": "ministral3",
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 256.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
PHI3: Config = BASE | {
    "model_type": "phi3",
    "pad_token_id": 0,
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "partial_rotary_factor": 0.75,
    "sliding_window": 1500,
    "original_max_position_embeddings": 8192,
    "rope_theta": 1e4,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + pair / 8 for pair in range(12)],
        "long_factor": [1.0 + 3 * pair for pair in range(12)],
    },
}
del PHI3["head_dim"]
# With this change, a stream of the goldens' length takes the long factors.
PHI3_LONG: Config = {"original_max_position_embeddings": 64}
SMOLLM3: Config = BASE | {
    "model_type": "smollm3",
    "no_rope_layers": [1, 0],
    "no_rope_layer_interval": 2,
    "rope_theta": 5e6,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
}

NEMOTRON_H: Config = BASE | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 5,
    "layers_block_type": ["mamba", "moe", "attention", "mamba", "mlp"],
    "layer_norm_epsilon": 1e-5,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 32,
    "conv_kernel": 4,
    "chunk_size": 32,
    "use_conv_bias": True,
    "use_bias": False,
    "mamba_proj_bias": False,
    "mlp_bias": False,
    "attention_bias": False,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
}

RICURSIVE: Config = BASE | {
    "model_type": "ricursive",
    "layer_types": [SLIDING, FULL],
    "sliding_window": WINDOW,
    "rope_theta": 1e4,
    "embed_scale": 8.0,
    "use_valres": True,
    "use_gated_attention": True,
    "ffn_clamp_threshold": 1.5,
}


def nested(text: Config, **others: Any) -> Config:
    """The config of a multimodal model around `text`."""
    shared = {key: text[key] for key in ("tie_word_embeddings", "torch_dtype", "vocab_size")}
    return {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, **shared, **others}


# Rotary settings at published sizes, whose frequencies are compared one by one.
ROTARY_BASE: Config = LLAMA | {"num_hidden_layers": 1, "head_dim": 128, "max_position_embeddings": 131072}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 4096,
    "short_factor": [1 + pair / 37 for pair in range(64)],
    "long_factor": [1.0 + pair for pair in range(64)],
}
ROTARIES: list[Config] = [
    ROTARY_BASE | {"rope_theta": theta, "rope_scaling": scaling}
    for theta, scaling in [
        (1e6, None),
        (1e4, {"type": "linear", "factor": 3.0}),
        (5e5, LLAMA3 | {"original_max_position_embeddings": 8192}),
        (1e6, YARN),
        (1.5e5, YARN | {"truncate": False, "beta_fast": 24.0, "beta_slow": 2.0, "attention_factor": 1.3}),
        (1e4, YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}),
        (1e4, LONGROPE),
    ]
]
