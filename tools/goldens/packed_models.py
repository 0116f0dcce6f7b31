#!/usr/bin/env python3
"""Write the checkpoints in testdata/packed with the tools that define their formats, and the logits of each.

usage: packed_models.py [NAME...]      (with no NAME, everything)

Each tool also decodes its own weights, in float32, and transformers runs those.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tiny_configs as tiny
import tokenizers
import torch
import torch_models
import transformers
from safetensors.torch import load_file, save_file

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
TOKENS = json.loads((TESTDATA / "goldens/tokens.json").read_text())
ONE_LAYER: tiny.Config = {"num_hidden_layers": 1, "tie_word_embeddings": True}
SMALL: tiny.Config = tiny.LLAMA | ONE_LAYER | {"torch_dtype": "float16"}
# The loader reads 1,024 outputs at a time.
TALL: tiny.Config = SMALL | {"intermediate_size": 1088}

Tensors = dict[str, torch.Tensor]
# Quantises the model in one folder into another.
Writer = Callable[[Path, Path], None]
# The weights that a module's tensors, by their last names, stand for.
Decoder = Callable[[Tensors, tiny.Config], torch.Tensor]


def write_source(folder: Path, config: tiny.Config) -> None:
    """The tools insist on a tokenizer."""
    torch_models.write(folder, config, respell=True)
    words = tokenizers.models.WordLevel({str(token): token for token in range(tiny.VOCABULARY)}, unk_token="0")
    named = {"bos_token": "1", "eos_token": "2", "pad_token": "0"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), **named).save_pretrained(folder)


def gptqmodel(**settings: Any) -> Writer:
    def write(source: Path, folder: Path) -> None:
        from gptqmodel import GPTQModel, QuantizeConfig

        config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
        model = GPTQModel.load(str(source), config, dtype=torch.float16)
        texts = [{"input_ids": TOKENS[at : at + 256], "attention_mask": [1] * 256} for at in range(0, 1024, 256)]
        # It writes logs where it runs.
        with contextlib.chdir(source):
            model.quantize(texts, batch_size=1)
        model.save(str(folder))

    return write


def auto_round(export: str, **settings: Any) -> Writer:
    def write(source: Path, folder: Path) -> None:
        from auto_round import AutoRound

        tool = AutoRound(
            str(source), iters=0, disable_opt_rtn=True, device_map="cpu", enable_torch_compile=False, **settings
        )
        with tempfile.TemporaryDirectory() as scratch:
            tool.quantize_and_save(scratch, format=export)
            shutil.copytree(next(Path(scratch).rglob("config.json")).parent, folder)

    return write


def decode_gptq(tensors: Tensors, settings: tiny.Config) -> torch.Tensor:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    bits, outputs = settings["bits"], tensors["scales"].shape[1]
    sizes = {"in_features": tensors["qweight"].shape[0] * 32 // bits, "out_features": outputs, "bias": False}
    module = TorchLinear(bits=bits, group_size=settings["group_size"], sym=False, desc_act=True, **sizes)
    for name, tensor in tensors.items():
        setattr(module, name, tensor.float() if name == "scales" else tensor.clone())
    module.post_init()
    if settings.get("checkpoint_format") != "gptq_v2" and settings.get("packing_format") != "auto_round:gptqmodel":
        convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
    weights: torch.Tensor = module.dequantize_weight().T
    assert weights.dtype == torch.float32
    return weights


def decode_awq(tensors: Tensors, settings: tiny.Config) -> torch.Tensor:
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    packed = (tensors["qweight"], tensors["qzeros"], tensors["scales"].float())
    weights: torch.Tensor = dequantize_gemm(*packed, 4, settings["group_size"]).T
    return weights


def compressed(source: Path, folder: Path, schemes: dict[str, tuple[str, tiny.Config]]) -> Tensors:
    """`schemes` gives modules their format and their settings. Returns the weights that they stand for."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    stored, decoded, groups = load_file(source / "model.safetensors"), {}, {}
    for part, (kind, settings) in schemes.items():
        module = next(name for name in stored if part in name).removesuffix(".weight")
        weight, arguments = stored.pop(f"{module}.weight"), QuantizationArgs(**settings)
        rows = weight.reshape(1, 1, -1) if arguments.strategy == "tensor" else weight.unsqueeze(1)
        rows = weight.unflatten(1, (-1, arguments.group_size)) if arguments.group_size else rows
        scale, zero = calculate_qparams(rows.amin(-1), rows.amax(-1), arguments)
        scale = scale.to(weight.dtype)
        scheme = QuantizationScheme(targets=[module], weights=arguments, format=kind)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        packed = BaseCompressor.get_value_from_registry(kind).compress(state, scheme)
        stored |= {f"{module}.{name}": tensor.contiguous() for name, tensor in packed.items()}
        codes = quantize(weight, scale, zero, arguments).float()
        decoded[f"{module}.weight"] = dequantize(codes, scale.float(), zero, args=arguments)
        groups[part] = scheme.model_dump(mode="json")
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    section = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    config = json.loads((source / "config.json").read_text())
    torch_models.write_config(folder, config | {"quantization_config": section})
    return decoded


