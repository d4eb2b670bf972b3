"""Write a model repository for Triton Inference Server.

It stores its flags in the model's `model.json` and `multi_lora.json`, with absolute paths, and copies no weights.
[Hosts](hosts.md#triton-inference-server) shows how to call the model.
"""

import argparse
from pathlib import Path

from cosmos3.cli import options
from cosmos3.errors import InputError

STORED_FLAGS = ("quantization", "device", "dtype", "max_memory", "compile", "guardrails")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("repository", metavar="DIR", type=Path, help="the model repository, which may hold other models")
    add("--name", default="cosmos3", help="the model's name in requests (default: cosmos3)")
    add("--lora", action="append", default=[], metavar="NAME=PATH", help="serve this adapter under that name")
    options.add_shared(parser, "--model", "--guardrails", preset="vllm-omni")


def run(args: argparse.Namespace) -> int:
    from cosmos3.checkpoint.lora import read_adapters
    from cosmos3.integrations.triton import TritonOptions, write_model
    from cosmos3.pipelines.resolve import resolve_defaults
    from cosmos3.quant.tuned import write_policy
    from cosmos3.request.schema import Hint
    from cosmos3.request.sources import stack

    options.placement(args)  # Checked now, but chosen on the machine that serves.
    overrides = options.overrides(args)
    loras = _loras(args.lora)
    checkpoint = options.checkpoint(args)
    source = checkpoint.source
    layer = stack([overrides.config, overrides.flags], "the defaults")
    resolved = resolve_defaults(layer, "http", checkpoint.profile)
    for path in loras.values():
        read_adapters(str(path), checkpoint.model)
    defaults = {k: v.model_dump(exclude_unset=True) if isinstance(v, Hint) else v for k, v in layer.fields.items()}
    if defaults.pop("policy", None) is not None and resolved.policy is not None:
        defaults |= write_policy(resolved.policy)
    chosen = {name: getattr(args, name) for name in STORED_FLAGS}
    stored = TritonOptions(model=source.name, revision=source.revision, defaults=defaults, **chosen)
    print(write_model(args.repository, args.name, stored, loras))
    return 0


def _loras(assignments: list[str]) -> dict[str, Path]:
    loras: dict[str, Path] = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        if not name or not path or name in loras:
            raise InputError(f"--lora {assignment}: write it as NAME=PATH, with another name for each adapter.")
        loras[name] = Path(path)
    return loras
