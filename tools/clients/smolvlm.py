"""Compare a server of SmolVLM-256M-Instruct with transformers on the CPU: prompts, error, answers and first token.

usage: smolvlm.py VERBATIM [--rounds N]      (needs torch, torchvision, transformers and pillow; takes minutes)
"""

import argparse
import base64
import io
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from loopback import CHAT, post, serving
from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DESCRIBE = "Describe this image."
SIZES = [[(640, 480)], [(64, 64)], [(1920, 1080)], [(333, 1001)], [(3000, 100)], [(800, 200), (500, 700)]]
FIGURES = [("circle", "red"), ("square", "blue"), ("triangle", "green")]
MOST_ERROR = 1.5


def drawing(shape: str, colour: str, size: tuple[int, int] = (640, 480)) -> Image.Image:
    image = Image.new("RGB", size, "white")
    draw, (x, y), reach = ImageDraw.Draw(image), (size[0] // 2, size[1] // 2), min(size) // 3
    if shape == "circle":
        draw.circle((x, y), reach, fill=colour)
    else:
        draw.regular_polygon((x, y, reach), 4 if shape == "square" else 3, fill=colour)
    return image


def request(images: list[Image.Image], question: str, **more: Any) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    for image in images:
        file = io.BytesIO()
        image.save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}], **more}


def inputs(processor: Any, images: list[Image.Image], question: str) -> Any:
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([{"role": "user", "content": content}], **options)


def prompts_are_equal(url: str, processor: Any) -> bool:
    equal = 0
    for sizes in SIZES:
        images = [drawing("circle", "red", size) for size in sizes]
        theirs = inputs(processor, images, DESCRIBE).input_ids[0].tolist()
        equal += post(f"{url}/tokenize", request(images, DESCRIBE))["tokens"] == theirs
    print(f"prompts: {equal} of {len(SIZES)} have the same ids")
    return equal == len(SIZES)


def error_is_small(url: str, processor: Any, models: dict[str, Any]) -> bool:
    """Of the 20 highest logprobs at each token of a reply, against those of transformers in f32."""
    images = [drawing(*FIGURES[0])]
    wanted = {"temperature": 0, "max_tokens": 48, "top_logprobs": 20, "return_tokens_as_token_ids": True}
    scored = post(url + CHAT, request(images, DESCRIBE, **wanted))["choices"][0]["logprobs"]["content"]
    tokens = torch.tensor([[int(top["token"].split(":")[1]) for top in at["top_logprobs"]] for at in scored])
    given = inputs(processor, images, DESCRIBE)
    ids = torch.cat([given.input_ids, tokens[None, :-1, 0]], dim=1)
    logprobs = {"Verbatim": torch.tensor([[top["logprob"] for top in at["top_logprobs"]] for at in scored])}
    for name, model in models.items():
        logits = model(input_ids=ids, pixel_values=given.pixel_values, logits_to_keep=len(scored)).logits[0]
        logprobs[name] = logits.float().log_softmax(-1).gather(1, tokens)
    own, theirs = (float((logprobs[name] - logprobs["f32"]).square().mean().sqrt()) for name in ["Verbatim", "bf16"])
    print(f"error over {len(scored)} tokens: {own:.5f}, and {theirs:.5f} in bf16: {own / theirs:.2f} times")
    return own <= MOST_ERROR * theirs


def answers_are_right(url: str) -> bool:
    right = []
    for shape, colour in FIGURES:
        for question, word in ("What shape is this?", shape), ("What color is the shape?", colour):
            body = request([drawing(shape, colour)], question, temperature=0, max_tokens=24)
            answer = post(url + CHAT, body)["choices"][0]["message"]["content"]
            print(f"a {colour} {shape}: {question} {answer!r}")
            right.append(word in answer.lower())
    return all(right)


def first_token_is_no_later(url: str, processor: Any, models: dict[str, Any], rounds: int) -> bool:
    """From an image that is new to both, preprocessing included. Each takes the best of its rounds, which alternate."""

    def theirs(model: Any) -> Callable[[Image.Image], object]:
        return lambda image: model.generate(**inputs(processor, [image], DESCRIBE), max_new_tokens=1, do_sample=False)

    runs = {name: theirs(model) for name, model in models.items()}
    runs["Verbatim"] = lambda image: post(url + CHAT, request([image], DESCRIBE, max_tokens=1, cache=False))
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            began = time.perf_counter()
            run(drawing(*FIGURES[0]))
            seconds[name].append(round(time.perf_counter() - began, 2))
    print(f"seconds to the first token for 640 x 480, on {torch.get_num_threads()} threads: {seconds}")
    return min(seconds["Verbatim"]) <= min(min(seconds[name]) for name in models)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verbatim")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", choices=["prompts", "error", "answers", "speed"], nargs="+")
    args = parser.parse_args()
    processor, load = transformers.AutoProcessor.from_pretrained(MODEL), transformers.AutoModelForImageTextToText
    models = {
        name: load.from_pretrained(MODEL, dtype=kind) for name, kind in [("f32", "float32"), ("bf16", "bfloat16")]
    }
    threads = ["--threads", str(torch.get_num_threads())]
    with serving([args.verbatim, "serve", MODEL, "--backend", "cpu", "--port", "0", *threads]) as (url, _):
        checks: dict[str, Callable[[], bool]] = {
            "prompts": lambda: prompts_are_equal(url, processor),
            "error": lambda: error_is_small(url, processor, models),
            "answers": lambda: answers_are_right(url),
            "speed": lambda: first_token_is_no_later(url, processor, models, args.rounds),
        }
        failed = [name for name in args.only or checks if not checks[name]()]
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
