#!/usr/bin/env python3
"""Train the tiny target and DFlash2 drafter in testdata/drafters, and record the oracle's greedy tokens a round.

usage: train_drafter.py      (needs: pip install -r requirements.txt; about a minute on two cores)
"""

import random
import time
from collections.abc import Callable
from typing import Any

import dflash.model
import tiny_drafters as tiny
import torch
import torch_drafters
import torch_models
import transformers
from generate import write_golden
from generate_drafters import emptied
from tiny_configs import BASE, Config
from torch.nn.functional import cross_entropy

SHAPE: Config = {"vocab_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
TARGET: Config = BASE | SHAPE | {"model_type": "qwen3", "num_hidden_layers": 3, "rope_theta": 1e4}
DRAFTER: Config = tiny.DFLASH2 | SHAPE | {"dflash_config": tiny.DFLASH2["dflash_config"] | {"target_layer_ids": [0, 1]}}
PHRASES, NOISE = 20, 0.1
PROMPTS, PROMPT_TOKENS, REPLY_TOKENS = 24, 12, 48
LENGTH = PROMPT_TOKENS + REPLY_TOKENS + 4


def corpus(count: int) -> torch.Tensor:
    """Texts of short phrases, each of which the two before it usually decide."""
    rng = random.Random(0)
    phrases = [rng.sample(range(3, SHAPE["vocab_size"]), rng.randint(2, 4)) for _ in range(PHRASES)]
    usual = [rng.sample(range(PHRASES), PHRASES) for _ in range(PHRASES)]
    texts = []
    for _ in range(count):
        text: list[int] = []
        before, last = rng.randrange(PHRASES), rng.randrange(PHRASES)
        while len(text) < LENGTH:
            text += phrases[last]
            before, last = last, rng.randrange(PHRASES) if rng.random() < NOISE else usual[last][before]
        texts.append(text[:LENGTH])
    return torch.tensor(texts)


def train(model: Any, steps: int, loss_of_a_batch: Callable[[], torch.Tensor]) -> None:
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=5e-3, total_steps=steps)
    for _ in range(steps):
        optimiser.zero_grad()
        (loss := loss_of_a_batch()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    print(f"{type(model).__name__}: a loss of {loss.item():.2f} after {steps} steps")
    # What is measured is what is stored.
    model.requires_grad_(False).bfloat16()


def train_drafter(target: Any, texts: torch.Tensor) -> Any:
    drafter = torch_drafters.dflash_model(DRAFTER, TARGET["num_hidden_layers"])
    for name, kernel in drafter.named_parameters():
        if name.endswith("base_kernel"):
            kernel.data.zero_()[:, 0] = 1
    contexts = dflash.model.extract_context_feature(
        torch_drafters.layer_outputs(target, texts), drafter.target_layer_ids
    )

    def loss() -> torch.Tensor:
        rows, anchor = torch.randint(len(texts), (32,)), int(torch.randint(4, LENGTH - drafter.block_size, ()))
        block, selector = texts[rows, anchor : anchor + drafter.block_size], drafter.candidate_selector
        hidden = torch_drafters.block_hidden(drafter, target, contexts[rows, :anchor], block[:, 0])
        logits = drafter.compute_logits(hidden, target.lm_head)
        gated = selector.predecessor_codebook(block[:, :-1]) * selector.hidden_projection(hidden)
        scores = logits + gated @ selector.successor_codebook.weight.T
        return cross_entropy(logits.mT, block[:, 1:]) + cross_entropy(scores.mT, block[:, 1:])

    train(drafter, 450, loss)
    return drafter


def main() -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    prompts, texts = corpus(PROMPTS + 2000).split([PROMPTS, 2000])
    target: Any = torch_models.build(TARGET)

    def loss() -> torch.Tensor:
        batch = texts[torch.randint(len(texts), (16,))]
        return target(batch, labels=batch).loss

    train(target, 700, loss)
    target.save_pretrained(target_folder := emptied("trained-target"))
    target = torch_drafters.load(target_folder).requires_grad_(False)
    torch_drafters.save_dflash(folder := emptied("trained-dflash2"), train_drafter(target, texts).state_dict(), DRAFTER)
    drafter = torch_drafters.load_dflash(folder, DRAFTER, TARGET["num_hidden_layers"])

    # The oracle's statistics otherwise wait for a GPU.
    dflash.model._cuda_time = time.perf_counter
    replies: list[Config] = []
    for prompt in prompts[:, :PROMPT_TOKENS]:
        run = dflash.model.dflash_generate(drafter, target, prompt[None], REPLY_TOKENS, None, return_stats=True)
        reply = run.output_ids[0, PROMPT_TOKENS:].tolist()
        replies.append({"prompt": prompt.tolist(), "reply": reply, "rounds": len(run.acceptance_lengths)})
    write_golden("trained", replies)
    print(f"{PROMPTS * (REPLY_TOKENS - 1) / sum(reply['rounds'] for reply in replies):.3f} tokens a round")


if __name__ == "__main__":
    main()
