"""Tool calls: the schema that forces one, and finding them in what the model writes."""

import ast
import json
import re
import secrets
from contextlib import suppress
from typing import Any

from cosmos3.engine.text.choice import certain_length
from cosmos3.serve.bodies import ChatBody, Function, Tool
from cosmos3.serve.errors import bad

OPENING = "<tool_call>"  # How Cosmos3's chat templates ask for calls.
TAGGED = re.compile(rf"{OPENING}(.*?)</tool_call>\s*", re.DOTALL)
# Between those tags Nano writes JSON, and Edge writes these.
FUNCTION = re.compile(r"\s*<function=([^<>]+)>(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^<>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
THOUGHT = re.compile(r".*?</think>", re.DOTALL)
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def forced_tools(body: ChatBody) -> list[Function]:
    """Those of which one must be called."""
    offered = [tool.function for tool in body.tools]
    if isinstance(body.tool_choice, Tool):
        named = [function for function in offered if function.name == body.tool_choice.function.name]
        if not named:
            raise bad("tool_choice", f"names {body.tool_choice.function.name!r:.80}, which is not in tools.")
        return named[:1]
    if body.tool_choice == "required" and not offered:
        raise bad("tool_choice", "is 'required', but tools is empty.")
    return offered if body.tool_choice == "required" else []


def call_schema(function: Function) -> dict[str, Any]:
    # With an id of their own, the arguments stay the root at which their references start.
    arguments: dict[str, Any] = {"type": "object", "$id": f"urn:tool:{function.name.encode().hex()}"}
    arguments |= function.parameters or NO_ARGUMENTS
    arguments.pop("$schema", None)  # Older drafts would overlook the id.
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


class CallReader:
    """Splits one choice into content, which streams, and calls, which are sent whole at its end."""

    def __init__(self, body: ChatBody) -> None:
        offered = [] if body.tool_choice == "none" else body.tools
        self.schemas = {tool.function.name: tool.function.parameters or {} for tool in offered}
        self.is_forced = bool(forced_tools(body))
        self.max_calls = None if body.parallel_tool_calls else 1
        self.calls: list[dict[str, Any]] = []
        self._held = ""

    def read(self, text: str, is_last: bool) -> str:
        """Return the content that is now certain. What does not parse as a call stays content."""
        if not self.schemas:
            return text
        held = self._held + text
        if is_last and self.is_forced:
            return "" if self._take(held) else held
        if is_last:
            thought = THOUGHT.match(held)
            start = thought.end() if thought else 0  # A call in a thought is not made.
            return held[:start] + TAGGED.sub(lambda match: "" if self._take(match[1]) else match[0], held[start:])
        free = 0 if self.is_forced else certain_length(held.partition(OPENING)[0], [OPENING])
        self._held = held[free:]
        return held[:free]

    def _take(self, text: str) -> bool:
        with suppress(ValueError, RecursionError):
            match self._from_xml(text) or json.loads(text):
                case {"name": str(name), "arguments": dict(arguments)} if (
                    name in self.schemas and len(self.calls) != self.max_calls
                ):
                    function = {"name": name, "arguments": json.dumps(arguments)}
                    self.calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
                    return True
        return False

    def _from_xml(self, text: str) -> dict[str, Any] | None:
        call = FUNCTION.fullmatch(text)
        if not call or PARAMETER.sub("", call[2]).strip():
            return None
        name = call[1].strip()
        root = self.schemas.get(name, {})
        declared = root["properties"] if isinstance(root.get("properties"), dict) else {}
        written = {key.strip(): value for key, value in PARAMETER.findall(call[2])}
        if any("<parameter=" in value for value in written.values()):  # One was left open, and swallowed the next.
            return None
        arguments = {key: _typed(value, _types(declared.get(key), root)) for key, value in written.items()}
        return {"name": name, "arguments": arguments}


def _typed(text: str, types: set[str]) -> Any:
    """XML does not tell "5" from 5, so the schema must. Templates write `True` and `None` as Python does."""
    if "null" in types and text.strip() in ("null", "None"):
        return None
    for parse in () if "string" in types else (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return json.loads(json.dumps(parse(text.strip()), allow_nan=False))
    return text


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    """The JSON types that `schema` allows, where it says so."""
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"type": list(names)}:
            return set(map(str, names))
        case {"enum": list(values)}:
            return {"null" if value is None else "string" for value in values if isinstance(value, str | None)}
        case {"const": str()}:
            return {"string"}
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
            return {name for option in options for name in _types(option, root)}
        case {"$ref": str(reference)}:
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            return _types(target, root)
    return set()
