"""Configs of the tiny models that have an indexer and several residual streams."""

import tiny_configs as tiny
from tiny_configs import FULL, Config

LINEAR = "linear_attention"
# With two heads, a quarter of the scores are exactly zero. The recorded rows are up to 130 budgets deep.
INDEX_HEADS, BUDGET = 2, 32
# mlx-vlm has no rule for ties, so its models have enough heads to make none.
UNTIED_HEADS = 8
# No drafter's recorded round is past this.
WHOLE_BUDGET = 512

QWEN4_EXP_TEXT: Config = (
    tiny.QWEN3_5_TEXT
    | tiny.EXPERTS
    | {
        "model_type": "qwen4_exp_text",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rope_parameters": tiny.QWEN3_5_TEXT["rope_parameters"] | {"mrope_section": [2, 1, 1], "rope_theta": 1e4},
        "shared_expert_intermediate_size": 32,
        "output_gate_type": "sigmoid",
        "hc_count": 4,
        "hc_lowrank": 32,
        "indexer_n_heads": INDEX_HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_compress_ratio": 4,
        "indexer_budget": BUDGET,
        "ple_layer_ids": [3],
        "ple_embed_dim": 128,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50,
        "make_ngram_vocab_size_divisible_by": 16,
        "split_ngram_parts": 4,
        # The prompt has this token just before recorded rows, where it cuts n-grams short.
        "eos_token_id": 122,
    }
)
GLM5_NEXT_TEXT: Config = tiny.BASE | {
    "model_type": "glm5_next_text",
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, "deepseek_sparse_attention", LINEAR],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "indexer_types": ["full"] * 3,
    "pad_token_id": None,
    "num_key_value_heads": 4,
    "intermediate_size": 64,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 0,
    "v_head_dim": 16,
    "index_n_heads": INDEX_HEADS,
    "index_head_dim": 16,
    "index_kpool": 4,
    "index_topk": BUDGET,
    "linear_attn_config": {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -3.0},
    "hc_eps": 1e-3,
    "hc_sinkhorn_iters": 3,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.5,
}
GLM_VISION: Config = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 8,
    "projection_intermediate_size": 8,
    "patch_size": 2,
}


def qwen4_exp(**changes: object) -> Config:
    return tiny.nested(QWEN4_EXP_TEXT | changes, vision_config=tiny.QWEN_VISION)


def glm5_next(**changes: object) -> Config:
    return tiny.nested(GLM5_NEXT_TEXT | changes, vision_config=GLM_VISION)


QWEN4_EXP_UNTIED = qwen4_exp(indexer_n_heads=UNTIED_HEADS)
# Its last layer has no indexer, and takes the choice of the one before.
GLM5_NEXT_UNTIED = glm5_next(
    index_n_heads=UNTIED_HEADS,
    layer_types=[LINEAR] + ["deepseek_sparse_attention"] * 2,
    indexer_types=["full", "full", "shared"],
)
QWEN4_EXP_MTP = qwen4_exp(
    num_hidden_layers=2,
    layer_types=[LINEAR, FULL],
    ple_layer_ids=[1],
    num_experts=4,
    indexer_budget=WHOLE_BUDGET,
    mtp_num_hidden_layers=1,
)
GLM5_NEXT_MTP = glm5_next(
    num_hidden_layers=2,
    layer_types=[LINEAR, "deepseek_sparse_attention"],
    mlp_layer_types=["dense", "sparse"],
    indexer_types=["full"] * 2,
    n_routed_experts=4,
    index_topk=WHOLE_BUDGET,
    num_nextn_predict_layers=1,
)
