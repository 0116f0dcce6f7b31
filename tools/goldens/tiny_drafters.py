"""Configs of the tiny drafters, and of the tiny models that hold an MTP head."""

import tiny_configs as tiny
from tiny_configs import FULL, SLIDING, Config

# With no `is_causal`, the sliding layer is causal and the full one sees the whole block. With no `num_target_layers`,
# it fits any tiny model of its width.
DFLASH: Config = tiny.BASE | {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_theta": 1e4,
    "layer_types": [SLIDING, FULL],
    "use_sliding_window": True,
    "sliding_window": tiny.WINDOW,
    "block_size": 4,
    "dflash_config": {
        "mask_token_id": 0,
        "target_layer_ids": [1, 0],
        "input_embedding_scale": 1.5,
        "output_multiplier": 1.25,
        "final_logit_softcapping": 4.0,
    },
}
SELECTOR: Config = {"mask_token_id": 0, "conv_group_size": 16, "selector_rank": 32}
# As Qwen3.8-27B's.
DFLASH2: Config = DFLASH | {
    "architectures": ["DFlash2DraftModel"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "layer_types": [SLIDING, SLIDING],
    "is_causal": False,
    "num_target_layers": 3,
    "dflash_config": SELECTOR
    | {"block_size": 8, "conv_kernel_size": 2, "selector_top_k": 16, "target_layer_ids": [0, 1, 2]},
}
# As Ripple's. Its oracle counts a window from the anchor for every row, so no stream outgrows this one.
DFLASH2_NOPE: Config = DFLASH | {
    "architectures": ["DFlash2DraftModel"],
    "sliding_window": 4096,
    "is_causal": False,
    "no_rope_layers": [1],
    "dflash_config": SELECTOR | {"block_size": 6, "conv_kernel_size": 4, "selector_top_k": 32, "target_layer_ids": [0]},
}


def assistant(target: Config, **settings: object) -> Config:
    own = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "layer_types": [SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": False,
        "final_logit_softcapping": None,
    }
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": target["hidden_size"],
        "text_config": target | own,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        **settings,
    }


ASSISTANT = assistant(tiny.GEMMA4_TEXT)
ASSISTANT_ORDERED = assistant(
    tiny.GEMMA4_SMALL_TEXT, use_ordered_embeddings=True, num_centroids=16, centroid_intermediate_top_k=8
)

QWEN_HEAD: Config = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", FULL],
    "intermediate_size": 64,
    "mtp_num_hidden_layers": 1,
}
QWEN3_5_MTP = tiny.nested(tiny.QWEN3_5_TEXT | QWEN_HEAD, vision_config=tiny.QWEN_VISION)
QWEN3_5_MOE_MTP = tiny.nested(
    tiny.QWEN3_5_MOE_TEXT | QWEN_HEAD | {"num_experts": 3, "shared_expert_intermediate_size": 32},
    vision_config=tiny.QWEN_VISION,
)
NEMOTRON_H_MTP: Config = tiny.NEMOTRON_H | {
    "num_hidden_layers": 3,
    "layers_block_type": ["mamba", "attention", "moe"],
    "n_routed_experts": 3,
    "num_nextn_predict_layers": 1,
    "mtp_layers_block_type": ["attention", "moe"],
}
