#!/usr/bin/env python3
"""Check that mlx-lm loads what `verbatim quantize` writes for each family, and gets the float model's logits.

usage: check_quantize.py VERBATIM      (the binary; needs: pip install -r requirements.txt)
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import mlx_models
import tiny_configs as tiny
import tiny_drafters
import torch_drafters
import torch_models
import transformers
from generate import GEMMA3, MISTRAL3, QWEN3_5, QWEN3_5_MOE, TOKENS, write_source

# Logits have a standard deviation near 1, and a misread tensor moves them by about as much.
TOLERANCE = 0.05
# mlx-lm takes the published limit, whatever the config says.
GPT_OSS = tiny.GPT_OSS | {"swiglu_limit": 7.0}
CONFIGS = [
    tiny.LLAMA,
    tiny.LLAMA_BIASED,
    tiny.QWEN2,
    tiny.QWEN3,
    tiny.QWEN3_MOE,
    QWEN3_5,
    QWEN3_5_MOE,
    tiny.GEMMA4_TEXT,
    tiny.nested(tiny.GEMMA4_SMALL_TEXT),
    tiny.GEMMA4_MOE_TEXT,
    GEMMA3,
    GPT_OSS,
    tiny.MISTRAL,
    MISTRAL3,
    tiny.PHI3,
    tiny.SMOLLM3,
    tiny.NEMOTRON_H,
    tiny.RICURSIVE,
]
WITH_HEADS = [tiny_drafters.QWEN3_5_MTP, tiny_drafters.QWEN3_5_MOE_MTP, tiny_drafters.NEMOTRON_H_MTP]


def error_of(binary: str, config: tiny.Config) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        if config in WITH_HEADS:
            torch_drafters.write_with_head(source, config)
        else:
            write_source(source, config, fuse=config is QWEN3_5_MOE)
        subprocess.run([binary, "quantize", str(source), str(out), "--bits", "8"], check=True, capture_output=True)
        # mlx-lm cannot read the transposed experts of gpt-oss in floats.
        oracle = torch_models if config is GPT_OSS else mlx_models
        before, after = oracle.logits(source, TOKENS[:40]), mlx_models.logits(out, TOKENS[:40])
    # The median, because a small error can send a few rows to another expert.
    return float((after - before).std(-1).median())


def main() -> int:
    transformers.logging.disable_progress_bar()
    passed = True
    for config in CONFIGS + WITH_HEADS:
        error = error_of(sys.argv[1], config)
        print(f"{config['model_type']}: logits differ from the float model's by {error:.4f}")
        passed &= error < TOLERANCE
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
