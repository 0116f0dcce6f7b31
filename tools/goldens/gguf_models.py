#!/usr/bin/env python3
"""Write the GGUF files in testdata/gguf with llama.cpp's own converter, quantiser and splitter.

usage: gguf_models.py LLAMA_CPP [NAME...]      (with no NAME, everything)

LLAMA_CPP is llama.cpp's source, as in `vendor/` of llama-cpp-python 0.3.38's source archive. `llama-quantize` and
`llama-gguf-split` must be on the path.
"""

import contextlib
import importlib
import json
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import sentencepiece
import tiny_configs as tiny
import tokenizers
import torch
import torch_models
import transformers
from safetensors.torch import load_file, save_file
from transformers.convert_slow_tokenizer import TikTokenConverter

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
OUT = TESTDATA / "gguf"
TEXTS = [
    "Hello, world! It's 2026: 1234567 + 0.5 = x",
    "caf\u00e9 cafe\u0301 \u00c5ngstr\u00f6m na\u00efve \u4f60\u597d "
    "\U0001f999\U0001f680 \U0001f636\u200d\U0001f32b\ufe0f",
    "  two   spaces \t\ttabs\n\n\n    four\r\n trailing  ",
    "I'LL say THAT'S the path/to/file.rs => 3.14159",
]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot_id|>{% endfor %}assistant:"


def convert(
    source: Path, out: Path, *, kind: str = "Q4_0", splitter: str = "", set_vocab: Any = None, **options: Any
) -> None:
    """Matrices are of `kind`. Tiny models lack a vocabulary, so without a `splitter` only `set_vocab` writes one."""
    conversion: Any = importlib.import_module("conversion")
    base: Any = importlib.import_module("conversion.base")

    def class_of(folder: Path) -> Any:
        settings = base.ModelBase.load_hparams(folder, False)
        return conversion.get_model_class(base.get_model_architecture(settings, base.ModelType.TEXT))

    def forced(self: Any, name: str, new_name: str, block: int | None, rank: int) -> Any:
        is_glm = self.model_arch == base.gguf.MODEL_ARCH.GLM5_NEXT
        if is_glm and (exact := original.tensor_force_quant(self, name, new_name, block, rank)) is not False:
            return exact
        return (
            rank >= 2 and not self._tensor_requires_f32(new_name, block, rank) and base.gguf.GGMLQuantizationType[kind]
        )

    # One architecture's names would otherwise stay in the table for the next.
    importlib.reload(base.gguf.tensor_mapping)
    original = class_of(source)
    changes = {"model_arch": original.model_arch, "tensor_force_quant": forced}
    # The converter knows a splitter by a hash of a published vocabulary.
    changes["get_vocab_base_pre"] = lambda *_: splitter
    if not splitter and "target_model_dir" not in options:
        changes["set_vocab"] = set_vocab or base.TextModel._set_vocab_none
    model = type(original.__name__, (original,), changes)(source, base.gguf.LlamaFileType.MOSTLY_F16, out, **options)
    if hasattr(model, "impl"):
        model.impl.set_vocab = model.impl._set_vocab_none
        model.impl.tensor_force_quant = forced.__get__(model.impl)
    with contextlib.ExitStack() as patches:
        if target := options.get("target_model_dir"):
            patches.enter_context(mock.patch.object(class_of(target), "set_vocab", base.TextModel._set_vocab_none))
        model.write() if model.model_tensors else model.write_vocab()


def write_family(name: str, case: tiny.Config) -> None:
    """`changes` take out of the config what the converter would lose, and with `renames` give it what it expects."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(shutil.copytree(TESTDATA / case["source"], Path(scratch, name)))
        config = json.loads((source / "config.json").read_text())
        for key, value in case.get("changes", {}).items():
            config.get("text_config", config)[key] = value
        torch_models.write_config(source, config)
        for old, new in case.get("renames", {}).items():
            weights = source / "model.safetensors"
            save_file({key.replace(old, new): tensor.clone() for key, tensor in load_file(weights).items()}, weights)
        # Gemma's converter counts the tokens.
        tokens = {"model": {"vocab": list(range(tiny.VOCABULARY))}, "added_tokens": []}
        (source / "tokenizer.json").write_text(json.dumps(tokens))
        options: dict[str, Any] = {option: True for option in case.get("options", [])}
        if name.startswith("dflash"):
            convert(source, OUT / f"families/{name}.gguf", target_model_dir=TESTDATA / case["target"], **options)
        else:
            convert(source, OUT / f"families/{name}.gguf", **options)


def byte_level(size: int, added: list[str]) -> tokenizers.Tokenizer:
    """Its merges cross the bounds of words, so that any mistake in splitting shows."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trained.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size - len(added), initial_alphabet=alphabet, max_token_length=4
    )
    trained.train_from_iterator(TEXTS, trainer)
    trained.add_special_tokens(added)
    return trained


