"""Check that TRL's clients generate through the server and sync an adapter, which then gives PEFT's logprobs.

usage: trainers.py VERBATIM MODEL      (needs: pip install trl peft torch transformers)

It starts the command VERBATIM on loopback, and trains a LoRA adapter for MODEL for a few steps.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from loopback import serving

TEXT = "The lighthouse at Quillmere is kept by a heron named Obadiah, who lights it at noon."


def train(model: str, tokens: list[int], folder: Path) -> tuple[list[float], list[float]]:
    """Saves an adapter that has learnt the tokens. Gives PEFT's logprobs for them, before and after."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    policy = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer, ids = torch.optim.Adam(policy.parameters(), lr=3e-4), torch.tensor([tokens])
    history = []
    for _ in range(6):
        optimizer.step()
        optimizer.zero_grad()
        logprobs = policy(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        history.append(logprobs.tolist())
        (-logprobs.mean()).backward()
    policy.save_pretrained(folder)
    return history[0], history[-1]


def distance(client: Any, tokens: list[int], wanted: list[float]) -> float:
    """From the logprobs that TRL's teacher scoring reads."""
    scored = client.get_sequence_logprobs([tokens], [1], top_logprobs=2)["actual_logprobs"][0]
    return max(abs(ours - theirs) for (ours,), theirs in zip(scored, wanted, strict=True))


def check(url: str, model: str, folder: Path) -> None:
    import accelerate
    import transformers
    from trl.generation import async_vllm_client, vllm_client

    accelerate.PartialState()
    # The client asks for the package only for its sync over NCCL.
    with mock.patch.object(vllm_client, "is_vllm_available", return_value=True):
        client = vllm_client.VLLMClient(base_url=url)
    syncing = async_vllm_client.AsyncVLLMClient(url)
    syncing.wait_for_server_ready()
    assert (
        syncing.get_world_size() == 1 and syncing.get_max_model_len() > 0 and syncing.get_server_info()["lora_config"]
    )

    tokens = transformers.AutoTokenizer.from_pretrained(model)(TEXT).input_ids
    before, after = train(model, tokens, folder)
    settings = {"n": 2, "max_tokens": 8, "temperature": 0.8, "generation_kwargs": {"seed": 1}}
    old, base_distance = client.generate([tokens[:6]], **settings), distance(client, tokens, before)
    assert len(old["completion_ids"]) == 2 and old == client.generate([tokens[:6]], **settings)

    syncing.pause()
    syncing.load_lora_adapter("trl-policy-v1", str(folder))
    syncing.resume()
    served, client.model = client.model, "trl-policy-v1"
    new, tuned_distance = client.generate([tokens[:6]], **settings), distance(client, tokens, after)
    syncing.unload_lora_adapter("trl-policy-v1")
    client.model = served
    client.reset_prefix_cache()
    assert new != old == client.generate([tokens[:6]], **settings)

    moved = max(abs(first - last) for first, last in zip(before, after, strict=True))
    print(f"training moved {len(after)} logprobs by up to {moved:.2f}")
    print(f"ours are within {tuned_distance:.4f} of PEFT's with the adapter, and {base_distance:.4f} without")
    assert moved > 1 and tuned_distance < 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verbatim")
    parser.add_argument("model")
    args = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", no_proxy="*")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--port", "0", "--admin-dir", folder, "--logprobs-mode", "processed_logprobs"]
        with serving([args.verbatim, "serve", args.model, *flags]) as (url, _):
            check(url, args.model, Path(folder) / "adapter")


if __name__ == "__main__":
    main()
