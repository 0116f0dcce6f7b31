"""Check the official openai and anthropic SDKs, stream helpers included, against a small real chat model.

usage: sdks.py BASE_URL
"""

import argparse
import json
from collections.abc import Callable
from typing import Any, Literal

import anthropic
import openai
import pydantic
from loopback import base_url

QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY: Any = {"model": "any", "extra_body": {"temperature": 0}}


class Place(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Paris", "Rome"]
    is_capital: bool


def chat(gpt: openai.OpenAI, _: anthropic.Anthropic) -> None:
    request = {"messages": QUESTION, "max_tokens": 24, "logprobs": True, "top_logprobs": 2, **GREEDY}
    whole = gpt.chat.completions.create(**request).choices[0]
    chunks = list(gpt.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
    assert "Paris" in text and text == whole.message.content, text
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens > 0
    with gpt.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert (streamed.message.content, streamed.logprobs) == (text, whole.logprobs)


def completions(gpt: openai.OpenAI, _: anthropic.Anthropic) -> None:
    request: Any = {"model": "any", "prompt": "Once upon a", "max_tokens": 8, "n": 3, "seed": 0, "temperature": 1.5}
    texts = [choice.text for choice in gpt.completions.create(**request).choices]
    streamed = ["", "", ""]
    # A copy does not check types. The SDK's has no room for the null finish_reason that OpenAI too streams.
    for chunk in gpt.copy().completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts and len(set(texts)) == 3, texts
    assert texts != [choice.text for choice in gpt.completions.create(**{**request, "seed": 1}).choices]


def one_reply_on_three_apis(gpt: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    expected = gpt.chat.completions.create(messages=QUESTION, **GREEDY)
    with gpt.responses.stream(input=QUESTION, **GREEDY) as events:
        response = events.get_final_response()
    with claude.messages.stream(messages=QUESTION, max_tokens=999, **GREEDY) as stream:
        text, message = "".join(stream.text_stream), stream.get_final_message()
    assert expected.choices[0].message.content == response.output_text == text
    assert gpt.responses.create(input=QUESTION, **GREEDY).output_text == text
    assert claude.messages.create(messages=QUESTION, max_tokens=999, **GREEDY).content[0].text == text
    counted = claude.messages.count_tokens(model="any", messages=QUESTION).input_tokens
    assert counted == expected.usage.prompt_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens


def structured_output(gpt: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    parsed = gpt.chat.completions.parse(messages=QUESTION, response_format=Place, **GREEDY).choices[0].message.parsed
    assert isinstance(parsed, Place)
    assert gpt.responses.parse(input=QUESTION, text_format=Place, **GREEDY).output_parsed == parsed
    message = claude.messages.parse(messages=QUESTION, max_tokens=99, output_format=Place, **GREEDY)
    assert isinstance(message.parsed_output, Place)


def chat_tools(gpt: openai.OpenAI, _: anthropic.Anthropic) -> None:
    request = {"tools": [openai.pydantic_function_tool(Place)], "parallel_tool_calls": False, **GREEDY}
    with gpt.chat.completions.stream(messages=QUESTION, tool_choice="required", **request) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls or []
    assert choice.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Place)
    history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "yes"}]
    after = gpt.chat.completions.create(messages=history, tool_choice="none", max_tokens=4, **request)
    assert not after.choices[0].message.tool_calls


def responses_tools(gpt: openai.OpenAI, _: anthropic.Anthropic) -> None:
    request = {"tools": [{"type": "function", "name": "Place", "parameters": Place.model_json_schema()}], **GREEDY}
    with gpt.responses.stream(input=QUESTION, tool_choice={"type": "function", "name": "Place"}, **request) as stream:
        (call,) = stream.get_final_response().output
    Place(**json.loads(call.arguments))
    history = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": "yes"}]
    assert gpt.responses.create(input=history, max_output_tokens=4, **request).usage.output_tokens > 0


def messages_tools(_: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    request = {"tools": [{"name": "Place", "input_schema": Place.model_json_schema()}], **GREEDY}
    forced: Any = {"type": "tool", "name": "Place"}
    with claude.messages.stream(messages=QUESTION, max_tokens=99, tool_choice=forced, **request) as stream:
        message = stream.get_final_message()
    (call,) = message.content
    assert message.stop_reason == "tool_use" and Place(**call.input)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "yes"}]}
    history = [*QUESTION, {"role": "assistant", "content": message.content}, result]
    assert claude.messages.create(messages=history, max_tokens=4, **request).usage.cache_read_input_tokens > 0


def refusals(gpt: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    context = gpt.models.list().data[0].to_dict()["max_model_len"]
    assert isinstance(context, int) and claude.models.list().data[0].id == gpt.models.list().data[0].id
    request = {"messages": [{"role": "user", "content": "word " * context}], "max_tokens": 1, **GREEDY}
    creators: list[Any] = [gpt.chat.completions.create, claude.messages.create]
    for create, phrase in zip(creators, ["context_length_exceeded", "prompt is too long"], strict=True):
        try:
            create(**request)
        except (openai.BadRequestError, anthropic.BadRequestError) as error:
            assert phrase in str(error.body), error
        else:
            raise AssertionError("an overlong prompt was taken")


CHECKS: list[Callable[[openai.OpenAI, anthropic.Anthropic], None]] = [
    chat,
    completions,
    one_reply_on_three_apis,
    structured_output,
    chat_tools,
    responses_tools,
    messages_tools,
    refusals,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", type=base_url)
    url = parser.parse_args().url
    # With no proxy from the environment, and with each reply checked against the SDK's own types.
    options: Any = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    gpt = openai.OpenAI(base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options)
    claude = anthropic.Anthropic(base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options)
    for check in CHECKS:
        check(gpt, claude)
        print(f"{check.__name__}: ok", flush=True)


if __name__ == "__main__":
    main()
