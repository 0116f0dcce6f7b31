"""Check that the host's time for a request grows no faster than its size, against the scripted example.

usage: scaling.py BASE_URL

Serve `cargo run -p verbatim-server --example scripted MODEL_DIR VOCABULARY PORT MARKER REPLY`, whose model costs next
to nothing, so that a request's time is that of parsing, the template, the tokenizer and the engine's bookkeeping.
"""

import argparse
import random
import time
from collections.abc import Callable
from typing import Any

from loopback import base_url, post

Messages = list[dict[str, Any]]

# Ten times the size may take this many times as long: ten, and room for a cache that the larger one does not fit.
LIMIT = 13


def words(count: int) -> str:
    return " ".join(random.choices(["river", "stone", "clock", "apple", "north", "glass"], k=count))


def long_prompt(tokens: int) -> Messages:
    return [{"role": "user", "content": words(tokens)}]


def tool_loop(messages: int) -> Messages:
    history = long_prompt(20)
    for step in map(str, range(messages // 2)):
        call = {"id": step, "function": {"name": "read", "arguments": f'{{"file": "{words(1)}"}}'}}
        history.append({"role": "assistant", "reasoning_content": words(5), "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": step, "content": words(10)})
    return history


def seconds(url: str, make: Callable[[int], Messages], size: int) -> float:
    def once() -> float:
        body, start = {"messages": make(size), "max_tokens": 1}, time.perf_counter()
        post(f"{url}/v1/chat/completions", body)
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", type=base_url)
    url = parser.parse_args().url

    def after_conversations(count: int) -> float:
        for _ in range(count):
            post(f"{url}/v1/chat/completions", {"messages": long_prompt(50), "max_tokens": 1})
        return seconds(url, long_prompt, 50)

    times = {
        "200 and 2,000 cached conversations": (after_conversations(200), after_conversations(1800)),
        "10,000 and 100,000 tokens": (seconds(url, long_prompt, 10_000), seconds(url, long_prompt, 100_000)),
        "100 and 1,000 messages": (seconds(url, tool_loop, 100), seconds(url, tool_loop, 1000)),
    }
    for name, (usual, large) in times.items():
        print(f"{name}: {usual * 1000:.1f} and {large * 1000:.1f} ms")
    assert all(large <= LIMIT * usual for usual, large in times.values())


if __name__ == "__main__":
    main()
