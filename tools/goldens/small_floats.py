"""NVFP4 and FP8 checkpoints, each encoded and decoded by the library that defines its spelling."""

import importlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from tiny_configs import Config
from torch_models import write_config
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

# A module's tensors by their last name, and the weights that they stand for.
Encoded = tuple[dict[str, torch.Tensor], torch.Tensor]
Encoder = Callable[[torch.Tensor], Encoded]


def modelopt() -> Any:
    # ModelOpt decorates a few unrelated functions with TorchScript, which PyTorch no longer has.
    vars(torch.jit).setdefault("script", lambda function: function)
    return importlib.import_module("modelopt.torch.quantization.qtensor")


def modelopt_nvfp4(weight: torch.Tensor) -> Encoded:
    packed, scale, outer = modelopt().NVFP4QTensor.quantize(weight, 16)
    decoded = packed.dequantize(torch.float32, scale=scale, double_scale=outer, block_sizes={-1: 16})
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": outer}
    return tensors | {"input_scale": torch.tensor(1.0)}, decoded


def modelopt_fp8(weight: torch.Tensor) -> Encoded:
    packed, scale = modelopt().FP8QTensor.quantize(weight)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale.reshape(()), "input_scale": torch.tensor(1.0)}
    return tensors, packed.dequantize(torch.float32, scale=scale)


def compressed_nvfp4(weight: torch.Tensor) -> Encoded:
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    outer = generate_gparam(weight.min(), weight.max())
    groups = weight.unflatten(-1, (-1, 16))
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, outer)
    tensors = NVFP4PackedCompressor.compress(
        {"weight": weight, "weight_scale": scale, "weight_global_scale": outer}, scheme
    )
    # The library's own steps for decompressing, in float32 where it would use bfloat16.
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape).float()
    return tensors, dequantize(codes, tensors["weight_scale"].float(), args=scheme.weights, global_scale=outer)


def compressed_fp8(weight: torch.Tensor, largest: torch.Tensor, settings: QuantizationArgs) -> Encoded:
    scale, zero = calculate_qparams(-largest, largest, settings)
    scale = scale.bfloat16()
    codes = quantize(weight, scale.float(), zero, settings, dtype=torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, dequantize(codes, scale.float(), args=settings)


def compressed_fp8_channels(weight: torch.Tensor) -> Encoded:
    return compressed_fp8(weight, weight.abs().amax(-1, keepdim=True), weights_of("FP8_DYNAMIC"))


def compressed_fp8_blocks(weight: torch.Tensor) -> Encoded:
    largest = [[block.abs().max() for block in band.split(128, 1)] for band in weight.split(128)]
    return compressed_fp8(weight, torch.tensor(largest), weights_of("FP8_BLOCK"))


def weights_of(preset: str) -> QuantizationArgs:
    return preset_name_to_scheme(preset, ["Linear"]).weights


def transformers_fp8(scale_format: str) -> Encoder:
    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(scale_fmt=scale_format))

    def encode(weight: torch.Tensor) -> Encoded:
        stored = Fp8Quantize(owner)._quantize_one("module.weight", weight)
        codes, scale = stored["module.weight"], stored["module.weight_scale_inv"]
        decoded = Fp8Dequantize(owner)._dequantize_one(codes, scale, torch.float32)
        return {"weight": codes, "weight_scale_inv": scale}, decoded

    return encode


def convert(source: Path, folder: Path, encoders: dict[str, Encoder], settings: Config) -> None:
    """Encodes each matrix whose name holds a key of `encoders`, and leaves the decoded weights in `source`."""
    shutil.copytree(source, folder)
    stored, decoded = {}, load_file(source / "model.safetensors")
    for name, weight in list(decoded.items()):
        encode = next((encode for part, encode in encoders.items() if part in name and weight.ndim == 2), None)
        if encode is None:
            stored[name] = weight
            continue
        tensors, decoded[name] = encode(weight.float())
        stored |= {name.removesuffix("weight") + last: tensor.contiguous() for last, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (source / "model.safetensors").unlink()
    widened = {name: tensor.float().contiguous() for name, tensor in decoded.items()}
    save_file(widened, source / "model.safetensors", {"format": "pt"})
    write_config(folder, json.loads((source / "config.json").read_text()) | {"quantization_config": settings})


def modelopt_mixed(source: Path, folder: Path) -> None:
    """As NVIDIA publishes Nemotron: FP8 in the Mamba blocks, NVFP4 in the experts and the head."""
    fp8, nvfp4 = ["in_proj", "out_proj"], ["experts", "lm_head"]
    modules = [name.removesuffix(".weight") for name in load_file(source / "model.safetensors")]
    algorithms = dict.fromkeys(fp8, "FP8") | dict.fromkeys(nvfp4, "W4A16_NVFP4")
    layers = {name: {"quant_algo": kind} for name in modules for part, kind in algorithms.items() if part in name}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    convert(source, folder, dict.fromkeys(fp8, modelopt_fp8) | dict.fromkeys(nvfp4, modelopt_nvfp4), settings)


def compressed_mixed(source: Path, folder: Path) -> None:
    parts = {
        "self_attn": ("FP8_DYNAMIC", compressed_fp8_channels),
        "up_proj": ("FP8_BLOCK", compressed_fp8_blocks),
        "gate_proj": ("NVFP4A16", compressed_nvfp4),
        "down_proj": ("NVFP4A16", compressed_nvfp4),
        "lm_head": ("FP8_BLOCK", compressed_fp8_blocks),
    }
    groups = {
        f"group_{index}": {"targets": [f"re:.*{part}.*"], "weights": weights_of(preset).model_dump(mode="json")}
        for index, (part, (preset, _)) in enumerate(parts.items())
    }
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    convert(source, folder, {part: encode for part, (_, encode) in parts.items()}, settings)


def fp8_blocks(source: Path, folder: Path) -> None:
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    convert(source, folder, {"self_attn": transformers_fp8("ue8m0"), "experts": transformers_fp8("float")}, settings)
