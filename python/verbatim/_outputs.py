"""What a request gets."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from verbatim._params import SamplingParams


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None
    """From 1, if the token is among the likeliest that were asked for."""
    decoded_token: str


Logprobs = dict[int, Logprob]
"""Of one position, by token id. The token that stands there comes first."""


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    """With the end token, if there was one."""
    logprobs: list[Logprobs] | None
    cumulative_logprob: float
    finish_reason: str
    stop_reason: str | None
    """The stop string that ended it."""
    reasoning: str
    tool_calls: list[dict[str, Any]]
    seed: int
    receipt: dict[str, Any] | None = field(repr=False)
    """As JSON, this is what `verbatim replay` checks."""


@dataclass(slots=True)
class RequestOutput:
    prompt: str | None
    """If it was given as text."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    """The first token has None."""
    outputs: list[CompletionOutput]
    num_cached_tokens: int = field(compare=False)


def read_reply(text: str, prompt: Any, params: SamplingParams) -> RequestOutput:
    reply, listed = json.loads(text), len(params.logprob_token_ids or ())
    alternatives = listed or params.logprobs

    def output(index: int, choice: dict[str, Any]) -> CompletionOutput:
        rows = choice["tokens"]
        return CompletionOutput(
            index=index,
            text=choice["text"],
            token_ids=[row[0][0] for row in rows],
            logprobs=None if alternatives is None else [_logprobs(row, alternatives, not listed) for row in rows],
            cumulative_logprob=math.fsum(_number(row[0][1]) for row in rows),
            finish_reason=choice["finish_reason"],
            stop_reason=choice["stop"],
            reasoning=choice["reasoning"],
            tool_calls=choice["calls"],
            seed=choice["seed"],
            receipt=choice["receipt"],
        )

    top = params.prompt_logprobs
    return RequestOutput(
        prompt=prompt if isinstance(prompt, str) else None,
        prompt_token_ids=reply["prompt"],
        prompt_logprobs=None if top is None else [None, *(_logprobs(row, top, True) for row in reply["scores"])],
        outputs=[output(index, choice) for index, choice in enumerate(reply["choices"])],
        num_cached_tokens=reply["cached"],
    )


def _logprobs(row: list[list[Any]], alternatives: int, are_ranked: bool) -> Logprobs:
    entries = enumerate(row[: 1 + alternatives])
    return {
        token: Logprob(_number(logprob), place if place and are_ranked else None, text)
        for place, (token, logprob, text) in entries
    }


def _number(logprob: float | None) -> float:
    return -math.inf if logprob is None else logprob
