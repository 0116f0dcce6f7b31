"""What the client checks share: they talk only to a server on this machine."""

import contextlib
import json
import re
import subprocess
import threading
import urllib.parse
import urllib.request
from collections.abc import Iterator
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
RESIDENT, PEAK = "process_resident_memory_bytes", "verbatim:peak_resident_bytes"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def base_url(url: str) -> str:
    """For argparse. Without `/v1`."""
    if urllib.parse.urlparse(url).hostname not in ("127.0.0.1", "localhost", "::1"):
        raise ValueError(url)
    return url.rstrip("/").removesuffix("/v1")


def send(url: str, body: dict[str, Any]) -> HTTPResponse:
    """The open reply, to be read as it arrives."""
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    reply: HTTPResponse = OPENER.open(request, timeout=600)
    return reply


def post(url: str, body: dict[str, Any]) -> Any:
    with send(url, body) as reply:
        return json.load(reply)


def metrics(url: str) -> dict[str, float]:
    """By name, whatever the labels."""
    with OPENER.open(f"{url}/metrics", timeout=60) as reply:
        samples = re.findall(r"^([\w:]+)\{.*\} (\S+)$", reply.read().decode(), re.MULTILINE)
    return {name: float(value) for name, value in samples}


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[tuple[str, int]]:
    """Starts a server, and gives its URL and its process's id."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        # The rest of the log is read so that the server never waits to write it.
        drain = threading.Thread(target=server.stderr.read)
        try:
            log = ""
            for line in server.stderr:
                log += line
                if "listening on" in line:
                    break
            else:
                raise SystemExit(f"the server did not start:\n{log}")
            drain.start()
            yield base_url(log.split()[-1]), server.pid
        finally:
            server.kill()
            if drain.ident:
                drain.join()


def reset_peak(pid: int) -> None:
    """Makes Linux forget the most memory that a process has had so far."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
