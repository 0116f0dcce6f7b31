"""Spreads prompts over Ray Data's workers, and checks that they answer as one process does.

usage: ray_data.py [MODEL] [--workers N]      (needs: pip install 'ray[data]')

Ray starts a local cluster unless RAY_ADDRESS names one. It may listen on every interface, so run it where that is safe.
"""

import argparse
import os
from typing import Any

from verbatim import LLM, SamplingParams

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


class Sampler:
    """One for each worker. The seed is in the row, so no result depends on which worker or batch the row goes to."""

    def __init__(self, model: str, **options: Any) -> None:
        self.llm = LLM(model, **options)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        params = [SamplingParams(seed=seed, max_tokens=24) for seed in batch["seed"]]
        replies = [output.outputs[0] for output in self.llm.generate(batch["prompt"], params, use_tqdm=False)]
        return batch | {
            "text": [reply.text for reply in replies],
            "logprob": [reply.cumulative_logprob for reply in replies],
            "fingerprint": [self.llm.fingerprint] * len(replies),
            "worker": [os.getpid()] * len(replies),
        }


def main() -> None:
    import ray

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    # With a fixed context, workers that have different amounts of memory still have one fingerprint.
    options = {"model": args.model, "context": 256, "threads": 1}
    rows = [{"prompt": f"Fact {index} about the sea:", "seed": index} for index in range(24)]

    ray.init(include_dashboard=False)
    spread = ray.data.from_items(rows).map_batches(
        Sampler,
        fn_constructor_kwargs=options,
        compute=ray.data.ActorPoolStrategy(size=args.workers),
        batch_size=3,
        num_cpus=0.5,  # On GPUs: num_gpus=1.
    )
    results = sorted(spread.take_all(), key=lambda row: row["seed"])

    alone = Sampler(**options)({name: [row[name] for row in rows] for name in ("prompt", "seed")})
    is_same = all([row[name] for row in results] == alone[name] for name in ("text", "logprob", "fingerprint"))
    print(f"{len(results)} rows from {len({row['worker'] for row in results})} workers; as one process: {is_same}")
    raise SystemExit(not is_same)


if __name__ == "__main__":
    main()
