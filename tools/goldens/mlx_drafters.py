"""Drafts with mlx-vlm, the oracle for MTP heads and for layers without rotary."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_models
import numpy as np
import torch
from mlx_models import vlm
from tiny_configs import Config
from torch_drafters import WEIGHTS, Draft


def load_target(folder: Path) -> Any:
    """mlx-vlm's language model, with the weights as mlx-lm's loader converts them."""
    loaded = mlx_models.load(folder)[0]
    config = json.loads((folder / "config.json").read_text())
    family, text = config["model_type"].removesuffix("_text"), config.get("text_config", config)
    settings = vlm(f"models.{family}.config")
    settings = getattr(settings, "TextConfig", settings.ModelConfig).from_dict(text)
    target = vlm(f"models.{family}.language").LanguageModel(settings)
    weights = loaded.sanitize(stored(folder))
    target.load_weights([(name.removeprefix("language_model."), value) for name, value in weights.items()])
    return target


def fill(model: Any, weights: dict[str, mx.array]) -> None:
    model.load_weights(list(model.sanitize(weights).items()))


def stored(folder: Path) -> dict[str, mx.array]:
    """In f32 from the start, so that adding 1 to a norm's weights does not round them."""
    return {name: value.astype(mx.float32) for name, value in mx.load(str(folder / WEIGHTS)).items()}


def with_dflash2(target_folder: Path, folder: Path, config: Config) -> Draft:
    target, module = load_target(target_folder), vlm("speculative.drafters.dflash2")
    model = module.DFlash2DraftModel(module.ModelConfig.from_dict(config))
    fill(model, stored(folder))

    def draft(tokens: list[int], count: int) -> tuple[list[int], torch.Tensor]:
        taps = target(mx.array([tokens[:-1]]), capture_layer_ids=model.config.target_layer_ids).hidden_states
        context, block = mx.concatenate(taps, axis=-1), mx.array([tokens[-1:] + [model.config.mask_token_id] * count])
        drafts = model.draft_block(tokens[-1], context, model.reset(target), count + 1, None)
        logits = model._logits(model._hidden(block, context, model.reset(target)))
        return drafts[0].tolist(), torch.from_numpy(np.array(logits))[0, 1:]

    return draft


def with_head(folder: Path, config: Config) -> Draft:
    target, is_nemotron = load_target(folder), config["model_type"] == "nemotron_h"
    module = vlm(f"speculative.drafters.{'nemotron_h' if is_nemotron else 'qwen3_5'}_mtp")
    model = module.Model(module.ModelConfig.from_dict({"text_config": config.get("text_config", config)}))
    # Qwen's loader adds the 1 to the norms' weights if it sees the prefix.
    head = {name: value for name, value in stored(folder).items() if name.startswith("mtp.")}
    fill(model, {name.removeprefix("mtp.") if is_nemotron else name: value for name, value in head.items()})
    return chain(target, model)


def chain(target: Any, model: Any) -> Draft:
    """The drafts of the MTP head `model`."""

    def draft(tokens: list[int], count: int) -> tuple[list[int], torch.Tensor]:
        rows = []

        def greedy(logits: mx.array) -> mx.array:
            rows.append(np.array(logits).reshape(-1))
            return logits.argmax(axis=-1)

        known = mx.array([tokens[:-1]])
        hidden = target(known, position_ids=mx.arange(known.size)[None], return_hidden=True).hidden_states[-1]
        model.reset(target)
        model.prefill_from_target_hidden(known, hidden, tokens[-1], greedy)
        drafts = model.draft_block(tokens[-1], hidden[:, -1:], None, count + 1, greedy)
        return drafts[0].tolist(), torch.from_numpy(np.stack(rows))

    return draft
