"""Render conversations with transformers, for the server's tests to compare with byte for byte.

usage: templates.py FOLDER OUT

Every *.jinja under FOLDER is used. Paths in OUT are relative to it. The project's own goldens are made by:

    python tools/clients/templates.py crates/server/tests/api/templates crates/server/tests/api/templates/goldens.json
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]

PARAMETERS = {
    "type": "object",
    "properties": {
        "where": {"type": "string", "description": "A place: <Zürich> & 東京", "enum": ["Zürich", "東京"]},
        "days": {"type": ["integer", "null"], "minimum": 1e-7, "default": None},
        "units": {"type": "array", "items": {"type": "object", "properties": {"si": {"type": "boolean"}}}},
    },
    "required": ["where"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "It's the sky", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}},
]
ARGUMENTS = {"where": 'a "b"\n🦀', "days": 2.0, "units": [{"si": True}, None], "exact": False, "tiny": 1e-7}


def call(name: str, arguments: Json) -> Json:
    return {"id": f"id-{name}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(name: str) -> Json:
    return {"role": "tool", "tool_call_id": f"id-{name}", "content": '{"é": "12 °C"}\n'}


def conversations() -> list[Json]:
    system, user = {"role": "system", "content": " Be brief. "}, {"role": "user", "content": "Wie geht's, 世界?\n"}
    parts = {"role": "user", "content": [{"type": "text", "text": "red"}, {"type": "text", "text": "blue"}]}
    answer = {"role": "assistant", "reasoning_content": "Hm… PLUM", "content": "Gut."}
    one = {**answer, "content": "", "tool_calls": [call("weather", ARGUMENTS)]}
    two = {**answer, "tool_calls": [call("weather", {"where": "x"}), call("clock", {})]}
    return [
        {"messages": [user]},
        {"messages": [system, user, answer, parts], "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [user, answer, user], "chat_template_kwargs": {"enable_thinking": True}},
        {"messages": [system, user, one, result("weather")], "tools": TOOLS},
        {"messages": [user, two, result("weather"), result("clock"), answer, user], "tools": TOOLS[1:]},
    ]


def with_parts_joined(message: Json) -> Json:
    """Templates differ in what they make of a list, so the server always gives them one string."""
    content = message["content"]
    return {**message, "content": content if isinstance(content, str) else "\n".join(part["text"] for part in content)}


def render(template: str, request: Json) -> str | None:
    """None where the server departs on purpose: it makes calls work where the template refuses or ignores them."""
    if "tools" in request and not any(
        mark in template for mark in ('"arguments"', '"parameters"', "<parameter=", "<arg_key>", "call:")
    ):
        return None
    try:
        prompts, _ = render_jinja_template(
            conversations=[[with_parts_joined(message) for message in request["messages"]]],
            tools=request.get("tools"),
            chat_template=template,
            add_generation_prompt=True,
            bos_token="<s>",
            eos_token="<|end|>",
            **request.get("chat_template_kwargs", {}),
        )
    except TemplateError:
        if "tools" not in request:
            raise
        return None
    prompt = str(prompts[0])
    # The server also switches thinking off where the template always opens the block.
    if request.get("chat_template_kwargs", {}).get("enable_thinking") is False and prompt.rstrip().endswith("<think>"):
        prompt += "\n</think>\n\n" if prompt.endswith("\n") else "</think>"
    return prompt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    requests = conversations()
    prompts = {
        os.path.relpath(path.resolve(), args.out.resolve().parent): [render(path.read_text(), r) for r in requests]
        for path in sorted(args.folder.rglob("*.jinja"))
    }
    if not prompts:
        raise SystemExit(f"{args.folder} holds no template")
    args.out.write_text(json.dumps({"requests": requests, "prompts": prompts}, ensure_ascii=False, indent=1) + "\n")


if __name__ == "__main__":
    main()
