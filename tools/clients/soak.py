"""Keep a server busy with clients that talk, stall, leave and send nonsense, and check every reply that finishes.

usage: soak.py BASE_URL [--seconds 600] [--clients 64] [--solo SECONDS] [--tokens 32] [--ids VOCABULARY]
               [--hostile SECONDS] [--cap-gib 2]

First, seeded conversations are run one request at a time, with no drafts and no cache, for as long as --solo allows.
The clients then replay them in random ways, and each reply must have its solo run's tokens and logprob bits. It also
fails on an unexpected status, on memory that grows in the second half, and if the server never had to evict: start it
with a small --memory-gib or --prompt-cache-gib. It needs only the standard library.

With --hostile, which needs SmolLM2, the clients then go on beside the requests of `hostile.py`, and beside long ones
that outgrow the server's memory. It also fails if no stream had to be paused, if `/health` ever takes over 0.2 s, or if
resident memory ever passed --cap-gib.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import random
import re
import threading
import time
import urllib.parse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import hostile
from loopback import CHAT, COMPLETIONS, MESSAGES, PEAK, RESIDENT, RESPONSES, base_url, metrics, post

Json = dict[str, Any]

WORDS = ["river", "stone", "clock", "apple", "violin", "north", "seven", "glass", "fox", "paper", "été", "東京"]
TASKS = ["Repeat this list twice:", "Write a story with these words:", "Sort these words:"]
BAD_FIELDS: list[Json] = [{"temperature": -1}, {"n": 10**6}, {"logit_bias": {"999999999": 1}}, {"guided_regex": "(a"}]
BAD_BODIES = [b"", b"{", b"[" * 5000, b"\xff\xfe"]
COUNTERS = {
    "tokens generated": "vllm:generation_tokens_total",
    "drafts kept": "vllm:spec_decode_num_accepted_tokens_total",
    "tokens from the cache": "vllm:prefix_cache_hits_total",
    "evictions": "verbatim:cache_evictions_total",
    "pauses": "vllm:num_preemptions_total",
    "failed": "verbatim:choices_failed_total",
}
BUSY = ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
# Beyond this, growth over the second half is a leak and not the allocator's noise.
LEAK_BYTES = 16 << 20
HEALTH_SECONDS = 0.2
# Hostile clients at a time, and the seconds after which each hangs up.
NEIGHBOURS, PATIENCE = 3, 4
MOST_SIEGES = 4

# A reply is searched and not parsed, so that one process keeps up with a GPU. Quotes in a model's text are escaped.
DIGEST = re.compile(rb'"token_sha256":"(\w+)"')
LOGPROBS = re.compile(rb'"(?:logprob":|token_logprobs":\[)([-+.,e\d]*\d)')


def logprobs(reply: bytes) -> list[float]:
    return [float(number) for numbers in LOGPROBS.findall(reply) for number in numbers.split(b",")]


@dataclass
class Turn:
    request: Json
    digest: bytes
    logprobs: list[float]


class Soak:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.address = urllib.parse.urlparse(args.url)
        self.route = COMPLETIONS if args.ids else CHAT
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []

    def words(self, rng: random.Random, role: str) -> list[Any]:
        """A message, or its like in ids, as a list to add to a history."""
        length = rng.randint(2, self.args.tokens)
        if self.args.ids:
            return [rng.randrange(self.args.ids) for _ in range(length)] * 4
        return [{"role": role, "content": f"{rng.choice(TASKS)} {' '.join(rng.choices(WORDS, k=length))}"}]

    def opening(self, rng: random.Random) -> list[Any]:
        """One of a few, so that conversations share pages."""
        return self.words(random.Random(rng.randrange(3)), "system")

    def request(self, rng: random.Random, history: list[Any]) -> Json:
        settings = {"seed": rng.randrange(2**32), "temperature": rng.choice([0, 0.8]), "top_p": rng.choice([1, 0.9])}
        prompt = {"prompt": history, "logprobs": 0} if self.args.ids else {"messages": history, "logprobs": True}
        return {**prompt, **settings, "max_tokens": rng.randint(2, self.args.tokens)}

    def solo_conversation(self, rng: random.Random) -> list[Turn]:
        history, turns = self.opening(rng), []
        for _ in range(rng.randint(1, 4)):
            request = self.request(rng, history + self.words(rng, "user"))
            alone = {**request, "draft": False, "cache": False, "return_token_ids": True}
            reply = post(self.args.url + self.route, alone)
            choice = reply["choices"][0]
            if self.args.ids:
                history, scores = request["prompt"] + choice["token_ids"], choice["logprobs"]["token_logprobs"]
            else:
                history = [*request["messages"], choice["message"]]
                scores = [token["logprob"] for token in choice["logprobs"]["content"]]
            turns.append(Turn(request, reply["verbatim"]["token_sha256"].encode(), scores))
        return turns

    async def exchange(self, route: str, body: bytes, status: int, stall: float = 0) -> bytes | None:
        """The reply, or None if it has the wrong status. It stalls in the middle of the request and of the reply."""
        reader, writer = await asyncio.open_connection(self.address.hostname, self.address.port)
        try:
            head = (
                f"POST {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            writer.write(head.encode() + body[: len(body) // 2])
            await asyncio.sleep(stall)
            writer.write(body[len(body) // 2 :])
            line = await reader.readline()
            if stall:
                writer.transport.pause_reading()  # type: ignore[attr-defined]
                await asyncio.sleep(stall)
                writer.transport.resume_reading()  # type: ignore[attr-defined]
            reply = await reader.read()
        finally:
            writer.transport.abort()
        if line.split()[1:2] == [b"%d" % status]:
            return reply
        self.faults.append(f"{line!r} in place of {status}: {reply[-300:]!r} for {body[:300]!r}")
        return None

    async def replay(self, rng: random.Random, turn: Turn) -> None:
        route = self.route if self.args.ids else rng.choice([CHAT, CHAT, MESSAGES, RESPONSES])
        request = {**turn.request, "stream": rng.random() < 0.7, "draft": rng.random() < 0.8}
        if route == RESPONSES:
            request |= {"input": request.pop("messages"), "max_output_tokens": request.pop("max_tokens")}
        stall = rng.uniform(0.2, 2) if rng.random() < 0.1 else 0
        reply = await self.exchange(route, json.dumps(request).encode(), 200, stall)
        if reply is None:
            return
        self.counts.update(["replies", "stalled"] if stall else ["replies"])
        has_logprobs = route == self.route
        if DIGEST.findall(reply) != [turn.digest] or (has_logprobs and logprobs(reply) != turn.logprobs):
            self.faults.append(f"a reply differs from its solo run: {route} {json.dumps(request)} {reply[-300:]!r}")

    async def leave(self, rng: random.Random) -> None:
        """Hangs up on a new, long request, which is by then queued, filling or decoding."""
        # Bounded, since one rare reply of a whole context would raise the allocator's high-water mark like a leak.
        limit = 16 * self.args.tokens
        request = self.request(rng, self.opening(rng) + self.words(rng, "user"))
        request |= {"stream": rng.random() < 0.5, "n": rng.choice([1, 1, 3]), "ignore_eos": True, "max_tokens": limit}
        try:
            await asyncio.wait_for(self.exchange(self.route, json.dumps(request).encode(), 200), rng.expovariate(1))
        except TimeoutError:
            self.counts["cancelled"] += 1

    async def misbehave(self, rng: random.Random, turn: Turn) -> None:
        body = rng.choice([*BAD_BODIES, *(json.dumps(turn.request | bad).encode() for bad in BAD_FIELDS)])
        await self.exchange(self.route, body, 400)
        self.counts["bad requests"] += 1

    async def client(self, rng: random.Random, conversations: list[list[Turn]], end: float) -> None:
        while True:
            for turn in rng.choice(conversations):
                if time.monotonic() > end or self.faults:
                    return
                if rng.random() < 0.25:
                    await self.leave(rng)
                if rng.random() < 0.1:
                    await self.misbehave(rng, turn)
                await self.replay(rng, turn)

    async def crowd(self, conversations: list[list[Turn]], seconds: float) -> list[float]:
        """The server's resident memory through the run."""
        end, resident = time.monotonic() + seconds, []
        clients = (self.client(random.Random(seed), conversations, end) for seed in range(self.args.clients))
        done = asyncio.ensure_future(asyncio.wait_for(asyncio.gather(*clients), seconds + 120))
        while not done.done():
            await asyncio.wait([done], timeout=seconds / 20)
            resident.append((await asyncio.to_thread(metrics, self.args.url))[RESIDENT])
        await done
        return resident

    def neighbour(self, requests: list[hostile.Hostile], enough: threading.Event) -> None:
        """Sends each of `requests` at least once. Any may be refused, but none may be the server's fault."""
        for sent, request in enumerate(itertools.cycle(requests)):
            if enough.is_set() and sent >= len(requests):
                return
            for _ in range(request.copies):
                status, _ = hostile.attempt(self.args.url, request, PATIENCE)
                self.counts["hostile requests"] += 1
                if status not in (None, 200, 400, 429):
                    self.faults.append(f"{status} for {request.name}")

    def hog(self, enough: threading.Event) -> None:
        """Forces pauses. Its choices share their prompt's pages when they are let in, and then each needs its own."""
        rng = random.Random(0)
        while not enough.is_set():
            request = {"prompt": [rng.randrange(1000) for _ in range(60)], "n": 32, "max_tokens": 500}
            body = json.dumps(request | {"ignore_eos": True}).encode()
            hostile.attempt(self.args.url, hostile.Hostile("hog", COMPLETIONS, body), 4 * PATIENCE)

    def siege(self, conversations: list[list[Turn]]) -> dict[str, bool]:
        """The crowd again, with hostile neighbours. Returns what may have gone wrong, and whether it did."""
        requests, replies = hostile.requests(), self.counts["replies"]
        # `/health` is timed from a process of its own, which does not wait for this one's threads.
        with (
            multiprocessing.Manager() as manager,
            ProcessPoolExecutor(1) as apart,
            ThreadPoolExecutor(NEIGHBOURS + 1) as pool,
        ):
            enough = manager.Event()
            health = apart.submit(hostile.slowest_health, self.args.url, enough)
            others = [pool.submit(self.neighbour, requests[first::NEIGHBOURS], enough) for first in range(NEIGHBOURS)]
            others.append(pool.submit(self.hog, enough))
            try:
                # Whether memory runs out in a given time depends on the machine's speed, so the siege may be repeated.
                for _ in range(MOST_SIEGES):
                    asyncio.run(self.crowd(conversations, self.args.hostile))
                    if metrics(self.args.url)[COUNTERS["pauses"]] > 0:
                        break
            finally:
                enough.set()
        for other in others:
            other.result()
        now, replies = metrics(self.args.url), self.counts["replies"] - replies
        print(f"hostile: {replies} replies, /health in {health.result():.3f} s, peak {now[PEAK] / 2**20:.0f} MiB")
        return {
            f"/health took over {HEALTH_SECONDS} s": health.result() > HEALTH_SECONDS,
            "memory passed the cap": now[PEAK] > self.args.cap_gib * 2**30,
            "no reply finished beside the hostile requests": replies == 0,
            "no stream was paused: give the server less memory": now[COUNTERS["pauses"]] == 0,
        }

    def run(self) -> None:
        rng, end = random.Random(0), time.monotonic() + (self.args.solo or self.args.seconds / 6)
        conversations = [self.solo_conversation(rng)]
        while time.monotonic() < end:
            conversations.append(self.solo_conversation(rng))
        print(f"solo: {len(conversations)} conversations, {sum(map(len, conversations))} turns", flush=True)
        before = metrics(self.args.url)
        resident = asyncio.run(self.crowd(conversations, self.args.seconds))
        time.sleep(1)
        print("resident MiB:", *(round(size / 2**20) for size in resident), flush=True)
        checks = {
            "memory grew": metrics(self.args.url)[RESIDENT] > max(resident[: len(resident) // 2 + 1]) + LEAK_BYTES
        }
        if self.args.hostile:
            checks |= self.siege(conversations)
            time.sleep(1)
        after = metrics(self.args.url)

        for label, name in COUNTERS.items():
            self.counts[label] = int(after[name] - before[name])
        print(", ".join(f"{count} {label}" for label, count in self.counts.items()))
        checks |= {
            "streams outlived their clients": any(after[name] for name in BUSY),
            "the engine failed a choice": self.counts["failed"] > 0,
            "nothing was evicted: give the server less memory": self.counts["evictions"] == 0,
            "no reply finished": self.counts["replies"] == 0,
        }
        self.faults += [fault for fault, holds in checks.items() if holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", type=base_url)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--solo", type=float, help="seconds for the solo runs; a sixth of --seconds if left out")
    parser.add_argument("--tokens", type=int, default=32, help="scales the lengths of messages and replies")
    parser.add_argument("--ids", type=int, metavar="VOCABULARY", help="send ids below this, for lack of a tokenizer")
    parser.add_argument("--hostile", type=float, metavar="SECONDS", help="then go on beside hostile requests")
    parser.add_argument("--cap-gib", type=float, default=2, help="with --hostile, the most resident memory")
    soak = Soak(parser.parse_args())
    soak.run()
    if soak.faults:
        raise SystemExit("\n".join(soak.faults[:10]))
    print("every reply equals its solo run")


if __name__ == "__main__":
    main()
