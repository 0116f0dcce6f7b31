"""What the oracles need for the families with an indexer: a rule for ties, and their MTP heads."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx_drafters
import mlx_models
import torch
import torch_models
from mlx_models import vlm
from safetensors.torch import load_file, save_file
from tiny_configs import Config
from torch_drafters import WEIGHTS, Draft
from transformers.models.glm5_next import modeling_glm5_next
from transformers.models.qwen4_exp import modeling_qwen4_exp

LAYERS = "model.language_model.layers."


@contextmanager
def ties_to(earlier: bool) -> Iterator[None]:
    """Left alone, transformers breaks an indexer's ties by the length of the prompt, and no setting changes that."""
    select = modeling_qwen4_exp.select_topk_indices

    def stably(scores: torch.Tensor, budget: int) -> torch.Tensor:
        if earlier:
            return select(scores, budget, deterministic=True)
        mirrored = select(scores.flip(-1), budget, deterministic=True)
        return torch.where(mirrored < 0, mirrored, scores.shape[-1] - 1 - mirrored)

    with (
        patch.object(modeling_qwen4_exp, "select_topk_indices", stably),
        patch.object(modeling_glm5_next, "select_topk_indices", stably),
    ):
        yield


def logits(folder: Path, tokens: list[int], rows: list[int]) -> torch.Tensor:
    """It fails unless the rule for ties decides some of `rows`."""
    with ties_to(earlier=True):
        ours = torch_models.logits(folder, tokens)
    with ties_to(earlier=False):
        others = torch_models.logits(folder, tokens[: rows[-1] + 1])
    moved = (ours[rows] - others[rows]).square().mean(-1).sqrt()
    print(f"{folder.name}: ties to the later block would move the rows {rows} by {moved.numpy().round(4)}")
    if moved.max() < 1e-3:
        raise SystemExit(f"no tie decides a recorded row of {folder}")
    return ours


def write_with_head(folder: Path, config: Config) -> None:
    """Transformers builds no head, so its layer takes its shapes from the model's second and last."""
    is_glm, width = config["model_type"] == "glm5_next", config["text_config"]["hidden_size"]
    torch_models.write(folder, config, fuse=not is_glm)
    weights = load_file(folder / WEIGHTS)
    layer = {name.removeprefix(f"{LAYERS}1."): it for name, it in weights.items() if name.startswith(f"{LAYERS}1.")}
    if is_glm:
        root, head = f"{LAYERS}2.", {name: it for name, it in layer.items() if not name.startswith("hc_")}
        head |= {f"{norm}.weight": torch.ones(width) for norm in ["enorm", "hnorm", "shared_head.norm"]}
        head["eh_proj.weight"] = torch.zeros(width, 2 * width)
    else:
        root, head = "mtp.", {f"layers.0.{name}": it for name, it in layer.items()}
        head |= {name.split("language_model.")[1]: it for name, it in weights.items() if "connection_mixer" in name}
        head |= {f"{name}.weight": torch.zeros(width, width) for name in ["fc_embedding", "fc_hidden"]}
        head["pre_fc_norm_embedding.weight"] = torch.zeros(width)
        head["pre_fc_norm_hidden.weight"] = torch.zeros(config["text_config"]["hc_count"] * width)
    # In capitals, `fc_embedding` is not taken for a table.
    seeded = {name: torch_models.random_like(name.replace("embed", "EMBED"), it, config) for name, it in head.items()}
    save_file(weights | {root + name: it.bfloat16() for name, it in seeded.items()}, folder / WEIGHTS, {"format": "pt"})


def with_head(folder: Path, config: Config) -> Draft:
    family, text = config["model_type"], json.loads((folder / "config.json").read_text())["text_config"]
    target = mlx_models.load(folder)[0]
    target.set_dtype(mx.float32)
    module = vlm(f"speculative.drafters.{family}_mtp")
    model: Any = module.Model(module.ModelConfig.from_dict({"text_config": text}))
    weights = mlx_drafters.stored(folder)
    if family == "glm5_next":
        head = {name: it for name, it in weights.items() if name.startswith(f"{LAYERS}2.")}
        head = vlm("speculative.drafters.glm5_next_mtp.split").Glm5NextMTPSplitter().rename(head, text)
        # mlx-vlm blanks the first token that the head reads. Positions serve nothing else in this family.
        model._position_ids = lambda length: mx.ones((1, length))
    else:
        head = {name: it for name, it in weights.items() if name.startswith("mtp.")}
    mlx_drafters.fill(model, head)
    return mlx_drafters.chain(target.language_model, model)
