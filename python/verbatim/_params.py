"""What a request asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, Literal


@dataclass(kw_only=True)
class SamplingParams:
    """Each field is that of the HTTP API. The defaults are vLLM's, and None takes the model's own."""

    n: int = 1
    seed: int | None = None
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = 1.0
    max_tokens: int | None = 16
    """None lets a reply fill the context."""
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: Mapping[str, Any] | None = None
    """One of `json`, `regex`, `choice` or `grammar`."""
    logprobs: int | None = None
    """How many of the likeliest tokens go with each that was picked. 0 gives that one alone."""
    logprob_token_ids: Sequence[int] | None = None
    logprobs_mode: Literal["raw", "processed"] | None = None
    prompt_logprobs: int | None = None
    receipt: bool = True
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    """Any other fields of the HTTP API."""

    def to_body(self, is_chat: bool) -> dict[str, Any]:
        body = {field.name: getattr(self, field.name) for field in fields(self)}
        extra = body.pop("extra_body")
        if is_chat and self.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": self.logprobs}
        if self.max_tokens is None:
            body["max_tokens"] = -1
        return {name: value for name, value in body.items() if value is not None} | dict(extra)


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter, which is loaded when a request first names it, and again if its path or its id changes."""

    lora_name: str
    lora_int_id: int
    lora_path: str | PathLike[str]
