"""Writes tiny drafters, and drafts with z-lab's `dflash` package and with transformers."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dflash.model
import torch
import torch_models
import transformers
from safetensors.torch import load_file, save_file
from tiny_configs import FULL, SLIDING, Config

# The drafts that follow some tokens, of which the last is the anchor, and each one's logits.
Draft = Callable[[list[int], int], tuple[list[int], torch.Tensor]]
WEIGHTS = "model.safetensors"


def load(folder: Path, kind: Any = None) -> Any:
    return (kind or torch_models.loader(folder)).from_pretrained(folder, dtype=torch.float32).eval()


def dflash_model(config: Config, target_layers: int) -> Any:
    settings = transformers.Qwen3Config(**{"num_target_layers": target_layers} | copy.deepcopy(config))
    return getattr(dflash, config["architectures"][0])(settings).eval()


def save_dflash(folder: Path, weights: dict[str, torch.Tensor], config: Config) -> None:
    """As published, where the codebooks have no suffix."""
    folder.mkdir(parents=True)
    published = {name.replace("codebook.weight", "codebook"): value.bfloat16() for name, value in weights.items()}
    save_file(published, folder / WEIGHTS, {"format": "pt"})
    torch_models.write_config(folder, config)


def load_dflash(folder: Path, config: Config, target_layers: int) -> Any:
    model, weights = dflash_model(config, target_layers), load_file(folder / WEIGHTS)
    model.load_state_dict({name.replace("codebook", "codebook.weight"): value for name, value in weights.items()})
    return model


def write_dflash(folder: Path, config: Config) -> None:
    def random(name: str, initial: torch.Tensor) -> torch.Tensor:
        # These are large enough to change what is drafted.
        gain = 4 if "base_kernel" in name else 2.5 if "codebook" in name else 1
        return gain * torch_models.random_like(name, initial, config)

    save_dflash(folder, {name: random(name, it) for name, it in dflash_model(config, 2).state_dict().items()}, config)


def write_assistant(folder: Path, config: Config) -> None:
    model = transformers.Gemma4AssistantForCausalLM(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    for name, tensor in model.state_dict().items():
        order = torch.randperm(len(tensor), generator=torch.Generator().manual_seed(0))
        tensor.copy_(order if name.endswith("token_ordering") else torch_models.random_like(name, tensor, config))
    model.to(torch.bfloat16).save_pretrained(folder)
    torch_models.write_config(folder, config | {"architectures": [type(model).__name__]})


def write_with_head(folder: Path, config: Config) -> None:
    """Transformers builds no head, so its layers take their shapes from the model's last ones."""
    torch_models.write(folder, config, fuse=config["model_type"] == "qwen3_5_moe")
    weights, width = load_file(folder / WEIGHTS), config.get("text_config", config)["hidden_size"]
    if config["model_type"] == "nemotron_h":
        copies = {"layers.1.": "layers.0.", "layers.2.": "layers.1."}
        head = {f"layers.{norm}.weight": torch.ones(width) for norm in ["0.enorm", "0.hnorm", "1.final_layernorm"]}
        head["layers.0.eh_proj.weight"] = torch.zeros(width, 2 * width)
    else:
        copies = {"layers.1.": "layers.0."}
        head = {
            f"{norm}.weight": torch.zeros(width) for norm in ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
        }
        head["fc.weight"] = torch.zeros(width, 2 * width)
    for old, new in copies.items():
        head |= {new + name.split(old)[1]: tensor for name, tensor in weights.items() if old in name}
    head = {f"mtp.{name}": torch_models.random_like(name, it, config).bfloat16() for name, it in head.items()}
    save_file(weights | head, folder / WEIGHTS, {"format": "pt"})


def layers(target: Any) -> Any:
    return getattr(target.model, "language_model", target.model).layers


def layer_outputs(target: Any, tokens: torch.Tensor) -> list[torch.Tensor]:
    """As `hidden_states`, whose last entry would have passed the final norm."""
    outputs = [target.get_input_embeddings()(tokens)]

    def note(_module: Any, _inputs: Any, output: Any) -> None:
        # A layer of GLM gives its residual streams and its choice of keys. Drafters read the streams' mean.
        outputs.append(output[0].mean(dim=2) if isinstance(output, tuple) else output)

    hooks = [layer.register_forward_hook(note) for layer in layers(target)]
    target(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return outputs


def block_hidden(model: Any, target: Any, context: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
    """The drafter's rows after `anchors`, which stand just past `context`."""
    block = torch.full((len(anchors), model.block_size), model.mask_token_id)
    block[:, 0] = anchors
    scale = model.config.dflash_config.get("input_embedding_scale", 1.0)
    embedded = dflash.model._raw_input_embeddings(target, block, scale)
    positions = torch.arange(context.shape[1] + model.block_size)[None]
    return model(target_hidden=context, noise_embedding=embedded, position_ids=positions)[:, 1:]


def with_dflash(target_folder: Path, folder: Path, config: Config) -> Draft:
    target = load(target_folder)
    model = load_dflash(folder, config, len(layers(target)))

    def draft(tokens: list[int], _count: int) -> tuple[list[int], torch.Tensor]:
        known, anchor = torch.tensor([tokens[:-1]]), torch.tensor(tokens[-1:])
        context = dflash.extract_context_feature(layer_outputs(target, known), model.target_layer_ids)
        hidden = block_hidden(model, target, context, anchor)
        logits = model.compute_logits(hidden, target.lm_head)
        selects = isinstance(model, dflash.DFlash2DraftModel)
        drafts = model.propose(hidden, anchor, target.lm_head, 0.0)[0] if selects else logits.argmax(-1)
        return drafts[0].tolist(), logits[0]

    return draft


def with_assistant(target_folder: Path, folder: Path, config: Config) -> Draft:
    target, model = load(target_folder), load(folder, transformers.Gemma4AssistantForCausalLM)
    settings = transformers.GenerationConfig(max_length=1 << 20)

    def draft(tokens: list[int], count: int) -> tuple[list[int], torch.Tensor]:
        ids = torch.tensor([tokens])
        outputs = target(ids[:, :-1], use_cache=False, output_hidden_states=True, return_shared_kv_states=True)
        # What the target's own query at the anchor would see.
        shared, seen = outputs.shared_kv_states, config["text_config"]["sliding_window"] - 1
        outputs.shared_kv_states = {FULL: shared[FULL], SLIDING: [part[:, :, -seen:] for part in shared[SLIDING]]}
        model.generation_config.num_assistant_tokens = count
        generator = transformers.generation.candidate_generator.SinglePositionMultiTokenCandidateGenerator(
            input_ids=ids,
            assistant_model=model,
            target_model_input_embeddings=target.get_input_embeddings(),
            generation_config=settings,
            model_kwargs={},
        )
        longer, logits = generator.get_candidates(ids, {}, outputs, False, 0)
        if config.get("use_ordered_embeddings"):
            logits[logits == logits.amin(-1, keepdim=True)] = torch.nan
        return longer[0, len(tokens) :].tolist(), logits[0]

    return draft
