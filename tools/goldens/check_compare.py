#!/usr/bin/env python3
"""Check `verbatim compare`'s perplexity against that of transformers in f32, on the same text and windows.

usage: check_compare.py VERBATIM MODEL TEXT [WINDOWS]      (needs: torch and transformers)
"""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

WINDOW = 512
TOLERANCE = 0.01


@torch.no_grad()
def perplexity(name: str, text: str, windows: int) -> tuple[float, int]:
    """Also returns how many tokens were predicted."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    loader: Any = transformers.AutoModelForCausalLM
    model = loader.from_pretrained(name, dtype=torch.float32)
    start, tokens = tokenizer("").input_ids[:1], tokenizer(text, add_special_tokens=False).input_ids
    length, loss, predicted = WINDOW - len(start), 0.0, 0
    for first in range(0, len(tokens), length)[:windows]:
        window = torch.tensor([start + tokens[first : first + length]])
        if (count := window.shape[1] - 1) > 0:
            loss += count * model(window, labels=window).loss.item()
            predicted += count
    return math.exp(loss / predicted), predicted


def main() -> int:
    binary, name, text, windows = [*sys.argv[1:], "4"][:4]
    command = [binary, "compare", name, "--text", text, "--window", str(WINDOW), "--max-windows", windows, "--json"]
    ours = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    theirs, predicted = perplexity(name, Path(text).read_text(encoding="utf-8-sig"), int(windows))
    error = ours["perplexity"] / theirs - 1
    print(f"verbatim: {ours['perplexity']:.4f} over {ours['tokens']} tokens")
    print(f"transformers: {theirs:.4f} over {predicted} tokens, a difference of {error:+.4%}")
    return 0 if abs(error) < TOLERANCE and ours["tokens"] == predicted else 1


if __name__ == "__main__":
    sys.exit(main())
