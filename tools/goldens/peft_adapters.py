"""Writes testdata/adapters: PEFT's adapters for some tiny models, and the logprobs that PEFT gives with them."""

import json
import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
TOKENS = json.loads((TESTDATA / "goldens/tokens.json").read_text())[:80]
ALL = {"target_modules": "all-linear", "r": 4, "lora_alpha": 8}
ADAPTERS: dict[str, dict[str, Any]] = {
    "llama": ALL | {"rank_pattern": {"q_proj": 20}, "alpha_pattern": {r"layers\.1\.mlp\.(up|down)_proj": 3}},
    "qwen2": {
        "target_modules": ["k_proj", "v_proj", "up_proj", "lm_head"],
        "r": 2,
        "use_rslora": True,
        "lora_alpha": 3,
    },
    "qwen3_5": ALL,
    "gemma4": ALL | {"r": 2, "lora_alpha": 2},
    "qwen3_moe": {"target_modules": ["q_proj", "o_proj"], "r": 4, "lora_alpha": 8},
}


def logprobs(model: torch.nn.Module) -> list[float]:
    """Of each token after the first."""
    tokens = torch.tensor([TOKENS])
    every = model(input_ids=tokens).logits[0, :-1].log_softmax(-1)
    return [round(value, 5) for value in every.gather(1, tokens[0, 1:, None])[:, 0].tolist()]


@torch.no_grad()
def write(name: str, settings: dict[str, Any]) -> None:
    base, folder = TESTDATA / "models" / name, TESTDATA / "adapters" / name
    is_nested = "text_config" in json.loads((base / "config.json").read_text())
    kind = transformers.AutoModelForImageTextToText if is_nested else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = peft.get_peft_model(kind.from_pretrained(base, dtype=torch.float32), peft.LoraConfig(**settings)).eval()
    before = logprobs(model)
    for key, tensor in model.named_parameters():
        if "lora_B" in key:
            tensor.normal_(std=0.15)
    after = logprobs(model)
    print(name, "moves logprobs by up to", max(abs(a - b) for a, b in zip(before, after, strict=True)))
    shutil.rmtree(folder, ignore_errors=True)
    model.peft_config["default"].base_model_name_or_path = f"testdata/models/{name}"
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    (folder / "logprobs.json").write_text(json.dumps({"tokens": TOKENS, "logprobs": after}, separators=(",", ":")))


if __name__ == "__main__":
    for name, settings in ADAPTERS.items():
        write(name, settings)
