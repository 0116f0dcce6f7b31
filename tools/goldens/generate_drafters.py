#!/usr/bin/env python3
"""Write the tiny random drafters in testdata/drafters, and their oracles' drafts in testdata/goldens/drafters.json.

usage: generate_drafters.py      (needs: pip install -r requirements.txt, and the models that generate.py writes)
"""

import math
import shutil
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import mlx_drafters
import sparse_models
import tiny_drafters as tiny
import tiny_sparse
import torch
import torch_drafters
import transformers
from generate import TESTDATA, TOKENS, write_golden
from tiny_configs import Config
from torch_drafters import Draft, with_assistant, with_dflash

CHAIN_DRAFTS = 3
# One logit in so many is kept.
STRIDE = 4

Oracle = Callable[[Path, Path, Config], Draft]
DRAFTERS: dict[str, tuple[Callable[[Path, Config], None], Config, Oracle, list[str]]] = {
    "dflash": (torch_drafters.write_dflash, tiny.DFLASH, with_dflash, ["llama", "qwen3", "gemma4", "nemotron_h"]),
    "dflash2": (torch_drafters.write_dflash, tiny.DFLASH2, with_dflash, ["qwen3_5", "glm5_next"]),
    "dflash2-nope": (
        torch_drafters.write_dflash,
        tiny.DFLASH2_NOPE,
        mlx_drafters.with_dflash2,
        ["ricursive", "gemma4-e4b"],
    ),
    "assistant": (torch_drafters.write_assistant, tiny.ASSISTANT, with_assistant, ["gemma4"]),
    "assistant-ordered": (torch_drafters.write_assistant, tiny.ASSISTANT_ORDERED, with_assistant, ["gemma4-e4b"]),
}
HEADS = {
    "qwen3_5-mtp": tiny.QWEN3_5_MTP,
    "qwen3_5_moe-mtp": tiny.QWEN3_5_MOE_MTP,
    "nemotron_h-mtp": tiny.NEMOTRON_H_MTP,
}
SPARSE_HEADS = {"qwen4_exp-mtp": tiny_sparse.QWEN4_EXP_MTP, "glm5_next-mtp": tiny_sparse.GLM5_NEXT_MTP}


def anchors(drafts: int) -> list[int]:
    """Rounds that keep none, all and some drafts: from the start, across the window of 24, across a page, far on."""
    return [at for first in [1, 21, 60] for at in accumulate([first, 1, drafts + 1, 2])] + [300]


def golden(target: str, drafter: str | None, draft: Draft, count: int) -> Config:
    rounds = []
    for anchor in anchors(count):
        tokens, logits = draft(TOKENS[: anchor + 1], count)
        # Where the oracle leaves tokens unscored, all of them must be known.
        stride = 1 if logits.isnan().any() else STRIDE
        rows = [[None if math.isnan(it) else round(it, 3) for it in row[::stride]] for row in logits.tolist()]
        rounds.append({"anchor": anchor, "drafts": tokens, "logits": rows})
    print(f"{drafter or 'the head'} for {target}: logits with a standard deviation of {logits.nan_to_num().std():.2f}")
    return {"target": target, "drafter": drafter, "rounds": rounds}


def emptied(name: str) -> Path:
    shutil.rmtree(TESTDATA / "drafters" / name, ignore_errors=True)
    return TESTDATA / "drafters" / name


@torch.no_grad()
@sparse_models.ties_to(earlier=True)
def main() -> None:
    transformers.logging.disable_progress_bar()
    cases = []
    for name, (write, config, oracle, targets) in DRAFTERS.items():
        write(folder := emptied(name), config)
        count = (config | config.get("dflash_config", {})).get("block_size", CHAIN_DRAFTS + 1) - 1
        for target in (f"models/{target}" for target in targets):
            cases.append(golden(target, f"drafters/{name}", oracle(TESTDATA / target, folder, config), count))
    for name, config in HEADS.items():
        torch_drafters.write_with_head(folder := emptied(name), config)
        cases.append(golden(f"drafters/{name}", None, mlx_drafters.with_head(folder, config), CHAIN_DRAFTS))
    for name, config in SPARSE_HEADS.items():
        sparse_models.write_with_head(folder := emptied(name), config)
        cases.append(golden(f"drafters/{name}", None, sparse_models.with_head(folder, config), CHAIN_DRAFTS))
    write_golden("drafters", cases)


if __name__ == "__main__":
    main()
