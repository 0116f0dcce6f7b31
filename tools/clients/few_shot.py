"""Time a five-shot multiple-choice task in lm-eval through two builds, and check that they give the same scores.

usage: few_shot.py MODEL_DIR VERBATIM OTHER_VERBATIM      (needs: pip install 'lm-eval[api]' transformers)

The task is that of harness.py. Each question has five examples of its own, which its four choices share.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from harness import evaluate, write_task
from loopback import serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("commands", nargs=2)
    args = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", OPENAI_API_KEY="unused", no_proxy="*")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        task = write_task(Path(folder)) | {"num_fewshot": 5, "fewshot_split": "test"}
        # So that lm-eval's own imports and its reading of the task are not timed.
        evaluate(task, "dummy")
        for command in args.commands:
            with serving([command, "serve", args.model, "--port", "0"]) as (url, _):
                started, served = time.monotonic(), {"model": args.model, "base_url": f"{url}/v1/completions"}
                results.append(evaluate(task, "local-completions", **served, num_concurrent=8, batch_size=4))
                print(f"{command}: accuracy {results[-1][0]:.4f} in {time.monotonic() - started:.1f} s")
    print(f"the {len(results[0][1])} log-likelihoods are identical: {results[0] == results[1]}")
    assert results[0] == results[1]


if __name__ == "__main__":
    main()
