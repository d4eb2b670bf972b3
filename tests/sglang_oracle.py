"""SGLang's own functions, as oracles. Importing it needs its server's dependencies, so they are picked from its wheel.

`make test` downloads the wheel. Without it, the tests that need it skip.
"""

import __future__

import ast
import functools
import sys
import types
import zipfile
from pathlib import Path

import pytest
import torch

WHEELS = Path(sys.prefix) / "oracles"
SIMULATION = "runtime/pipelines_core/stages/model_specific_stages/cosmos3_simulation"


@functools.cache
def _parsed(path):
    if (wheel := next(WHEELS.glob("sglang-1.0.1-*.whl"), None)) is None:
        pytest.skip(f"{WHEELS} lacks SGLang's wheel")
    with zipfile.ZipFile(wheel) as archive:
        return ast.parse(archive.read(f"sglang/multimodal_gen/{path}"))


def definitions(path, *names, **scope):
    """A module of the named functions, classes and constants of a file. They see `torch` and `scope`.

    With no names it is the whole file, imports included.
    """
    body = [node for node in _parsed(path).body if not names or _name_of(node) in names]
    assert set(names) <= set(map(_name_of, body)), f"{path} lacks one of {names}"
    module = types.ModuleType(f"sglang_oracle_{len(sys.modules)}")
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    vars(module).update({"torch": torch} | scope)
    flags = __future__.annotations.compiler_flag if names else 0
    exec(compile(ast.Module(body, []), path, "exec", flags, dont_inherit=True), vars(module))
    return module


def _name_of(node):
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", node)
    return getattr(target, "id", None) or getattr(target, "name", None)
