"""Check that the server's table of request fields has everything that the installed SDKs can send.

usage: fields.py

It walks the request types of `openai` and `anthropic`, the beta ones included, beside `crates/server/src/table.txt`. It
stops at whatever the table ignores, refuses, quotes or passes on whole. It needs no server.
"""

import re
import typing
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic
import typing_extensions
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

TABLE = Path(__file__).parents[2] / "crates/server/src/table.txt"
REQUESTS = [
    ("chat", chat_create_params.CompletionCreateParamsStreaming),
    ("completions", completion_create_params.CompletionCreateParamsStreaming),
    ("responses", response_create_params.ResponseCreateParamsStreaming),
    ("messages", message_create_params.MessageCreateParamsStreaming),
    ("messages", beta_create_params.MessageCreateParamsStreaming),
    ("messages", message_count_tokens_params.MessageCountTokensParams),
    ("messages", beta_count_params.MessageCountTokensParams),
]
# In place of an object's name: nothing inside the field needs a rule.
CLOSED = "*"

# For each field, the object that it holds, or CLOSED, or "" for a plain value.
Fields = dict[str, str]


@dataclass
class Object:
    fields: Fields = field(default_factory=dict)
    # The further fields of each type, or None if it is not read.
    types: dict[str, Fields | None] = field(default_factory=dict)
    untyped: str = ""


def read_table(text: str) -> dict[str, Object]:
    objects: dict[str, Object] = {}
    for heading, body in re.findall(r"^\[(.*)\]\n((?:[^\[\n].*\n|\n)*)", text, re.MULTILINE):
        name, _, types = heading.partition(":")
        section = Object()
        for line in body.splitlines():
            match line.partition(" -- ")[0].split():
                case ["like", *others]:
                    for other in others:
                        section.fields = objects[other].fields | section.fields
                        section.types = objects[other].types | section.types
                case ["untyped", default]:
                    section.untyped = default
                case ["types", verdict, *names]:
                    section.types |= {known: {} if verdict == "read" else None for known in names}
                case ["read", *words]:
                    section.fields |= {word.partition(":")[0]: word.partition(":")[2] for word in words}
                case ["ignore" | "refuse", *words]:
                    section.fields |= {word.partition("=")[0]: CLOSED for word in words}
        if types:
            objects.setdefault(name, Object()).types |= dict.fromkeys(types.split(), section.fields)
        else:
            objects[name] = section
    return objects


def leaves(annotation: Any) -> Iterator[Any]:
    """The classes and literal values within any unions, lists and wrappers."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, typing_extensions.TypeAliasType):
        yield from leaves(annotation.__value__)
    elif origin is None:
        yield annotation
    else:
        for argument in arguments[:1] if origin is typing.Annotated else arguments:
            yield from leaves(argument)


def fields_of(kind: Any) -> dict[str, Any] | None:
    """By their names on the wire. SDKs also take back the models of a reply."""
    if typing_extensions.is_typeddict(kind):
        return typing_extensions.get_type_hints(kind)
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        kind.model_rebuild()
        return {info.alias or name: info.annotation for name, info in kind.model_fields.items()}
    return None


@dataclass
class Walk:
    objects: dict[str, Object]
    seen: set[tuple[str, Any]] = field(default_factory=set)
    checked: int = 0
    lacking: list[str] = field(default_factory=list)

    def value(self, name: str, annotation: Any, path: str) -> None:
        """`name` is the table's object for the values of `annotation`."""
        for kind in leaves(annotation):
            fields = fields_of(kind)
            if fields is not None and not name:
                self.lacking.append(f"{path} holds objects, and the table does not say which")
            elif fields is not None and (name, kind) not in self.seen:
                self.seen.add((name, kind))
                self.object(name, fields, path)
            elif isinstance(kind, str) and name:
                self.type_fields(name, kind, path)

    def type_fields(self, name: str, type_name: str, path: str) -> Fields | None:
        self.checked += 1
        for pattern, fields in self.objects[name].types.items():
            if re.fullmatch(re.escape(pattern).replace(r"\*", "[0-9_]+"), type_name):
                return fields
        self.lacking.append(f"{path}: [{name}] lacks the type {type_name!r}")
        return None

    def object(self, name: str, fields: dict[str, Any], path: str) -> None:
        known, variants = self.objects[name], list[Fields | None]([{}])
        if known.types:
            type_names = [word for word in leaves(fields.pop("type", None)) if isinstance(word, str)]
            variants = [self.type_fields(name, word, path) for word in type_names or [known.untyped]]
        for rules in (known.fields | variant for variant in variants if variant is not None):
            for key, annotation in fields.items():
                self.checked += 1
                if key not in rules:
                    self.lacking.append(f"{path}: [{name}] lacks the field {key!r}")
                elif rules[key] != CLOSED:
                    self.value(rules[key], annotation, f"{path}.{key}")


def walk(table: str) -> Walk:
    result = Walk(read_table(table))
    for name, request in REQUESTS:
        result.value(name, request, name)
    return result


def main() -> None:
    table = TABLE.read_text()
    result = walk(table)
    if result.lacking:
        raise SystemExit("\n".join(sorted(set(result.lacking))))
    # A walk that reached nothing would pass too, so it must notice what is taken out of the depths of the table.
    for word in (" is_error", " search_result", " mcp_call", " replace:tool_entry"):
        assert walk(table.replace(word, " other")).lacking, word
    print(f"the table has all {result.checked} fields and types of {len(result.seen)} request types")


if __name__ == "__main__":
    main()
