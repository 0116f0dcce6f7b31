"""Trains SmolLM2-135M with GRPO to answer a sum with the bare number: Verbatim's rollouts, and torch's gradients.

usage: grpo.py [--steps N] [--plot FILE]      (needs: pip install torch transformers)

Each step prints its reward and a hash of all its rollouts. To see that a run repeats, compare these lines.
"""

import argparse
import hashlib
import random
import re
from pathlib import Path

import torch
import transformers

from verbatim import LLM, RequestOutput, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP, REPLY_TOKENS = 4, 8, 4


def reward(text: str, answer: int) -> float:
    """A quarter for starting with a number, a quarter for ending the line there, and a half if it is right."""
    found = re.match(r" ?(\d+)(\n|$)?", text)
    return 0.0 if not found else 0.25 + 0.25 * (found[2] is not None) + 0.5 * (int(found[1]) == answer)


def loss(policy: torch.nn.Module, groups: list[RequestOutput], rewards: torch.Tensor) -> torch.Tensor:
    """The rollouts are those of these very weights, so GRPO's ratio is one and needs no clipping."""
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    # Every prompt here has the same length.
    prompts = torch.tensor([group.prompt_token_ids for group in groups for _ in group.outputs])
    replies = [output.token_ids for group in groups for output in group.outputs]
    padded = torch.tensor([reply + [0] * (REPLY_TOKENS - len(reply)) for reply in replies])
    is_real = torch.arange(REPLY_TOKENS) < torch.tensor([len(reply) for reply in replies])[:, None]
    logits = policy(input_ids=torch.cat([prompts, padded[:, :-1]], 1), logits_to_keep=REPLY_TOKENS).logits
    logprobs = logits.log_softmax(-1).gather(2, padded[:, :, None])[:, :, 0]
    return -(advantages[:, None] * logprobs * is_real).sum() / is_real.sum()


def train(steps: int) -> list[float]:
    policy = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-5, fused=True)
    llm, numbers, curve = LLM(MODEL, context=64), random.Random(0), []
    for step in range(steps):
        sums = [(numbers.randint(1, 4), numbers.randint(1, 5)) for _ in range(PROMPTS)]
        params = [SamplingParams(n=GROUP, seed=numbers.getrandbits(32), max_tokens=REPLY_TOKENS) for _ in sums]
        groups = llm.generate([f"Q: {a}+{b}?\nA:" for a, b in sums], params, use_tqdm=False)
        pairs = zip(groups, sums, strict=True)
        rewards = torch.tensor([[reward(output.text, a + b) for output in group.outputs] for group, (a, b) in pairs])
        rollouts = [(output.token_ids, output.cumulative_logprob) for group in groups for output in group.outputs]
        curve.append(rewards.mean().item())
        digest = hashlib.sha256(repr(rollouts).encode()).hexdigest()
        print(f"step {step:2}  reward {curve[-1]:.3f}  rollouts {digest:.12}  {llm.fingerprint}", flush=True)

        loss(policy, groups, rewards).backward()
        optimizer.step()
        optimizer.zero_grad()
        llm.update_weights(policy.state_dict().items())
    return curve


def plot(curve: list[float]) -> str:
    """As SVG."""
    xs = [50 + 460 * step / max(len(curve) - 1, 1) for step in range(len(curve))]
    points = " ".join(f"{x:.0f},{200 - 160 * value:.0f}" for x, value in zip(xs, curve, strict=True))
    lines = ['<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 540 235" width="540" font-family="sans-serif">']
    lines += ['<rect width="540" height="235" fill="white"/><g font-size="13" fill="#24292f">']
    lines += [f'<text x="50" y="22">Mean reward of {PROMPTS * GROUP} rollouts, by step</text>']
    for value in (0, 0.5, 1):
        y = 200 - 160 * value
        lines += [f'<path d="M50 {y}h460" stroke="#d0d7de"/><text x="20" y="{y + 4}">{value}</text>']
    lines += [f'<text x="{x:.0f}" y="222" text-anchor="middle">{step}</text>' for step, x in enumerate(xs)]
    lines += [f'</g><polyline points="{points}" fill="none" stroke="#2f6fde" stroke-width="2"/></svg>', ""]
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    rewards = train(args.steps)
    if args.plot:
        args.plot.write_text(plot(rewards))
