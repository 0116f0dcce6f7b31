#!/usr/bin/env python3
"""Write testdata/vision-text: the text side of the tiny vision checkpoints, and the prompts that transformers makes.

usage: image_prompts.py [--folder FOLDER]      (needs: pip install -r requirements.txt)

The chat templates there are its input. With a copy of that folder that holds the publishers' templates, the test
`prompts_have_the_ids_that_transformers_gives` checks those, if VERBATIM_VISION_TEXT names the copy.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

TEXT_BYTES = 224
SPECIAL = [
    *["<|end|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
    *["<|image>", "<|image|>", "<image|>", "<|audio>", "<|audio|>", "<audio|>", "<|video|>"],
    *["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    *[f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
]
GEMMA_NAMES = {
    "boi_token": "<|image>",
    "image_token": "<|image|>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "audio_token": "<|audio|>",
    "eoa_token": "<audio|>",
}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SETTINGS: dict[str, dict[str, Any]] = {
    "qwen3_5_vl": {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 16384, "longest_edge": 262144}}
    | HALVES,
    "gemma4_vl": {"max_soft_tokens": 70},
    "idefics3": {"size": {"longest_edge": 384}, "max_image_size": {"longest_edge": 192}} | HALVES,
}


def tokenizer() -> dict[str, Any]:
    """Bytes, as far as characters of two bytes need them, then two line feeds as one, and then the special tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(TEXT_BYTES)]
    flags = {"special": True, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    vocabulary = {text: index for index, text in enumerate([*letters, letters[10] * 2])}
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": text} | flags for index, text in enumerate(SPECIAL, TEXT_BYTES + 1)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [[letters[10]] * 2]},
    }


def processor(name: str, folder: Path) -> Any:
    names = {"extra_special_tokens": GEMMA_NAMES} if name == "gemma4_vl" else {}
    words = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer/tokenizer.json"), **names)
    if name == "idefics3":
        template = json.loads((folder / name / "chat_template.json").read_text())["chat_template"]
        tiler = transformers.Idefics3ImageProcessor(**SETTINGS[name])
        return transformers.Idefics3Processor(tiler, words, image_seq_len=9, chat_template=template)
    parts = {"tokenizer": words, "chat_template": (folder / name / "chat_template.jinja").read_text()}
    if name == "gemma4_vl":
        return transformers.Gemma4Processor(
            image_processor=transformers.Gemma4ImageProcessor(**SETTINGS[name]),
            feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
            video_processor=transformers.Gemma4VideoProcessor(),
            **parts,
        )
    images = transformers.Qwen2VLImageProcessor(**SETTINGS[name])
    return transformers.Qwen3VLProcessor(images, video_processor=transformers.Qwen3VLVideoProcessor(), **parts)


def message(role: str, *parts: str | tuple[int, int], **more: Any) -> dict[str, Any]:
    """An image is given by its width and height."""
    content = [{"type": "text", "text": it} if isinstance(it, str) else {"type": "image", "image": it} for it in parts]
    return {"role": role, "content": content} | more


def conversations(is_smolvlm: bool) -> list[list[dict[str, Any]]]:
    # The server gives a template text alone as a string where it can. Gemma's would add a space to a system's parts.
    system = message("system", "Be brief.") if is_smolvlm else {"role": "system", "content": "Be brief."}
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": {}}} for name in ["look", "zoom"]]
    with_tools = [
        message("user", "Open it."),
        {"role": "assistant", "content": "", "tool_calls": calls},
        message("tool", "Before", (320, 200), "after", tool_call_id="look"),
        message("tool", (90, 300), tool_call_id="zoom"),
    ]
    return [
        [message("user", "No image.")],
        [message("user", (640, 480), "What is this?")],
        [message("user", (1, 1))],
        [system, message("user", "Which is wider, ", (1920, 1080), (300, 1000), " and why?")],
        [
            message("user", "See:\n", (1500, 20), "\nOr", (64, 64)),
            message("assistant", "Yes."),
            message("user", (9, 700)),
        ],
        *([] if is_smolvlm else [with_tools]),
    ]


def prompt(own: Any, messages: list[dict[str, Any]]) -> list[list[int]]:
    """Each id, with how many times it comes in a row."""
    parts = [part for it in messages if not isinstance(it["content"], str) for part in it["content"]]
    images = [Image.new("RGB", part["image"]) for part in parts if part["type"] == "image"]
    text = own.apply_chat_template(messages, add_generation_prompt=True)
    ids = own(text=[text], images=[images] if images else None, add_special_tokens=False, padding=False)["input_ids"][0]
    return [[int(token), len(list(run))] for token, run in itertools.groupby(ids)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(__file__).resolve().parents[2] / "testdata/vision-text")
    folder = parser.parse_args().folder
    (folder / "tokenizer/tokenizer.json").write_text(json.dumps(tokenizer(), ensure_ascii=False) + "\n")
    for name, settings in SETTINGS.items():
        (folder / name / "preprocessor_config.json").write_text(json.dumps(settings) + "\n")
        own = processor(name, folder)
        cases = [{"messages": it, "runs": prompt(own, it)} for it in conversations(name == "idefics3")]
        (folder / name / "prompts.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))


if __name__ == "__main__":
    main()
