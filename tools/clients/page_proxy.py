"""A proxy on loopback for the page's checks. It passes requests on to a server, or answers some from a script."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterable
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from loopback import CHAT


class Exchange(BaseHTTPRequestHandler):
    server: "Proxy"

    def do_GET(self) -> None:
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paths.append(self.path)
        if self.path == CHAT:
            self.server.chats.append(json.loads(self.body))
        script = self.server.scripts.get(self.path) or self.server.scripts.get("*") or Exchange.pass_on
        try:
            script(self)
        except ConnectionError:
            if self.path == CHAT:
                self.server.hung_up.set()

    do_POST = do_GET

    def begin(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def pass_on(self) -> None:
        with contextlib.closing(HTTPConnection(self.server.upstream.removeprefix("http://"))) as connection:
            connection.request(self.command, self.path, self.body, {**self.headers, "Connection": "close"})
            reply = connection.getresponse()
            self.server.statuses.append(reply.status)
            self.begin(reply.status, reply.getheaders())
            while data := reply.read1():
                self.wfile.write(data)

    def log_message(self, format: str, *args: Any) -> None:
        pass


Script = Callable[[Exchange], None]


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, upstream: str) -> None:
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url, self.upstream = f"http://127.0.0.1:{self.server_port}", upstream
        # By path, or under "*" for all.
        self.scripts: dict[str, Script] = {}
        self.paths: list[str] = []
        self.chats: list[Any] = []
        self.statuses: list[int] = []
        # Set when the page leaves a reply before its end.
        self.hung_up = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()


def answer(status: int, kind: str, text: str) -> Script:
    def script(exchange: Exchange) -> None:
        exchange.begin(status, [("Content-Type", kind)])
        exchange.wfile.write(text.encode())

    return script


def hang_up(exchange: Exchange) -> None:
    """As a server that is not there."""


def stream(tokens: Iterable[str], per_second: float = 2000, is_whole: bool = True) -> Script:
    """A chat reply with an event for each token."""

    def script(exchange: Exchange) -> None:
        def send(choice: dict[str, Any], **fields: Any) -> None:
            exchange.wfile.write(f"data: {json.dumps({'choices': [choice], **fields})}\n\n".encode())

        exchange.begin(200, [("Content-Type", "text/event-stream")])
        began, count = time.monotonic(), 0
        for count, token in enumerate(tokens, 1):
            time.sleep(max(0, began + count / per_second - time.monotonic()))
            logprobs = {"content": [{"token": token, "logprob": -1.0, "bytes": list(token.encode())}]}
            send({"delta": {"content": token}, "logprobs": logprobs, "drafted": [count % 3 == 0]})
        if is_whole:
            timings = {"time_to_first_token": 0, "tokens_per_second": per_second}
            send(
                {"delta": {}, "drafted": [], "finish_reason": "stop"},
                usage={"prompt_tokens": 1, "completion_tokens": count, "prompt_tokens_details": {"cached_tokens": 0}},
                speculative={"accepted": count // 3},
                verbatim={"seed": 1, "token_sha256": "0" * 64, "receipt": {}, **timings},
            )

    return script