def compressed_integers(source: Path, folder: Path) -> Tensors:
    packed, grouped = "pack-quantized", {"strategy": "group", "group_size": 32}
    schemes: dict[str, tuple[str, tiny.Config]] = {
        "q_proj": (packed, grouped | {"num_bits": 4}),
        "k_proj": (packed, grouped | {"num_bits": 3, "symmetric": False}),
        "v_proj": ("int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
        "o_proj": (packed, {"num_bits": 4, "strategy": "group", "group_size": 128}),
        "gate_proj": (packed, grouped | {"num_bits": 4, "symmetric": False}),
        "up_proj": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        "down_proj": ("mxfp4-pack-quantized", grouped | {"num_bits": 4, "type": "float", "scale_dtype": torch.uint8}),
    }
    return compressed(source, folder, schemes)


def nvfp4(source: Path, folder: Path) -> Tensors:
    """Its rows are whole blocks of ggml's NVFP4, so it is also the source of a GGUF."""
    import small_floats

    group = {"targets": ["Linear"], "weights": small_floats.weights_of("NVFP4A16").model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {"all": group}}
    small_floats.convert(source, folder, {"_proj": small_floats.compressed_nvfp4}, settings)
    return {}


def mlx_mxfp4(source: Path, folder: Path) -> Tensors:
    import mlx.core as mx
    import mlx_models
    import numpy as np

    mlx_models.convert(source, folder, mode="mxfp4")
    stored: Any = mx.load(str(folder / "model.safetensors"))
    decoded = {}
    for module in [name.removesuffix(".scales") for name in stored if name.endswith(".scales")]:
        weights = mx.dequantize(stored[f"{module}.weight"], stored[f"{module}.scales"], mode="mxfp4")
        decoded[f"{module}.weight"] = torch.from_numpy(np.array(weights.astype(mx.float32)))
    return decoded


def gpt_oss_mxfp4(source: Path, folder: Path) -> Tensors:
    """transformers can only decode these without a GPU, so the codes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, decoded = load_file(source / "model.safetensors"), {}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 124, groups, dtype=torch.uint8, generator=generator)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    torch_models.write_config(folder, config | {"quantization_config": {"quant_method": "mxfp4"}})
    return decoded


def by_tool(write: Writer, decode: Decoder) -> Callable[[Path, Path], Tensors]:
    def case(source: Path, folder: Path) -> Tensors:
        write(source, folder)
        stored = load_file(folder / "model.safetensors")
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        decoded = {
            name: tensor for name, tensor in stored.items() if name.endswith(".weight") and "lm_head" not in name
        }
        for module in [name.removesuffix("qweight") for name in stored if name.endswith(".qweight")]:
            own = {name.removeprefix(module): tensor for name, tensor in stored.items() if name.startswith(module)}
            decoded[f"{module}weight"] = decode(own, settings)
        return decoded

    return case


SCATTERED = {"desc_act": True, "act_group_aware": False, "sym": False, "group_size": 32}
CASES: dict[str, tuple[tiny.Config, Callable[[Path, Path], Tensors]]] = {
    "awq": (TALL, by_tool(auto_round("auto_awq", bits=4, group_size=64, sym=False), decode_awq)),
    "auto-round": (TALL, by_tool(auto_round("auto_round", bits=2, group_size=64, sym=True), decode_gptq)),
    "gptq-desc-act": (SMALL, by_tool(gptqmodel(bits=4, **SCATTERED), decode_gptq)),
    "gptq-3-bit": (SMALL, by_tool(gptqmodel(bits=3, **SCATTERED), decode_gptq)),
    "gptq-v2-rows": (
        SMALL,
        by_tool(gptqmodel(bits=8, group_size=-1, sym=False, act_group_aware=False, format="gptq_v2"), decode_gptq),
    ),
    "compressed-tensors": (SMALL | {"torch_dtype": "bfloat16"}, compressed_integers),
    "mlx-mxfp4": (SMALL, mlx_mxfp4),
    "gpt_oss-mxfp4": (tiny.GPT_OSS | ONE_LAYER | {"layer_types": [tiny.SLIDING], "swiglu_limit": 7.0}, gpt_oss_mxfp4),
    "nvfp4": (SMALL, nvfp4),
}


def write(name: str) -> None:
    config, quantise = CASES[name]
    folder = TESTDATA / "packed" / name
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        write_source(source, config)
        decoded = quantise(source, folder)
        weights = load_file(source / "model.safetensors") | decoded
        save_file({name: tensor.float().contiguous() for name, tensor in weights.items()}, source / "model.safetensors")
        logits = [round(logit, 5) for logit in torch_models.logits(source, TOKENS[:24])[-1].tolist()]
    for path in folder.iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    (folder / "logits.json").write_text(json.dumps(logits, separators=(",", ":")) + "\n")


def main() -> None:
    (TESTDATA / "packed").mkdir(exist_ok=True)
    failed = []
    for name in sys.argv[1:] or CASES:
        try:
            write(name)
        except Exception:
            traceback.print_exc(-4)
            failed.append(name)
    sys.exit(f"failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
