"""A model in this process."""

import json
import numbers
import operator
import os
import queue
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from verbatim._images import with_data_urls
from verbatim._native import Engine
from verbatim._outputs import RequestOutput, read_reply
from verbatim._params import LoRARequest, SamplingParams
from verbatim._tensors import describe

T = TypeVar("T")
Path = str | os.PathLike[str]
Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or vLLM's `{"prompt": text}` or `{"prompt_token_ids": ids}`."""
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapter = LoRARequest | str | None
"""A string is the name of an adapter that is already loaded."""

VLLM_FLAGS = {"max_model_len": "context", "max_num_seqs": "parallel", "tensor_parallel_size": "tp"}
MODELS_OWN = SamplingParams(temperature=None, top_p=None, top_k=None, min_p=None, repetition_penalty=None)


class LLM:
    """Any number of threads may share one. Their requests are batched, which changes no reply."""

    def __init__(self, model: Path, **options: Any) -> None:
        """`options` are the flags of `verbatim serve` that load a model: `bits=4` is `--bits 4`.

        `lora` is a folder, or a dict of them by name.
        """
        options.pop("enable_lora", None)
        flags = [flag for name, value in options.items() for flag in _flags(VLLM_FLAGS.get(name, name), value)]
        self._engine = _interruptibly(lambda: Engine(os.fspath(model), flags))
        self._requested: dict[str, LoRARequest] = {}
        self._requested_lock = threading.Lock()

    @property
    def fingerprint(self) -> str:
        """Names the weights and the arithmetic. Equal fingerprints and requests give equal replies."""
        return self._engine.fingerprint(None)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapter | Sequence[Adapter] = None,
    ) -> list[RequestOutput]:
        """Continues each prompt, and gives the results in order. The settings and the adapter are one, or one for each.

        `use_tqdm` shows a progress bar, if standard error is a terminal.
        """
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if listed and isinstance(listed[0], numbers.Integral):
            listed = [listed]
        bodies = [{"prompt": _prompt(prompt)} for prompt in listed]
        return self._answer("/v1/completions", bodies, sampling_params, use_tqdm, lora_request)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapter | Sequence[Adapter] = None,
        **fields: Any,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or several. `fields` are the chat API's, such as `tools`.

        A part `{"type": "image", "image": ...}` takes a file's bytes, a `Path`, a `data:` URL or an image of Pillow's.
        """
        listed: list[Any] = list(messages)
        conversations = [listed] if listed and isinstance(listed[0], Mapping) else listed
        bodies = [{"messages": list(map(with_data_urls, conversation)), **fields} for conversation in conversations]
        return self._answer("/v1/chat/completions", bodies, sampling_params, use_tqdm, lora_request)

    def update_weights(
        self, weights: Path | Mapping[str, Any] | Iterable[tuple[str, Any]], *, dtype: str | None = None
    ) -> None:
        """Takes all new weights: a checkpoint's folder, or tensors or arrays under their names in a checkpoint.

        Floats are first converted to `dtype`, such as "bfloat16", if it is given. Nothing may write to the tensors
        during the call, and they are not needed after it. After a failure the old weights still serve.
        """
        if isinstance(weights, str | os.PathLike):
            self._engine.update_from_folder(weights)
        else:
            named = weights.items() if isinstance(weights, Mapping) else weights
            self._engine.update_from_tensors([describe(name, tensor, dtype) for name, tensor in named])

    def load_lora(self, name: str, folder: Path) -> None:
        """Loads a PEFT adapter, in place of any that has this name."""
        with self._requested_lock:
            self._engine.load_adapter(name, folder, True)
            self._requested.pop(name, None)

    def unload_lora(self, name: str) -> None:
        with self._requested_lock:
            self._engine.unload_adapter(name)
            self._requested.pop(name, None)

    def sleep(self, level: int = 1) -> None:
        """Frees the device's memory. Level 1 keeps the weights on the host, and level 2 drops them."""
        if level not in (0, 1, 2):
            raise ValueError("level must be 0, 1 or 2")
        self._engine.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """The model serves again once it has been given both tags, "weights" and "kv_cache", or none."""
        tags = tags or ("weights", "kv_cache")
        if not set(tags) <= {"weights", "kv_cache"}:
            raise ValueError('tags must be "weights" or "kv_cache"')
        self._engine.wake("weights" in tags, "kv_cache" in tags)

    def reset_prefix_cache(self) -> None:
        """No update needs this, and no reply changes by it."""
        self._engine.clear_cache()

    def _answer(
        self, path: str, bodies: list[dict[str, Any]], params: Params, use_tqdm: bool, adapters: Any
    ) -> list[RequestOutput]:
        each_params = _one_for_each(MODELS_OWN if params is None else params, len(bodies), "sampling_params")
        names = [self._name_of(adapter) for adapter in _one_for_each(adapters, len(bodies), "lora_request")]
        texts = [
            json.dumps(own.to_body("messages" in body) | body | {"model": name}, default=_plain, allow_nan=False)
            for body, own, name in zip(bodies, each_params, names, strict=True)
        ]
        replies = zip(self._engine.answer(path, texts, use_tqdm), bodies, each_params, strict=True)
        return [read_reply(reply, body.get("prompt"), own) for reply, body, own in replies]

    def _name_of(self, adapter: Adapter) -> str | None:
        if not isinstance(adapter, LoRARequest):
            return adapter
        with self._requested_lock:
            if self._requested.get(adapter.lora_name) != adapter:
                self._engine.load_adapter(adapter.lora_name, adapter.lora_path, True)
                self._requested[adapter.lora_name] = adapter
        return adapter.lora_name


def _flags(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or value is False:
        return []
    if isinstance(value, Mapping):
        return [f"{flag}={key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [f"{flag}={item}" for item in value]
    return [flag if value is True else f"{flag}={value}"]


def _prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, Mapping):
        if len(prompt) != 1 or not prompt.keys() <= {"prompt", "prompt_token_ids"}:
            raise ValueError(f"a prompt takes either prompt or prompt_token_ids, and this has {list(prompt)}")
        (prompt,) = prompt.values()
    return prompt if isinstance(prompt, str) else [operator.index(token) for token in prompt]


def _one_for_each(given: Any, count: int, name: str) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} items for {count} prompts")
    return list(given)


def _plain(value: Any) -> Any:
    """What JSON can hold of an array, a tensor or one of their numbers."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a request cannot hold a {type(value).__name__}")
    return value.tolist()


def _interruptibly(work: Callable[[], T]) -> T:
    """Waits for `work` in a way that Ctrl-C can end. The work then goes on by itself, and its result is dropped."""
    ended: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()

    def run() -> None:
        try:
            ended.put(work())
        except BaseException as error:
            ended.put(error)

    threading.Thread(target=run, daemon=True).start()
    result = ended.get()
    if isinstance(result, BaseException):
        raise result
    return result
