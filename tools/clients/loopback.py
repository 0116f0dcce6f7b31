"""What the client checks share: they talk only to a server on this machine."""

import json
import re
import urllib.parse
import urllib.request
from http.client import HTTPResponse
from typing import Any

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
