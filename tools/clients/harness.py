"""Check that lm-eval scores a small local task through the server as it does through transformers.

usage: harness.py BASE_URL MODEL_DIR      (needs: pip install 'lm-eval[api]' torch transformers accelerate)

The server must be serving MODEL_DIR. The task is generated here, so nothing is downloaded.
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path
from typing import Any

from loopback import base_url

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Ghana": "Accra",
    "Mali": "Bamako",
    "Laos": "Vientiane",
    "Fiji": "Suva",
}


def write_task(folder: Path) -> dict[str, Any]:
    """Capitals, which a small model mostly knows, and sums, which it mostly does not."""
    rng = random.Random(0)
    sums = {f"{a} + {b} =": str(a + b) for a, b in (rng.sample(range(11, 90), 2) for _ in range(20))}
    rows = []
    for answers in ({f"The capital of {country} is": city for country, city in CAPITALS.items()}, sums):
        for question, answer in answers.items():
            choices = sorted([answer, *rng.sample(sorted(set(answers.values()) - {answer}), 3)])
            rows.append({"question": question, "choices": choices, "label": choices.index(answer)})
    (folder / "task.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "task.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


def evaluate(task: dict[str, Any], backend: str, **settings: Any) -> tuple[float, list[float]]:
    """The accuracy, and the log-likelihood of every choice."""
    import lm_eval

    results = lm_eval.simple_evaluate(backend, settings, tasks=[dict(task)], device="cpu", bootstrap_iters=0)
    samples = sorted(results["samples"]["local"], key=lambda sample: sample["doc_id"])
    return results["results"]["local"]["acc,none"], [score for row in samples for score, _ in row["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", type=base_url)
    parser.add_argument("model")
    args = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", OPENAI_API_KEY="unused", no_proxy="*")
    served = {"model": args.model, "base_url": f"{args.url}/v1/completions", "max_retries": 1}
    with tempfile.TemporaryDirectory() as folder:
        task = write_task(Path(folder))
        alone = evaluate(task, "local-completions", **served, num_concurrent=1)
        together = evaluate(task, "local-completions", **served, num_concurrent=8, batch_size=4)
        reference = evaluate(task, "hf", pretrained=args.model, dtype="float32", batch_size=16)
    error = max(abs(ours - theirs) for ours, theirs in zip(alone[1], reference[1], strict=True))
    print(f"accuracy {alone[0]:.4f}, and {reference[0]:.4f} through transformers")
    print(f"{len(alone[1])} log-likelihoods, at most {error:.4f} from its; identical at 1 and 8: {alone == together}")
    assert alone == together and alone[0] == reference[0]


if __name__ == "__main__":
    main()
