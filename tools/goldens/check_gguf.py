#!/usr/bin/env python3
"""Check a GGUF file's tokens and logprobs, through the server, against transformers reading the same file.

usage: check_gguf.py VERBATIM TEXT FILE[=ORIGINAL]...      (needs: torch, transformers and gguf)

The error of a logprob is taken against transformers in f32. Its mean may be twice that of transformers in bf16. Token
ids must be those of ORIGINAL, the `tokenizer.json` that the file was converted from. transformers' own class for
SmolLM2 would not do: it drops that file's splitting of digits.
"""

import collections
import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import tokenizers
import torch
import transformers
from gguf_models import TEXTS

TOKENS = 384
MOST_RATIO = 2

Post = Callable[[str, dict[str, Any]], Any]


@contextlib.contextmanager
def serving(binary: str, file: Path) -> Iterator[Post]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        return json.load(
            opener.open(urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers))
        )

    with subprocess.Popen(
        [binary, "serve", file, "--host", "127.0.0.1", "--port", str(port), "--context", "1024"]
    ) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    post("/tokenize", {"prompt": "a"})
                    break
                time.sleep(0.1)
            yield post
        finally:
            server.terminate()


@torch.no_grad()
def oracle_logprobs(file: Path, ids: list[int]) -> Iterator[torch.Tensor]:
    """In f32, and then in bf16."""
    loader: Any = transformers.AutoModelForCausalLM
    model = loader.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    for dtype in [torch.float32, torch.bfloat16]:
        # Rotary frequencies are buffers, which a model that is loaded in bf16 keeps in f32.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        logprobs = model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1)
        yield logprobs[range(len(ids) - 1), ids[1:]]


def check(binary: str, text: str, file: Path, original: str) -> bool:
    texts = [text, *TEXTS]
    with serving(binary, file) as post:
        tokens = [post("/tokenize", {"prompt": text})["tokens"] for text in texts]
        ids = tokens[0][:TOKENS]
        reply = post("/v1/completions", {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0})
    ours = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
    exact, rounded = oracle_logprobs(file, ids)
    error, usual = ((logprobs - exact).abs().mean().item() for logprobs in (ours, rounded))
    print(
        f"{file.name}: error {error:.4f}, and {usual:.4f} in bf16: {error / usual:.2f} times, over {len(ours)} tokens"
    )
    matrices = [tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors if len(tensor.shape) > 1]
    print(f"  matrices: {dict(collections.Counter(matrices))}")
    agree = True
    if original:
        tokenizer = tokenizers.Tokenizer.from_file(original)
        agree = tokens == [tokenizer.encode(text).ids for text in texts]
        print(f"  {sum(map(len, tokens))} token ids {'equal' if agree else 'differ from'} the original's")
    return agree and error <= MOST_RATIO * usual


def main() -> int:
    binary, text, *cases = sys.argv[1:]
    named = (case.partition("=") for case in cases)
    passed = [
        check(binary, Path(text).read_text(encoding="utf-8"), Path(file), original) for file, _, original in named
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
