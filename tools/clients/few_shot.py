"""Time five-shot multiple-choice tasks in lm-eval through two builds, and check that they give the same scores.

usage: few_shot.py MODEL_DIR VERBATIM OTHER_VERBATIM      (needs: pip install 'lm-eval[api]' transformers)

The questions are those of harness.py, in the two forms that lm-eval's tasks have. As in ARC, each has five examples of
its own, which only its four choices share. As in MMLU, all have the same five examples, and a choice is a letter.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import evaluate, write_task
from loopback import metrics, serving

LETTERS = list("ABCD")
OPTIONS = "".join(f"\n{letter}. {{{{choices[{index}]}}}}" for index, letter in enumerate(LETTERS))
FORMS: dict[str, dict[str, Any]] = {
    "as in ARC": {},
    "as in MMLU": {
        "fewshot_config": {"sampler": "first_n"},
        "doc_to_text": "{{question}}" + OPTIONS + "\nAnswer:",
        "doc_to_choice": LETTERS,
    },
}


def timed(task: dict[str, Any], backend: str, **settings: Any) -> tuple[float, tuple[float, list[float]]]:
    started = time.monotonic()
    result = evaluate(task, backend, **settings)
    return time.monotonic() - started, result


def compare(task: dict[str, Any], model: str, commands: list[str]) -> None:
    results = []
    for command in commands:
        with serving([command, "serve", model, "--port", "0"]) as (url, _):
            served = {"model": model, "base_url": f"{url}/v1/completions"}
            seconds, result = timed(task, "local-completions", **served, num_concurrent=8, batch_size=4)
            counts = metrics(url)
        tokens, cached = (counts[f"vllm:prefix_cache_{name}_total"] for name in ("queries", "hits"))
        print(f"  {command}: accuracy {result[0]:.4f} in {seconds:.1f} s; {cached:.0f} of {tokens:.0f} tokens cached")
        results.append(result)
    print(f"  the {len(results[0][1])} log-likelihoods are identical: {results[0] == results[1]}", flush=True)
    assert results[0] == results[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("commands", nargs=2)
    args = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", OPENAI_API_KEY="unused", no_proxy="*")
    with tempfile.TemporaryDirectory() as folder:
        task = write_task(Path(folder)) | {"num_fewshot": 5, "fewshot_split": "test"}
        # So that lm-eval's own imports and its first reading of the task are not timed.
        evaluate(task, "dummy")
        print(f"lm-eval with no model: {timed(task, 'dummy')[0]:.1f} s, which every time below includes")
        for name, form in FORMS.items():
            print(name)
            compare(task | form, args.model, args.commands)


if __name__ == "__main__":
    main()
