"""Converts and runs tiny checkpoints with mlx-lm, and with mlx-vlm for the families that only it implements."""

import importlib
import importlib.util
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch
from mlx.utils import tree_flatten, tree_map
from mlx_lm import utils
from mlx_lm.models.switch_layers import SwitchLinear
from tiny_configs import Config
from torch_models import random_like, write_config

VLM_FAMILIES = ["ricursive", "qwen4_exp", "glm5_next"]
# Says how to quantise a module: as the rest, not at all, or with settings of its own.
Predicate = Callable[[str, Any], bool | Config]


def vlm(module: str) -> Any:
    if "mlx_vlm" not in sys.modules:
        # The package's own start-up imports its image, audio and server dependencies, so it is not run.
        spec = importlib.util.find_spec("mlx_vlm")
        assert spec, "mlx-vlm is not installed"
        sys.modules["mlx_vlm"] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"mlx_vlm.{module}")


def vlm_classes(config: Config) -> tuple[Any, Any]:
    module = vlm(f"models.{config['model_type']}")
    return module.Model, module.ModelConfig


def load(folder: Path) -> tuple[Any, Config]:
    if json.loads((folder / "config.json").read_text())["model_type"] in VLM_FAMILIES:
        return utils.load_model(folder, get_model_classes=vlm_classes)
    return utils.load_model(folder)


def write_ricursive(folder: Path, config: Config) -> None:
    """In the publisher's layout, which lacks the prefix that mlx-vlm adds."""
    model, settings = vlm_classes(config)
    weights = {}
    parameters: Any = tree_flatten(model(settings.from_dict(config)).parameters())
    for name, initial in parameters:
        values = random_like(name, torch.from_numpy(np.array(initial)), config)
        weights[name.removeprefix("language_model.")] = mx.array(values.numpy()).astype(mx.bfloat16)
    folder.mkdir(parents=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    write_config(folder, config | {"architectures": ["RicursiveForCausalLM"]})


def convert(source: Path, folder: Path, bits: int = 4, group: int = 32, **options: Any) -> None:
    model, config = load(source)
    model, config = utils.quantize_model(model, config, group, bits, **options)
    utils.save_model(folder, model)
    if config["model_type"] in VLM_FAMILIES and "vision_config" in config:
        # mlx-lm would leave out the settings of the vision tower, which these keep.
        write_config(folder, config)
    else:
        utils.save_config(config, folder / "config.json")


def every_width_and_group() -> Predicate:
    pairs = itertools.cycle(itertools.product([32, 64, 128], [4, 2, 8, 3, 6, 5]))
    return lambda _path, _module: dict(zip(("group_size", "bits"), next(pairs), strict=True))


def narrow_router(path: str, _module: Any) -> bool | Config:
    """As mlx-lm's own choice, in groups that fit."""
    return {"group_size": 32, "bits": 8} if path.endswith("gate") else True


def without_global_scale(module: nn.Module) -> nn.Module:
    """On a CPU, MLX can decode NVFP4 experts that have a scale each, but cannot multiply by them."""
    if module.get("global_scale") is None:
        return module
    parts = zip(module.weight, module.scales, module.global_scale, strict=True)
    decoded = SwitchLinear(module.input_dims, module.output_dims, module.num_experts, bias=False)
    decoded.weight = mx.stack(
        [mx.dequantize(codes, scales, mode="nvfp4", global_scale=own, dtype=mx.float32) for codes, scales, own in parts]
    )
    return decoded


def logits(folder: Path, tokens: list[int]) -> torch.Tensor:
    model, config = load(folder)
    model.update_modules(tree_map(without_global_scale, model.leaf_modules(), is_leaf=nn.Module.is_module))
    model.set_dtype(mx.float32)
    inputs = mx.array([tokens])
    is_vlm = config["model_type"] in VLM_FAMILIES
    return torch.from_numpy(np.array(model.language_model(inputs).logits if is_vlm else model(inputs)))[0]
