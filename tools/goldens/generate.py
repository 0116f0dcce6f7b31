#!/usr/bin/env python3
"""Write the tiny random checkpoints in testdata/models, and their oracles' logits in testdata/goldens.

usage: generate.py [NAME...]      (needs: pip install -r requirements.txt; with no NAME, everything)
"""

import json
import random
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx_models
import small_floats
import sparse_models
import tiny_configs as tiny
import tiny_sparse
import torch
import torch_models
import transformers

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
TOKENS = random.Random(0).choices(range(3, tiny.VOCABULARY), k=4200)
# Around the convolution's taps, the window and a page; then around spans of attention, and far on.
NEAR = [0, 1, 3, 4, 23, 24, 25, 47, 64, 79]
FAR = [255, 256, 1000, 2047, 2048, 4096, 4199]

# Writes a checkpoint to a folder, and returns its logits for the first so many tokens.
Case = Callable[[Path], torch.Tensor]


def write_source(folder: Path, config: tiny.Config, **options: Any) -> None:
    if config["model_type"] == "ricursive":
        mlx_models.write_ricursive(folder, config)
    else:
        torch_models.write(folder, config, **options)


def published(config: tiny.Config, **options: Any) -> Case:
    def case(folder: Path) -> torch.Tensor:
        write_source(folder, config, **options)
        return (mlx_models if config["model_type"] == "ricursive" else torch_models).logits(folder, TOKENS)

    return case


def indexed(config: tiny.Config) -> Case:
    def case(folder: Path) -> torch.Tensor:
        write_source(folder, config)
        return sparse_models.logits(folder, TOKENS, NEAR)

    return case


def mlx(config: tiny.Config, fuse: bool = False, **options: Any) -> Case:
    def case(folder: Path) -> torch.Tensor:
        with tempfile.TemporaryDirectory() as scratch:
            write_source(Path(scratch, "source"), config, fuse=fuse)
            mlx_models.convert(Path(scratch, "source"), folder, **options)
        return mlx_models.logits(folder, TOKENS[: NEAR[-1] + 1])

    return case


def encoded(config: tiny.Config, convert: Callable[[Path, Path], None]) -> Case:
    def case(folder: Path) -> torch.Tensor:
        with tempfile.TemporaryDirectory() as scratch:
            write_source(Path(scratch, "source"), config)
            convert(Path(scratch, "source"), folder)
            return torch_models.logits(Path(scratch, "source"), TOKENS[: NEAR[-1] + 1])

    return case


QWEN3_5 = tiny.nested(tiny.QWEN3_5_TEXT, vision_config=tiny.QWEN_VISION)
QWEN3_5_MOE = tiny.nested(tiny.QWEN3_5_MOE_TEXT, vision_config=tiny.QWEN_VISION)
GEMMA3 = tiny.nested(tiny.GEMMA3_TEXT, vision_config=tiny.VISION, mm_tokens_per_image=4)
MISTRAL3 = tiny.nested(tiny.MINISTRAL3, model_type="mistral3", vision_config=tiny.VISION | {"model_type": "pixtral"})
CASES: dict[str, Case] = {
    "llama": published(tiny.LLAMA, shard="150KB"),
    "llama-f16": published(tiny.LLAMA_BIASED),
    "llama-mlx-mixed": mlx(tiny.LLAMA_WIDE, quant_predicate=mlx_models.every_width_and_group()),
    "llama-compressed-tensors": encoded(tiny.LLAMA_RAGGED, small_floats.compressed_mixed),
    "qwen2": published(tiny.QWEN2),
    "qwen3": published(tiny.QWEN3 | {"torch_dtype": "float32", "tie_word_embeddings": True}, respell=True),
    "qwen3_moe": published(tiny.QWEN3_MOE, respell=True),
    "qwen3_moe-mlx": mlx(tiny.QWEN3_MOE, quant_predicate=mlx_models.narrow_router),
    "qwen3_moe-mlx-nvfp4": mlx(tiny.QWEN3_MOE, group=16, mode="nvfp4", global_scale=True),
    "qwen3_moe-fp8": encoded(tiny.QWEN3_MOE_BLOCKS, small_floats.fp8_blocks),
    "qwen3_5": published(QWEN3_5),
    "qwen3_5-mlx": mlx(QWEN3_5),
    "qwen3_5_moe": published(tiny.QWEN3_5_MOE_TEXT, respell=True, fuse=True),
    "qwen3_5_moe-mlx": mlx(QWEN3_5_MOE, fuse=True, quant_predicate=mlx_models.narrow_router),
    "gemma4": published(tiny.GEMMA4_TEXT, respell=True),
    "gemma4-mlx": mlx(tiny.nested(tiny.GEMMA4_TEXT)),
    "gemma4-e4b": published(tiny.nested(tiny.GEMMA4_SMALL_TEXT)),
    "gemma4-e4b-mlx": mlx(tiny.nested(tiny.GEMMA4_SMALL_TEXT), bits=8),
    "gemma4-moe": published(tiny.GEMMA4_MOE_TEXT),
    "gemma3": published(GEMMA3),
    "gpt_oss": published(tiny.GPT_OSS),
    "mistral": published(tiny.MISTRAL, respell=True),
    "mistral3": published(MISTRAL3),
    "phi3": published(tiny.PHI3),
    "smollm3": published(tiny.SMOLLM3),
    "nemotron_h": published(tiny.NEMOTRON_H | {"time_step_limit": [0.02, 0.5]}, respell=True),
    "nemotron_h-mlx": mlx(tiny.NEMOTRON_H),
    "nemotron_h-modelopt": encoded(tiny.NEMOTRON_H, small_floats.modelopt_mixed),
    "ricursive": published(tiny.RICURSIVE),
    "ricursive-mlx": mlx(tiny.RICURSIVE),
    "qwen4_exp": indexed(tiny_sparse.qwen4_exp()),
    "qwen4_exp-mlx": mlx(tiny_sparse.QWEN4_EXP_UNTIED, fuse=True, quant_predicate=mlx_models.narrow_router),
    "glm5_next": indexed(tiny_sparse.glm5_next()),
    "glm5_next-mlx": mlx(tiny_sparse.GLM5_NEXT_UNTIED),
}


def write_golden(name: str, value: object) -> None:
    (TESTDATA / "goldens" / f"{name}.json").write_text(json.dumps(value, separators=(",", ":")) + "\n")


def write_logits(name: str, logits: torch.Tensor) -> None:
    rows = {at: [round(logit, 5) for logit in logits[at].tolist()] for at in NEAR + FAR if at < len(logits)}
    write_golden(name, rows)
    print(f"{name}: logits with a standard deviation of {logits.std():.2f}")


def main() -> None:
    transformers.logging.disable_progress_bar()
    (TESTDATA / "goldens").mkdir(parents=True, exist_ok=True)
    write_golden("tokens", TOKENS)
    write_golden("rotaries", [torch_models.rotary(config) for config in tiny.ROTARIES])
    for name in sys.argv[1:] or CASES:
        folder = TESTDATA / "models" / name
        shutil.rmtree(folder, ignore_errors=True)
        write_logits(name, CASES[name](folder))
        if name == "phi3":
            with tempfile.TemporaryDirectory() as scratch:
                write_source(Path(scratch), tiny.PHI3 | tiny.PHI3_LONG)
                write_logits("phi3-long", torch_models.logits(Path(scratch), TOKENS[: NEAR[-1] + 1]))


if __name__ == "__main__":
    main()
