"""Check structured output on a real model: hot, seeded replies validate, and drafts change none of them.

usage: schemas.py BASE_URL [--replies N] [--cost]

With --cost, also compares the decode rate under a JSON grammar with the free one.
"""

import argparse
import json
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema
from loopback import base_url, post

Json = dict[str, Any]

LEAVES: list[Json] = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "string", "minLength": 2, "maxLength": 12},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": ["string", "null"], "maxLength": 6},
    {"enum": ["red", "grün", 7, None]},
    {"const": {"fixed": [1, 'a"b']}},
]


def random_schema(rng: random.Random, depth: int) -> Json:
    kind = rng.choice(["object", "array", "anyOf", "leaf", "leaf"]) if depth < 2 else "leaf"
    if depth == 0 or kind == "object":
        keys = rng.sample(["name", "size", "tags", "où", "a b", "kind"], rng.randint(1, 3))
        properties = {key: random_schema(rng, depth + 1) for key in keys}
        required = keys[: rng.randint(1, len(keys))]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth + 1), "minItems": rng.randint(0, 2), "maxItems": 3}
    return {"anyOf": rng.sample(LEAVES, 2)} if kind == "anyOf" else rng.choice(LEAVES)


def ask(url: str, schema: Json | None, **settings: Any) -> Json:
    shape = {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}} if schema else None
    messages = [{"role": "user", "content": "Invent a long record, as JSON."}]
    return dict(post(f"{url}/v1/chat/completions", {"messages": messages, "response_format": shape, **settings}))


def check(url: str, seed: int) -> tuple[bool, int]:
    """Whether the reply finished, and how many drafts it kept."""
    schema = random_schema(random.Random(seed), 0)
    settings = {"seed": seed, "temperature": 1.5, "max_tokens": 200, "logprobs": True}
    drafted, plain = ask(url, schema, **settings), ask(url, schema, **settings, draft=False)
    assert drafted["choices"] == plain["choices"], f"seed {seed}: drafts changed the reply"
    finished = drafted["choices"][0]["finish_reason"] == "stop"
    if finished:
        jsonschema.validate(json.loads(drafted["choices"][0]["message"]["content"]), schema)
    return finished, drafted["speculative"]["accepted"]


def cost(url: str) -> float:
    item = {"type": "object", "properties": {"name": {"type": "string"}, "size": {"type": "integer"}}}
    schema = {"type": "array", "items": {**item, "required": ["name", "size"]}, "minItems": 50}

    def rate(schema: Json | None, seed: int) -> float:
        reply = ask(url, schema, seed=seed, temperature=0.7, max_tokens=96, draft=False, ignore_eos=not schema)
        return float(reply["verbatim"]["tokens_per_second"])

    return 1 - statistics.median(rate(schema, seed) / rate(None, seed) for seed in range(7))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", type=base_url)
    parser.add_argument("--replies", type=int, default=200)
    parser.add_argument("--cost", action="store_true")
    args = parser.parse_args()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: check(args.url, seed), range(args.replies)))
    finished, accepted = sum(done for done, _ in results), sum(kept for _, kept in results)
    print(f"{finished} of {args.replies} replies finished and all of those validate; {accepted} drafts were kept")
    assert finished >= 0.9 * args.replies and accepted >= min(args.replies, 1)
    if args.cost:
        print(f"a grammar costs {cost(args.url):.1%} of the decode rate")


if __name__ == "__main__":
    main()
