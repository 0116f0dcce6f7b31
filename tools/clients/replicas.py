"""Check two replicas behind the smg router: they agree, a conversation stays on one, a death costs only its streams.

usage: replicas.py VERBATIM MODEL      (needs: pip install smg)
"""

import argparse
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException
from typing import Any

from loopback import OPENER, metrics, post, send

CHAT = "/v1/chat/completions"
RUNNING = "vllm:num_requests_running"


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextmanager
def running(*command: str) -> Iterator[subprocess.Popen[bytes]]:
    environment = {**os.environ, "no_proxy": "*"}
    with subprocess.Popen(command, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(holds: Callable[[], Any]) -> None:
    for _ in range(600):
        with suppress(OSError):
            if holds():
                return
        time.sleep(0.1)
    raise TimeoutError


def request(topic: str, **more: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": f"{topic}: " * 20 + "tell me a story about this."}]
    return {"model": "local", "messages": messages, "seed": 1, "temperature": 0.8, "max_tokens": 12, **more}


def digest(url: str, body: dict[str, Any]) -> str:
    return str(post(url + CHAT, body)["verbatim"]["token_sha256"])


def check_routing(router: str, replicas: list[str]) -> None:
    digests = {digest(url, request("Rivers")) for url in [*replicas, router]}
    assert len(digests) == 1, digests
    print("both replicas and the router give one hash")
    for topic in ["Owls", "Kettles", "Glaciers", "Bees"]:
        body, previous = request(topic), 0
        for _ in range(3):
            reply = post(router + CHAT, body)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= previous, (topic, reply["usage"])
            previous = reply["usage"]["prompt_tokens"]
            body["messages"] += [reply["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    print("every turn found its conversation in the cache")


def check_death(router: str, replicas: list[str], victim: subprocess.Popen[bytes]) -> None:
    bodies = [request(topic, max_tokens=150, ignore_eos=True) for topic in ["Ants", "Moss", "Tides", "Zinc", "Yaks"]]
    streams = [send(router + CHAT, {**body, "stream": True}) for body in bodies]
    wait_until(lambda: sum(metrics(url)[RUNNING] for url in replicas) == len(bodies))
    doomed = int(metrics(replicas[0])[RUNNING])
    assert 0 < doomed < len(bodies), "the router used one replica only"
    victim.kill()
    lost = 0
    for body, stream in zip(bodies, streams, strict=True):
        text = ""
        with stream, suppress(HTTPException, OSError):
            text = stream.read().decode()
        # A lost request is simply sent again. The others must match such a retry.
        retried = digest(router, body)
        assert retried in text or "token_sha256" not in text
        lost += retried not in text
    assert lost == doomed, (lost, doomed)
    print(f"killing a replica lost its {lost} of {len(bodies)} streams, and every later request was served")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verbatim")
    parser.add_argument("model")
    args = parser.parse_args()
    *ports, front = (free_port() for _ in range(3))
    router, replicas = f"http://127.0.0.1:{front}", [f"http://127.0.0.1:{port}" for port in ports]
    with ExitStack() as stack:
        serve = [args.verbatim, "serve", args.model, "--name", "local", "--threads", "1", "--memory-gib", "1"]
        victim, _ = (stack.enter_context(running(*serve, "--port", port)) for port in ports)
        wait_until(lambda: all(metrics(url) for url in replicas))
        listen = ["--host", "127.0.0.1", "--port", front, "--prometheus-host", "127.0.0.1"]
        quiet = ["--prometheus-port", free_port(), "--log-level", "warn"]
        route = ["--policy", "cache_aware", "--disable-tokenizer-autoload", "--worker-urls", *replicas]
        stack.enter_context(running("smg", "launch", *listen, *quiet, *route))
        wait_until(lambda: json.load(OPENER.open(f"{router}/readiness")).get("healthy_workers") == 2)
        check_routing(router, replicas)
        check_death(router, replicas, victim)


if __name__ == "__main__":
    main()
