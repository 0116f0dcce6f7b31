#!/usr/bin/env python3
"""Write the tiny vision checkpoints in testdata/vision, and what transformers makes of pictures in testdata/goldens.

usage: generate_vision.py [NAME...]      (needs: pip install -r requirements.txt; with no NAME, everything)
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import tiny_configs as tiny
import tiny_sparse
import torch
import torch_models
import transformers
from tiny_configs import Config

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
PLACEHOLDER, OPENING, CLOSING, VIDEO, AUDIO = 250, 251, 252, 253, 254
# The text before each picture, and after the last. Two pictures are in one turn, with only their markers between.
TEXT_LENGTHS = [5, 0, 9, 12]

QWEN: Config = {
    "vision_config": {
        "depth": 2,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_heads": 2,
        "out_hidden_size": 64,
        "patch_size": 16,
        "num_position_embeddings": 25,
    },
    "image_token_id": PLACEHOLDER,
    "video_token_id": VIDEO,
    "vision_start_token_id": OPENING,
    "vision_end_token_id": CLOSING,
}
GEMMA_VISION: Config = {
    "num_hidden_layers": 2,
    "hidden_size": 40,
    "intermediate_size": 72,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "position_embedding_size": 256,
}
GEMMA: Config = {
    "image_token_id": PLACEHOLDER,
    "video_token_id": VIDEO,
    "audio_token_id": AUDIO,
    "boi_token_id": OPENING,
    "eoi_token_id": CLOSING,
    "vision_soft_tokens_per_image": 70,
}
SIGLIP: Config = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_attention_heads": 2,
    "image_size": 192,
    "patch_size": 16,
}

# Each config, the pixels along the side of a block, and the lines and columns of blocks in each picture.
CASES: dict[str, tuple[Config, int, list[tuple[int, int]]]] = {
    "qwen3_5_vl": (tiny.nested(tiny.QWEN3_5_TEXT, **QWEN), 32, [(2, 3), (7, 1), (4, 9)]),
    "qwen4_exp_vl": (
        tiny.nested(tiny_sparse.QWEN4_EXP_TEXT | {"indexer_n_heads": tiny_sparse.UNTIED_HEADS}, **QWEN),
        32,
        [(3, 2), (1, 7), (6, 5)],
    ),
    # Its last picture has more rows than the window.
    "gemma4_vl": (
        tiny.nested(
            tiny.GEMMA4_TEXT | {"use_bidirectional_attention": "vision"},
            vision_config=GEMMA_VISION | {"standardize": True},
            **GEMMA,
        ),
        48,
        [(2, 3), (1, 5), (6, 5)],
    ),
    "gemma4_e_vl": (
        tiny.nested(tiny.GEMMA4_SMALL_TEXT, vision_config=GEMMA_VISION | {"use_clipped_linears": True}, **GEMMA),
        48,
        [(3, 2), (5, 1), (4, 4)],
    ),
    "idefics3": (
        tiny.nested(
            tiny.BASE | {"model_type": "llama", "pad_token_id": 0},
            model_type="idefics3",
            vision_config=SIGLIP,
            scale_factor=4,
            image_token_id=PLACEHOLDER,
            pad_token_id=0,
        ),
        64,
        [(3, 3)] * 3,
    ),
}


def picture(seed: int, height: int, width: int) -> torch.Tensor:
    """Noise that the Rust tests compute too, as [channel, y, x]."""
    index = torch.arange(height * width * 3, dtype=torch.int64) + 1000 * seed
    return ((index * index * 2654435761) % (1 << 32) >> 24).to(torch.uint8).view(height, width, 3).permute(2, 0, 1)


def random_like(name: str, initial: torch.Tensor, config: Config) -> torch.Tensor:
    """As for a language model, except that a tower's patches and bounds must be of the size of its rows."""
    values = torch_models.random_like(name, torch.zeros_like(initial) if initial.ndim == 0 else initial, config)
    if name.endswith(("_min", "_max")):
        return values + (1.5 if name.endswith("_max") else -1.5)
    if name.endswith(("std_bias", "std_scale")):
        return torch_models.random_like(name, torch.ones_like(initial), config)
    if "patch_embed" in name and initial.ndim > 3:
        return values / values.std() / initial[0].numel() ** 0.5
    return values / values.std() / 2 if "pos" in name and "embed" in name else values


@torch.no_grad()
def write(folder: Path, config: Config) -> None:
    model = torch_models.build(config)
    for name, tensor in model.state_dict().items():
        tensor.copy_(random_like(name, tensor, config))
    model.to(torch.bfloat16).save_pretrained(folder)
    torch_models.write_config(folder, config | {"architectures": [type(model).__name__]})


def pixel_inputs(kind: str, pictures: list[torch.Tensor]) -> dict[str, Any]:
    """The publisher's processor cuts the patches. The pictures have their final sizes already."""
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if kind == "idefics3":
        return {"pixel_values": torch.stack(pictures)[None].float() / 127.5 - 1}
    if kind == "gemma4":
        inputs = transformers.Gemma4ImageProcessor(max_soft_tokens=70)(pictures, do_resize=False, return_tensors="pt")
        return {name: inputs[name] for name in ["pixel_values", "image_position_ids"]}
    processor = transformers.Qwen2VLImageProcessor(patch_size=16, **halves)
    return dict(processor(pictures, do_resize=False, return_tensors="pt"))


@torch.no_grad()
def golden(folder: Path, kind: str, side: int, grids: list[tuple[int, int]]) -> dict[str, Any]:
    words = random.Random(1)
    tokens: list[int] = []
    placed = []
    for seed, (lines, columns) in enumerate(grids):
        tokens += [*words.choices(range(3, PLACEHOLDER), k=TEXT_LENGTHS[seed]), OPENING]
        placed.append({"start": len(tokens), "seed": seed, "height": lines * side, "width": columns * side})
        tokens += [PLACEHOLDER] * (lines * columns) + [CLOSING]
    tokens += words.choices(range(3, PLACEHOLDER), k=TEXT_LENGTHS[-1])

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    ids = torch.tensor([tokens])
    inputs = pixel_inputs(kind, [picture(it["seed"], it["height"], it["width"]) for it in placed])
    if kind != "idefics3":
        inputs["mm_token_type_ids"] = (ids == PLACEHOLDER).long()
    logits = model(input_ids=ids, **inputs).logits[0]
    print(f"{folder.name}: {len(tokens)} tokens, logits with a standard deviation of {logits.std():.2f}")
    # Each picture's first and last rows and the token after it, and the end.
    ends = [it["start"] + lines * columns for it, (lines, columns) in zip(placed, grids, strict=True)]
    rows = sorted({len(tokens) - 1, *(it["start"] for it in placed), *ends, *(end - 1 for end in ends)})
    kept = {at: [round(logit, 5) for logit in logits[at].tolist()] for at in rows}
    return {"tokens": tokens, "pictures": placed, "logits": kept}


def main() -> None:
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or CASES:
        (config, side, grids), folder = CASES[name], TESTDATA / "vision" / name
        for stale in folder.glob("*.safetensors"):
            stale.unlink()
        write(folder, config)
        text = json.dumps(golden(folder, config["model_type"], side, grids), separators=(",", ":"))
        (TESTDATA / "goldens" / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
