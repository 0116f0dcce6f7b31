"""Send requests that are made to cost much, and measure what each does to the server and to its other clients.

usage: hostile.py [--only WORD] [--seconds 20] -- SERVER_COMMAND...

The command must serve SmolLM2 on a free port of this machine: `verbatim serve MODEL --port 0`. It is started afresh for
each request, so that its peak memory is that request's. Beside the request, a stream runs, and `/health` and one-token
requests are timed. It prints figures and judges nothing. `soak.py` sends the same requests, and does judge.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import threading
import time
import urllib.parse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from loopback import CHAT, COMPLETIONS, OPENER, PEAK, RESIDENT, RESPONSES, metrics, post, reset_peak, send, serving

# SmolLM2's.
VOCABULARY, LETTER_A = 49152, 81
QUESTION = [{"role": "user", "content": "Tell me a story."}]


@dataclass
class Hostile:
    name: str
    route: str
    body: bytes
    # How many are sent at once.
    copies: int = 1
    # The client hangs up after this many seconds.
    patience: float | None = None


def requests() -> list[Hostile]:
    def make(name: str, route: str, fields: dict[str, Any], filler: bytes = b"", **options: Any) -> Hostile:
        """`filler` takes the place of the string "…", so that no huge list is ever built here."""
        body = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
        return Hostile(name, route, body.replace('"…"'.encode(), filler), **options)

    def many(item: bytes, count: int) -> bytes:
        return b"[" + (item + b",") * (count - 1) + item + b"]"

    chat, one = {"messages": QUESTION}, {"max_tokens": 1}
    endless = {"prompt": "Once", "ignore_eos": True}
    stops = {"stop": [f"{'a' * 1019}{index:04}" for index in range(256)], "logit_bias": {LETTER_A: 100}}
    optional = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(4000)}}
    bias = dict.fromkeys(range(VOCABULARY), 1)
    tool = {"type": "function", "name": "f", "parameters": {"enum": "…"}}
    return [
        make("200 choices of 100 tokens", COMPLETIONS, endless | {"n": 200, "max_tokens": 100}),
        make("256 long stops, all but matched", COMPLETIONS, endless | stops | {"max_tokens": 1100}),
        make("an ambiguous grammar", CHAT, chat | {"guided_grammar": "start: e\ne: e e | /[a-z ]/", "max_tokens": 200}),
        make("four abandoned schemas", CHAT, chat | {"guided_json": optional}, copies=4, patience=0.2),
        make("a prompt of 16M ids", COMPLETIONS, {"prompt": "…"}, many(b"1", 16_000_000)),
        make("an ignored field of 2M objects", CHAT, chat | one | {"unknown": "…"}, many(b'{"a":1}', 2_000_000)),
        make("a schema of 2M objects", RESPONSES, {"input": "hi", "tools": [tool]}, many(b'{"a":1}', 2_000_000)),
        make("a schema of 80,000 objects", RESPONSES, {"input": "hi", "tools": [tool]}, many(b'{"a":1}', 80_000)),
        make("1M messages", CHAT, {"messages": "…"}, many(b'{"role":"user"}', 1_000_000)),
        make("30 MB of text", CHAT, {"messages": [{"role": "user", "content": "…"}]}, b'"%b"' % (b"a " * 15_000_000)),
        make(
            "260 echoes of 4,000 ids", COMPLETIONS, one | {"prompt": [1] * 4000, "echo": True, "logprobs": 0, "n": 260}
        ),
        make("512 copies of 8,000 ids", COMPLETIONS, one | {"prompt": [1] * 8000, "return_token_ids": True, "n": 512}),
        make("a full bias on 1,000 prompts", COMPLETIONS, one | {"prompt": [[1]] * 1000, "logit_bias": bias}),
        make(
            "40 choices with 20 top logprobs",
            CHAT,
            chat | {"ignore_eos": True, "top_logprobs": 20, "n": 40, "max_tokens": 500},
        ),
    ]


def attempt(url: str, request: Hostile, patience: float) -> tuple[int | None, int]:
    """The status and the reply's bytes. There is no status if the client hung up first."""
    address = urllib.parse.urlparse(url).netloc
    with contextlib.closing(http.client.HTTPConnection(address, timeout=request.patience or patience)) as connection:
        try:
            connection.request("POST", request.route, request.body)
            reply = connection.getresponse()
            return reply.status, sum(map(len, iter(lambda: reply.read(1 << 20), b"")))
        except TimeoutError:
            return None, 0


def slowest(ask: Callable[[], object], enough: threading.Event, pause: float) -> float:
    """The longest that `ask` took, until there is `enough`."""
    longest = 0.0
    while not enough.wait(pause):
        start = time.perf_counter()
        ask()
        longest = max(longest, time.perf_counter() - start)
    return longest


def slowest_health(url: str, enough: threading.Event) -> float:
    return slowest(lambda: OPENER.open(f"{url}/health", timeout=60).close(), enough, 0.02)


def longest_gap(url: str, enough: threading.Event) -> float:
    """Between the tokens of short streams, so that their own contexts do not slow them."""
    request = {"prompt": "Once", "max_tokens": 100, "ignore_eos": True, "draft": False, "stream": True}
    gaps = [0.0]
    while not enough.is_set():
        with send(url + COMPLETIONS, request) as reply:
            lines = itertools.takewhile(lambda _: not enough.is_set(), reply)
            times = [time.perf_counter() for line in lines if line.startswith(b"data: {")]
        gaps += [later - earlier for earlier, later in itertools.pairwise(times)]
    return max(gaps)


def measure(url: str, pid: int, request: Hostile, seconds: float) -> str:
    def one_token() -> None:
        post(url + CHAT, {"messages": QUESTION, "max_tokens": 1})

    one_token()
    reset_peak(pid)
    before, enough = metrics(url)[RESIDENT], threading.Event()
    with ThreadPoolExecutor(3 + request.copies) as pool:
        probes = [
            pool.submit(slowest_health, url, enough),
            pool.submit(slowest, one_token, enough, 0.2),
            pool.submit(longest_gap, url, enough),
        ]
        try:
            start = time.perf_counter()
            status, size = max(pool.map(lambda _: attempt(url, request, seconds), range(request.copies)), key=str)
            took = time.perf_counter() - start
            # What was abandoned may still be at work.
            time.sleep(1)
        finally:
            enough.set()
        health, token, gap = (probe.result() for probe in probes)
    sizes = [len(request.body), size, metrics(url)[PEAK] - before]
    cells = [request.name, status or "hung up", f"{took:.1f}", *(f"{size / 2**20:.1f}" for size in sizes)]
    return f"| {' | '.join(map(str, cells))} | {health:.3f} | {token:.2f} | {gap:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--only", action="append", metavar="WORD", help="just the requests with this in their names")
    parser.add_argument("--seconds", type=float, default=20, help="hang up after this long")
    args = parser.parse_args()
    print("| Request | Status | s | Body MiB | Reply MiB | Growth MiB | /health s | One token s | Gap s |")
    for request in requests():
        if any(word in request.name for word in args.only or [""]):
            with serving(args.command) as (url, pid):
                print(measure(url, pid, request, args.seconds), flush=True)


if __name__ == "__main__":
    main()
