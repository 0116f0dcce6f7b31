"""Writes and runs tiny checkpoints with transformers."""

import copy
import json
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from tiny_configs import Config


def random_like(name: str, initial: torch.Tensor, config: Config) -> torch.Tensor:
    """Random values for a tensor. Norms and gates start at 0 or 1, which would hide a mistake in reading them."""
    if not initial.is_floating_point():
        return initial
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(initial.shape, generator=generator)
    if name.endswith("dt_bias"):
        return noise - 2
    if name.endswith("A_log"):
        return noise / 2
    if name.endswith("sinks"):
        return 2 + noise
    if name.endswith(("router.bias", "proj_bias")):
        return noise / 3
    if name.endswith("router.scale"):
        return 8 + noise
    if name.endswith("value_res_lambda"):
        return noise
    if "hc_norm" in name:
        # Gates then halve these, and leave inputs and logits of the usual size.
        return 1 + noise / 3
    if "conv1d" in name:
        return noise / 2
    if initial.ndim < 2:
        # Gemma does not scale its attention scores, and has learned small norms instead.
        scale = 0.25 if "q_norm" in name and config["model_type"].startswith("gemma4") else 1
        return (initial.float() + noise / 5) * scale
    is_unscaled_table = "embed" in name and not config["tie_word_embeddings"] and "embed_scale" not in config
    return noise if is_unscaled_table else noise / initial.shape[-1] ** 0.5


def build(config: Config) -> transformers.PreTrainedModel:
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    kind = transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
    return kind.from_config(settings, dtype=torch.float32).eval()


@torch.no_grad()
def write(folder: Path, config: Config, *, respell: bool = False, shard: str = "1GB", fuse: bool = False) -> None:
    """With `respell` the config is in transformers' newest spelling. With `fuse` experts are saved as in memory."""
    model = build(config)
    for name, tensor in model.state_dict().items():
        tensor.copy_(random_like(name, tensor, config))
    model.to(getattr(torch, config["torch_dtype"]))
    model.save_pretrained(folder, max_shard_size=shard, save_original_format=not fuse)
    if not respell:
        write_config(folder, config | {"architectures": [type(model).__name__]})


def write_config(folder: Path, config: Config) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")


def loader(folder: Path) -> Any:
    """Some multimodal families have no class for their text model alone."""
    is_whole = json.loads((folder / "config.json").read_text())["model_type"] in ("mistral3", "glm5_next")
    return transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM


@torch.no_grad()
def logits(folder: Path, tokens: list[int]) -> torch.Tensor:
    model, report = loader(folder).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        raise SystemExit(f"{folder} lacks {report['missing_keys']}")
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def rotary(config: Config) -> Config:
    module = build(config).model.rotary_emb
    return {"config": config, "frequencies": module.inv_freq.tolist(), "magnitude": module.attention_scaling}
