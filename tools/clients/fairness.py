"""Time one stream's tokens while a long prompt fills, and a short request that arrives meanwhile.

usage: fairness.py BASE_URL [--prompt 8000]

It sends token ids, so the model needs no tokenizer. It prints figures and judges nothing, since they are timings.
"""

import argparse
import itertools
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from loopback import base_url, post, send

# Tokens that the stream decodes alone, before the fill and after it.
PLAIN_TOKENS = 48


def request(prompt: int, reply: int) -> dict[str, Any]:
    ids = [random.randrange(300, 20000) for _ in range(prompt)]
    return {"prompt": ids, "max_tokens": reply, "temperature": 0, "draft": False, "ignore_eos": True}


def listen(url: str, limit: int, arrivals: list[float], enough: threading.Event) -> None:
    with send(url, {**request(32, limit), "stream": True, "return_token_ids": True}) as reply:
        for line in reply:
            if enough.is_set():
                return
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())


def timed(url: str, body: dict[str, Any]) -> tuple[float, float]:
    start = time.perf_counter()
    post(url, body)
    return start, time.perf_counter()


def gaps(arrivals: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(arrivals)]


def measure(url: str, prompt: int) -> None:
    arrivals: list[float] = []
    enough = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        stream = pool.submit(listen, url, prompt, arrivals, enough)

        def wait_for(tokens: int) -> None:
            wanted = len(arrivals) + tokens
            while len(arrivals) < wanted:
                if stream.done():
                    raise SystemExit(f"the stream ended early: {stream.exception()}")
                time.sleep(0.005)

        wait_for(PLAIN_TOKENS)
        fill = pool.submit(timed, url, request(prompt, 1))
        wait_for(8)
        asked, answered = timed(url, request(16, 1))
        start, end = fill.result()
        wait_for(PLAIN_TOKENS)
        enough.set()

    before, after = [at for at in arrivals if at < start], [at for at in arrivals if at > end]
    during = gaps(arrivals[len(before) - 1 : len(arrivals) - len(after) + 1])
    # The stream's own context grows by a token with each gap, and its plain step in proportion.
    first, last = (statistics.median(gaps(alone)) for alone in (before, after))
    steps = sorted(gap / (first + (last - first) * index / len(during)) for index, gap in enumerate(during))
    print(f"plain step: {first * 1e3:.1f} ms before the fill, {last * 1e3:.1f} ms after")
    print(f"fill: {end - start:.2f} s; the short request took {answered - asked:.3f} s")
    median, high, longest = (steps[round(share * (len(steps) - 1))] for share in (0.5, 0.99, 1))
    print(f"{len(steps)} gaps, in plain steps: median {median:.1f}, 99th percentile {high:.1f}, longest {longest:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", type=base_url)
    parser.add_argument("--prompt", type=int, default=8000)
    args = parser.parse_args()
    measure(f"{args.url}/v1/completions", args.prompt)


if __name__ == "__main__":
    main()
