"""Check that the host's time and memory for a request grow no faster than its size, up to ten times the usual.

usage: scaling.py VERBATIM MODEL_DIR

It serves MODEL_DIR's tokenizer and template with one tiny random layer in place of the model, so a request's cost is
that of parsing, the template, the tokenizer, the grammar and the engine's bookkeeping. Each size gets a fresh server,
so that the peak memory is its own.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loopback import CHAT, PEAK, RESIDENT, metrics, post, reset_peak, serving

Json = dict[str, Any]

# Ten times the size may cost this many times as much: ten, and room for a cache that the larger one does not fit.
LIMIT = 13
# Growth below this is the allocator's noise.
NOISE_BYTES = 2 << 20
# With a window, so that attention too grows only in proportion.
STAND_IN = {
    "model_type": "qwen2",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "use_sliding_window": True,
    "sliding_window": 64,
    "max_window_layers": 0,
    "max_position_embeddings": 1 << 18,
    "tie_word_embeddings": True,
}


def words(count: int) -> str:
    return " ".join(random.choices(["river", "stone", "clock", "apple", "north", "glass"], k=count))


def long_prompt(tokens: int) -> Json:
    return {"messages": [{"role": "user", "content": words(tokens)}]}


def tool_loop(messages: int) -> Json:
    history = long_prompt(20)["messages"]
    for step in map(str, range(messages // 2)):
        call = {"id": step, "function": {"name": "read", "arguments": f'{{"file": "{words(1)}"}}'}}
        history.append({"role": "assistant", "reasoning_content": words(5), "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": step, "content": words(10)})
    return {"messages": history}


def schema(properties: int) -> Json:
    """With new names each time, so that nothing compiled can be used again."""
    names = [f"{words(1)}_{index}" for index in range(properties)]
    fields = {name: {"type": random.choice(["string", "integer"]), "description": words(8)} for name in names}
    return {"type": "object", "properties": fields, "required": names, "additionalProperties": False}


def tool_list(count: int) -> Json:
    functions = [{"name": f"f{index}", "description": words(40), "parameters": schema(5)} for index in range(count)]
    return long_prompt(20) | {"tools": [{"type": "function", "function": function} for function in functions]}


def forced_call(count: int) -> Json:
    return tool_list(count) | {"tool_choice": "required"}


def formatted(properties: int) -> Json:
    return long_prompt(20) | {"guided_json": schema(properties)}


def cost(command: list[str], make: Callable[[int], Json], size: int, others: int = 0) -> tuple[float, float]:
    """Seconds and bytes, after `others` other conversations."""
    with serving(command) as (url, pid):

        def once(body: Json) -> float:
            start = time.perf_counter()
            post(url + CHAT, body | {"max_tokens": 1})
            return time.perf_counter() - start

        # The first grammar builds tables of the vocabulary.
        for body in [formatted(1), *(long_prompt(50) for _ in range(others))]:
            once(body)
        reset_peak(pid)
        before = metrics(url)[RESIDENT]
        first, growth = once(make(size)), metrics(url)[PEAK] - before
        return min(first, *(once(make(size)) for _ in range(4))), growth


def measure(command: list[str]) -> dict[str, list[tuple[float, float]]]:
    """The cost of each kind of request, at its usual size and at ten times that."""
    sizes = [
        ("prompt tokens", long_prompt, 10_000),
        ("messages of a tool loop", tool_loop, 100),
        ("tools", tool_list, 30),
        ("tools, with a forced call", forced_call, 30),
        ("properties of a schema", formatted, 30),
    ]
    costs = {f"{size} {name}": [cost(command, make, size * times) for times in (1, 10)] for name, make, size in sizes}
    costs["200 other conversations in the cache"] = [cost(command, long_prompt, 50, others) for others in (200, 2000)]
    return costs


def write_stand_in(model: Path, folder: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    kept = {name: config.get("text_config", config)[name] for name in ("vocab_size", "eos_token_id")}
    (folder / "config.json").write_text(json.dumps(STAND_IN | kept))
    for file in [*model.glob("tokenizer*.json"), *model.glob("chat_template.*")]:
        shutil.copy(file, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verbatim")
    parser.add_argument("model", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_stand_in(args.model, Path(folder))
        costs = measure([args.verbatim, "serve", folder, "--random-weights", "--backend", "cpu", "--port", "0"])
    for name, both in costs.items():
        print(f"{name}:", " and ".join(f"{seconds * 1000:.1f} ms, {size / 2**20:.1f} MiB" for seconds, size in both))
    for name, ((seconds, size), (more_seconds, more_size)) in costs.items():
        assert more_seconds <= LIMIT * seconds and more_size <= LIMIT * max(size, NOISE_BYTES), name


if __name__ == "__main__":
    main()
