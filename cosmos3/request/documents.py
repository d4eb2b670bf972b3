"""JSON, JSON Lines, YAML and TOML files may be in UTF-8, UTF-16 or UTF-32.

Numbers may be quoted, except in a policy. In YAML, `16:9` and `no` are text, and so is any name or prompt. Duplicate
keys and duplicate names of samples are refused.

A JSON, JSON Lines or prompt file may have 256 MiB and 1,000,000 lines of samples, and a YAML or TOML file 1 MiB. With
its aliases expanded, one document may have 32 levels, 1,000,000 values and 256 MiB of text.
"""

import json
import re
import reprlib
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from cosmos3.errors import InputError

T = TypeVar("T")
MAX_BYTES = 256 * 2**20
MAX_YAML_BYTES = 2**20  # YAML parses a hundred times slower than JSON.
MAX_DEPTH = 32
MAX_VALUES = 1_000_000  # In one document, counted after YAML's aliases are expanded.
VERBATIM_KEYS = ("name", "prompt", "negative_prompt")  # Text, however it looks: `name: 1.10` is not 1.1.
# Texts and comments. One that is never closed matches too, or each later quote would start another search to the end.
JSON_TEXT = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
TOML_TEXT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}' rf"|'''(?:[^']++|'(?!''))*+'{{0,5}}|{JSON_TEXT.pattern}|'[^']*+'?|#[^\n]*+",
    re.DOTALL,
)
DEEP_TOML_KEY = re.compile(rf"(?:\.[\w \t-]++){{{MAX_DEPTH + 1}}}")


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except ValueError:
        raise InputError(f"{str(path)!r}: is not a file name. Check the path.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path}: is larger than the limit of {max_bytes // 2**20} MiB. Split it.")
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def read_document(path: Path) -> Any:
    """The value in a JSON, YAML or TOML file."""
    match path.suffix.lower():
        case ".json":
            return parse_json(read_text(path), str(path))
        case ".yaml" | ".yml":
            return parse_yaml(read_text(path, MAX_YAML_BYTES), str(path))
        case ".toml":
            text = read_text(path, MAX_YAML_BYTES)
            with _syntax_errors(str(path), "TOML", text):
                if DEEP_TOML_KEY.search(TOML_TEXT.sub("a", text)):  # tomllib's cost is the square of a key's parts.
                    raise RecursionError
                return _within_limits(tomllib.loads(text), str(path))
    raise InputError(f"{path}: the file name must end in .json, .yaml, .yml or .toml.")


def read_mapping(path: Path) -> dict[str, Any]:
    return as_mapping(read_document(path), str(path))


def as_mapping(value: Any, source: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        found = "nothing" if value is None else f"a {type(value).__name__}"
        raise InputError(f"{source}: holds {found}, but must hold an object of names and values.")
    return value


def validated(schema: type[T], value: Any, source: object, fix: str, *parents: str) -> T:
    """`parents` are the keys under which `source` holds the value."""
    try:
        return TypeAdapter(schema).validate_python(value)
    except ValidationError as error:
        name, problem = first_fault(error, *parents)
        raise InputError(f"{source}: {name} {problem} {fix}") from None


def first_fault(error: ValidationError, *parents: str) -> tuple[str, str]:
    """The dotted name of the field at fault, and the rest of a sentence about it."""
    fault = error.errors()[0]
    keys = [f"{key!s:.80}" for key in (*parents, *fault["loc"])]
    name = ".".join(key for key in keys if "[" not in key)  # Less the names of types.
    if fault["type"] == "missing":
        return name, "is missing."
    return name, f"is {reprlib.repr(fault['input'])} ({fault['msg']})."


def parse_json(text: str, source: str) -> Any:
    if len(text) > MAX_VALUES:  # Count before anything is built. A value has at most two texts: its key and itself.
        bare, texts = JSON_TEXT.subn("", text, 2 * MAX_VALUES + 2)
        if max(texts // 2, bare.count(","), bare.count("[") + bare.count("{") - 1) > MAX_VALUES:
            raise InputError(f"{source}: holds more than {MAX_VALUES:,} values. Split it.")
    with _syntax_errors(source, "JSON", text):
        return _within_limits(json.loads(text, object_pairs_hook=_without_duplicates), source)


def json_object(text: str) -> dict[str, Any] | None:
    """What a prompt holds, if it is a JSON caption."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def parse_yaml(text: str, source: str) -> Any:
    with _syntax_errors(source, "YAML", text):
        return _within_limits(yaml.load(text, _Loader), source)


@contextmanager
def _syntax_errors(source: str, language: str, text: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{source}: nests deeper than the limit of {MAX_DEPTH} levels. Flatten it.") from None
    except json.JSONDecodeError as error:
        if not text.strip():
            raise InputError(f"{source}: is empty, but must hold JSON.") from None
        fix = "JSON has double quotes, no comments or code fences, and no comma before a closing bracket."
        raise InputError(f"{source}: is not valid JSON {_place(text, error.pos)}: {error.msg}. {fix}") from None
    except yaml.MarkedYAMLError as error:
        place = _place(text, error.problem_mark.index if error.problem_mark else 0)
        problem = ", ".join(filter(None, (error.context, error.problem)))
        fix = "Use plain spaces, and put text that holds ': ' or starts with a symbol in quotes."
        raise InputError(f"{source}: is not valid YAML {place}: {problem}. {fix}") from None
    except (ValueError, LookupError, AttributeError, OverflowError, yaml.YAMLError) as error:  # As for `!!bool x`.
        raise InputError(f"{source}: is not valid {language}: {' '.join(str(error).split())}") from None


def _place(text: str, offset: int) -> str:
    """The excerpt is escaped, which brings out tabs and no-break spaces."""
    line = text.count("\n", 0, offset) + 1
    where = f"in line {line}" if "\n" in text else f"at column {offset + 1}"
    return f"{where}, near {text[max(offset - 30, 0) : offset + 15]!r}"


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice. Keep one.")
        mapping[key] = value
    return mapping


def _within_limits(document: Any, source: str) -> Any:
    level, count, characters = [document], 0, 0
    for _ in range(MAX_DEPTH + 1):
        containers = [
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list | tuple | set)
        ]
        count += sum(map(len, containers))
        characters += sum(len(value) for value in level if isinstance(value, str | bytes))
        if characters > MAX_BYTES:
            raise InputError(f"{source}: expands to more than {MAX_BYTES // 2**20} MiB of text. Use fewer aliases.")
        if count > MAX_VALUES:
            raise InputError(f"{source}: expands to more than {MAX_VALUES:,} values. Split it, or use fewer aliases.")
        if not (level := [child for container in containers for child in container]):
            return document
    raise RecursionError


class _Loader(yaml.SafeLoader):
    """Plain scalars as in YAML 1.2: under 1.1, `16:9` is the number 969, `010` is 8 and `no` is false.

    ruamel.yaml would change what files say: it reads `name: 1.10` as 1.1, and `007`, `1_000` and dates as no text.
    """

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012  (PyYAML's own registry, per class)

    entries = 0  # Of all mappings, counted each time that one is merged.

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        text = super().construct_scalar(node)
        if node.tag.endswith(":int") and len(text) > sys.int_info.default_max_str_digits:  # Its cost is their square.
            raise ValueError("a number is too long. Put it in quotes.")
        return text

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if not hasattr(node, "checked"):  # A merged mapping comes here again, holding what it inherited.
            _without_duplicates([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            node.checked = True  # type: ignore[attr-defined]
        super().flatten_mapping(node)
        self.entries += len(node.value)
        if self.entries > 2 * MAX_VALUES:  # A merged entry counts where it comes from, and where it goes.
            raise ValueError(f"it expands to more than {MAX_VALUES:,} values. Use fewer aliases.")
        for index, (key, value) in enumerate(node.value):
            if key.value in VERBATIM_KEYS and value.tag.endswith((":int", ":float", ":bool")):
                node.value[index] = key, yaml.ScalarNode("tag:yaml.org,2002:str", value.value)
        if len(node.value) > MAX_VALUES // 100:
            raise ValueError(f"a mapping expands to more than {MAX_VALUES // 100:,} keys. Use fewer aliases.")


for _tag, _pattern in (
    ("null", r"~|null|Null|NULL|"),
    ("bool", r"true|True|TRUE|false|False|FALSE"),
    ("int", r"[-+]?(0|[1-9][0-9]*)"),
    ("float", r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?"),
    ("merge", r"<<"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