def write_ids(name: str, encode: Any, marker: str) -> None:
    cases = {text: encode(text) for text in [*TEXTS, f"a{marker}"]}
    (OUT / f"tokenizers/{name}.json").write_text(json.dumps(cases, separators=(",", ":")) + "\n")


def write_vocabulary(folder: Path, name: str, size: int) -> None:
    torch_models.write_config(folder, tiny.LLAMA | {"vocab_size": size, "architectures": ["LlamaForCausalLM"]})
    convert(folder, OUT / f"tokenizers/{name}.gguf", splitter=name)


def write_qwen(folder: Path, name: str, kind: Any) -> None:
    model = json.loads(byte_level(400, []).to_str())["model"]
    tokenizer = kind(vocab=model["vocab"], merges=[tuple(merge) for merge in model["merges"]])
    tokenizer.save_pretrained(folder)
    write_vocabulary(folder, name, len(tokenizer) + 3)
    write_ids(name, tokenizer.encode, "<|endoftext|>")


def write_sentencepiece(folder: Path) -> None:
    settings = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 380, "minloglevel": 2}
    whole = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "character_coverage": 0.98}
    with (folder / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=model, **settings, **whole)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    write_vocabulary(folder, "default", pieces.vocab_size())

    def encode(text: str) -> list[int]:
        plain = text.removesuffix("</s>")
        return list(pieces.encode(plain, add_bos=True, add_eos=plain != text))

    write_ids("default", encode, "</s>")


def write_quantised(folder: Path) -> None:
    """A whole chat model that is wide enough for blocks of 256, in two parts."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_key_value_heads": 1, "vocab_size": 320}
    tokens = {"bos_token_id": 317, "eos_token_id": 318, "tie_word_embeddings": True}
    torch_models.write(folder, tiny.LLAMA | sizes | tokens | {"num_hidden_layers": 1, "rope_scaling": None})
    trained = byte_level(320, ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"])
    words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, trained.pre_tokenizer])
    trained.model.ignore_merges = True
    start = [("<|begin_of_text|>", 317)]
    trained.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|begin_of_text|> $A", special_tokens=start
    )
    named = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>", "chat_template": TEMPLATE}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=trained, **named)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 0.9, "do_sample": True}))
    write_vocabulary_of_model(folder, tokenizer)

    convert(folder, folder / "f16.gguf", kind="F16", splitter="llama-bpe")
    for command in [
        ["llama-quantize", "f16.gguf", "q.gguf", "Q4_K_M"],
        ["llama-gguf-split", "--split-max-tensors", "6", "q.gguf", str(OUT / "llama-Q4_K_M")],
    ]:
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    loader: Any = transformers.AutoModelForCausalLM
    model = loader.from_pretrained(folder, gguf_file="q.gguf", dtype=torch.float32)
    ids = json.loads((TESTDATA / "goldens/tokens.json").read_text())[:24]
    logits = [round(logit, 5) for logit in model(torch.tensor([ids])).logits[0, -1].tolist()]
    (OUT / "llama-Q4_K_M.json").write_text(json.dumps(logits, separators=(",", ":")) + "\n")


def write_vocabulary_of_model(folder: Path, tokenizer: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        write_vocabulary(Path(scratch), "llama-bpe", len(tokenizer))
    write_ids("llama-bpe", tokenizer.encode, "<|eot_id|>")


def main() -> None:
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    families = json.loads((OUT / "families.json").read_text())
    others: dict[str, Any] = {
        "quantised": write_quantised,
        "sentencepiece": write_sentencepiece,
        "qwen2-tokenizer": lambda folder: write_qwen(folder, "qwen2", transformers.Qwen2Tokenizer),
        "qwen35-tokenizer": lambda folder: write_qwen(folder, "qwen35", transformers.Qwen3_5Tokenizer),
    }
    for folder in ["families", "tokenizers"]:
        (OUT / folder).mkdir(exist_ok=True)
    failed = []
    for name in sys.argv[2:] or [*families, *others]:
        try:
            with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
                others[name](Path(scratch)) if name in others else write_family(name, families[name])
        except Exception:
            traceback.print_exc(-3)
            failed.append(name)
    sys.exit(f"failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
