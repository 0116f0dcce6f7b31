"""Time adapters, new weights, sleep and `verbatim batch` on a Llama with random weights.

usage: rollout_speed.py VERBATIM CONFIG_DIR SCRATCH_DIR [FLAG...]      (needs: pip install numpy)

SCRATCH_DIR gets a whole checkpoint. In /dev/shm, an update reads it from the host's memory.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
from loopback import COMPLETIONS, post, send, serving

RANK, ADAPTERS, PROMPT, REPLY = 16, 8, 128, 128
UPDATE = "/update_weights_from_disk"
Shapes = dict[str, list[int]]


def write_tensors(path: Path, shapes: Shapes, seed: int) -> None:
    """In bf16. Each tensor repeats one block of small random numbers, from a place of its own."""
    floats = numpy.random.default_rng(seed).standard_normal(1 << 22, "float32") / 64
    block, header, end = memoryview((floats.view("uint32") >> 16).astype("uint16").tobytes()), {}, 0
    sizes = [2 * int(numpy.prod(shape)) for shape in shapes.values()]
    for (name, shape), size in zip(shapes.items(), sizes, strict=True):
        header[name], end = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end + size]}, end + size
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for index, size in enumerate(sizes):
            while size:
                size -= file.write(block[2 * index :][:size])


def write_files(config: dict[str, Any], folder: Path) -> None:
    """A checkpoint in `model`, and adapters of every projection in `0`, `1` and so on."""
    width, hidden, table = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {f"self_attn.{name}_proj": [keys if name in "kv" else width, width] for name in "qkvo"}
    layer |= {"mlp.gate_proj": [hidden, width], "mlp.up_proj": [hidden, width], "mlp.down_proj": [width, hidden]}
    layers = [f"model.layers.{index}." for index in range(config["num_hidden_layers"])]
    change: Shapes = {}
    for module, (outputs, inputs) in ((start + name, shape) for start in layers for name, shape in layer.items()):
        change |= {f"{module}.lora_A.weight": [RANK, inputs], f"{module}.lora_B.weight": [outputs, RANK]}
    for index in range(ADAPTERS):
        (folder / str(index)).mkdir()
        (folder / f"{index}/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": RANK}))
        write_tensors(folder / f"{index}/adapter_model.safetensors", change, index)

    layer |= {"input_layernorm": [width], "post_attention_layernorm": [width]}
    shards = [{f"{start}{name}.weight": shape for name, shape in layer.items()} for start in layers]
    shards += [{"model.embed_tokens.weight": [table, width], "model.norm.weight": [width]}]
    shards += [{"lm_head.weight": [table, width]}]
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(config))
    paths = [folder / f"model/model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_tensors, paths, shards, range(len(shards))))


def request(index: int, model: str = "base") -> dict[str, Any]:
    prompt = numpy.random.default_rng(index).integers(3, 250, PROMPT).tolist()
    return {"model": model, "prompt": prompt, "max_tokens": REPLY, "ignore_eos": True, "temperature": 0}


def speed(url: str, requests: list[dict[str, Any]], clients: int) -> float:
    """Reply tokens a second."""
    with ThreadPoolExecutor(clients) as pool:
        started = time.monotonic()
        list(pool.map(lambda body: post(url + COMPLETIONS, body), requests))
        return REPLY * len(requests) / (time.monotonic() - started)


def time_adapters(url: str) -> None:
    for streams in (1, 8, 32, 128):
        speeds = {}
        for label, names in [("none", ["base"]), ("one", ["0"]), ("eight", list(map(str, range(ADAPTERS))))][
            : 1 + min(streams, 2)
        ]:
            # The first round fills the prompt cache, so the second only decodes.
            requests = [request(index, names[index % len(names)]) for index in range(streams)]
            speeds[label] = [speed(url, requests, streams) for _ in range(2)][-1]
        shown = (f"{label} {value:.0f} ({value / speeds['none'] - 1:+.1%})" for label, value in speeds.items())
        print(f"{streams} streams, tokens/s with adapters:", ", ".join(shown), flush=True)


def time_route(url: str, route: str, folder: Path, note: str = "") -> None:
    # A file that was just written has no remembered digest, as a trainer's has none.
    next((folder / "model").glob("*.safetensors")).touch()
    started = time.monotonic()
    post(url + route, {"model_path": "model"})
    print(f"{route}{note}: {time.monotonic() - started:.2f} s", flush=True)


def time_updates(url: str, folder: Path) -> None:
    """This unloads the adapters."""
    for _ in range(2):
        time_route(url, UPDATE, folder, f" with {ADAPTERS} adapters loaded")
    for index in range(ADAPTERS):
        send(url + "/v1/unload_lora_adapter", {"lora_name": str(index)}).close()
    for _ in range(3):
        time_route(url, UPDATE, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("verbatim", "config", "scratch"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--lines", type=int, default=1024)
    parser.add_argument("--brief", action="store_true", help="time only the adapters and the updates")
    args, flags = parser.parse_known_args()
    loading = [str(args.config), "--random-weights", "--no-drafts", "--name", "base", *flags]
    lines = [request(1000 + index) for index in range(args.lines)]
    with tempfile.TemporaryDirectory(dir=args.scratch) as name:
        folder = Path(name)
        write_files(json.loads((args.config / "config.json").read_text()), folder)
        loras = [f"--lora={index}={folder / str(index)}" for index in range(ADAPTERS)]
        with serving([args.verbatim, "serve", *loading, "--port", "0", "--admin-dir", name, *loras]) as (url, _):
            time_adapters(url)
            time_updates(url, folder)
            if args.brief:
                return
            print(f"serving {len(lines)} requests: {speed(url, lines, len(lines) // 2):.0f} tokens/s", flush=True)
            for route in ["/sleep", "/wake_up"]:
                time_route(url, route, folder)
            print(f"after that, one stream: {speed(url, [request(0)], 1):.0f} tokens/s")

        batch = [{"custom_id": str(index), "url": COMPLETIONS, "body": body} for index, body in enumerate(lines)]
        (folder / "in").write_text("\n".join(map(json.dumps, batch)))
        files = ["--input", f"{folder}/in", "--output", f"{folder}/out"]
        log = subprocess.run([args.verbatim, "batch", *loading, *files], stderr=subprocess.PIPE, text=True).stderr
        print("batch:", *re.findall("answered.*", log) or [log])


if __name__ == "__main__":
    main()
