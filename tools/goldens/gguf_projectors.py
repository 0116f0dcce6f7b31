#!/usr/bin/env python3
"""Write the models in testdata/gguf/vision, each with its projector, with llama.cpp's own converter.

usage: gguf_projectors.py LLAMA_CPP [NAME...]      (with no NAME, everything; LLAMA_CPP is as for gguf_models.py)
"""

import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import tiny_configs as tiny
import torch
import torch_models
from gguf_models import OUT, TESTDATA, convert

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PLAIN = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
QWEN = {
    "image_token_id": "<|image_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
GEMMA = {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
# For each model in testdata/vision: its projector's type, its preprocessor's settings, and its image's tokens.
CASES: dict[str, tuple[str, tiny.Config, dict[str, str]]] = {
    "qwen3_5_vl": ("F16", HALVES, QWEN),
    "gemma4_vl": ("BF16", PLAIN, GEMMA),
    "gemma4_e_vl": ("F16", PLAIN, GEMMA),
    "idefics3": ("Q8_0", HALVES | {"size": {"longest_edge": 576}}, {"image_token_id": "<image>"}),
}


def write(name: str, source: Path) -> None:
    conversion: Any = importlib.import_module("conversion")
    base: Any = importlib.import_module("conversion.base")
    kind, preprocessor, markers = CASES[name]
    shutil.copytree(TESTDATA / "vision" / name, source)
    config = json.loads((source / "config.json").read_text())
    if name == "idefics3":
        # The published config says so, and the converter needs it.
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    torch_models.write_config(source, config)
    (source / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    # Gemma's converter counts the tokens.
    tokens = {"model": {"vocab": list(range(tiny.VOCABULARY))}, "added_tokens": []}
    (source / "tokenizer.json").write_text(json.dumps(tokens))
    marked = {config[key]: token for key, token in markers.items()}

    def set_vocab(model: Any) -> None:
        ids, types = range(tiny.VOCABULARY), base.gguf.TokenType
        model.gguf_writer.add_tokenizer_model("gpt2")
        model.gguf_writer.add_tokenizer_pre("gpt-2")
        model.gguf_writer.add_token_merges(["1 0"])
        model.gguf_writer.add_token_list([marked.get(token, str(token)) for token in ids])
        model.gguf_writer.add_token_types([types.CONTROL if token in marked else types.NORMAL for token in ids])

    # The tiny Qwen has no MTP head.
    base.ModelBase.no_mtp = True
    folder = OUT / "vision" / name
    folder.mkdir(parents=True, exist_ok=True)
    # One is all floats, so that it can be quantised.
    text_kind = "F16" if name == "gemma4_e_vl" else "Q4_0"
    convert(source, folder / f"{name}-{text_kind}.gguf", kind=text_kind, set_vocab=set_vocab)
    projector = conversion.get_model_class(config["architectures"][0], mmproj=True)
    projector(source, base.gguf.LlamaFileType[f"MOSTLY_{kind}"], folder / f"mmproj-{kind}.gguf").write()


def main() -> None:
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for name in sys.argv[2:] or CASES:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            write(name, Path(scratch, name))


if __name__ == "__main__":
    main()
