"""Flags that several commands share, each declared once, and what they resolve to."""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cosmos3.errors import InputError

if TYPE_CHECKING:
    from cosmos3.batch.samples import Overrides
    from cosmos3.checkpoint.config import Checkpoint
    from cosmos3.runtime.placement import Placement
    from cosmos3.tools.experiment import Experiment


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a positive whole number")
    return int(text)


def episode_numbers(text: str) -> Iterator[int]:
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        numbers = match and range(int(match[1]), int(match[2] or match[1]) + 1)
        if not numbers:
            raise argparse.ArgumentTypeError("must be episode numbers and rising ranges, such as 0-9,12")
        ranges.append(numbers)
    return itertools.chain(*ranges)


MANY: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}  # A list, whose flag may also be repeated.
FLAGS: dict[str, dict[str, Any]] = {
    "--model": {"help": "a folder, a Hub name, tiny-world or tiny-sim (default: tiny-world in FP8)"},
    "--revision": {"help": "the checkpoint's Hub branch, tag or commit, such as fp8"},
    "--quantization": {"metavar": "FORMAT", "help": "quantize a dense checkpoint to fp8 or int8 as it loads; lossy"},
    "--reference": {"metavar": "DENSE", "help": "the dense checkpoint that a quantized model was made from"},
    "--device": {"help": "cpu, cuda or cuda:N (default: the GPU if there is one)"},
    "--dtype": {"help": "float32, bfloat16 or float16 (default: float32 on a CPU, else bfloat16)"},
    "--max-memory": {"metavar": "SIZE", "help": "plan the run to fit this much, such as 16GB"},
    "--compile": {"action": "store_true", "help": "use torch.compile"},
    "--prompt": {"metavar": "TEXT", "help": "what to generate"},
    "--input": {
        **MANY,
        "metavar": "FILE",
        "help": "sample files: JSON, JSON Lines, YAML, TOML, CSV, TSV or Parquet; globs expand",
    },
    "--episodes": {"type": episode_numbers, "metavar": "LIST", "help": "only these episodes, such as 0-9,12"},
    "--camera": {"metavar": "KEY", "help": "the camera to read, if the dataset has several"},
    "--guardrails": {"action": argparse.BooleanOptionalAction, "help": "check safety (default: on if installed)"},
    "--parallel": {
        "metavar": "WAY=N,...",
        "help": "share each clip among ranks, by guidance, sequence, tensor or pipeline: guidance=2,sequence=4",
    },
    "--replicas": {"type": count, "metavar": "N", "help": "run N engines on Ray, each on its own device"},
    "--ray-address": {"metavar": "HOST:PORT", "help": "join this Ray (default: start one on loopback)"},
}
PLACEMENT = ("--device", "--dtype", "--max-memory", "--compile")
SCALING = ("--parallel", "--replicas", "--ray-address")
FIELD_FLAGS = {
    "preset": "whose defaults apply: diffusers, framework or vllm-omni (default: {preset})",
    "negative_prompt": "what to steer away from",
    "seed": "the noise's seed (default: derived from the sample's name and prompt)",
    "num_frames": "the clip's length, rounded up to 4k+1; 1 makes an image",
    "num_chunks": "make a long clip from this many chunks, each of --num-frames",
    "height": "the height in pixels",
    "width": "the width in pixels",
    "resolution": "a size tier: 256, 480, 704, 720 or 768",
    "aspect_ratio": "16:9, 9:16, 4:3, 3:4 or 1:1",
    "fps": "frames per second",
    "num_inference_steps": "denoising steps",
    "guidance_scale": "how hard to steer towards the prompt; 1 turns guidance off",
    "guidance_rounding": "paired, separate or auto (the default): how native steps quantize the guidance branches",
    "pass_budget": "run at most this share of the generator's passes; lossy, try 0.4",
    "sea_cache": "skip steps as diffusers' SeaCache does at this threshold; lossy, try 0.25",
    "attention_backend": "cudnn, flash, fa3, fa4 or the lossy sage (default: the fastest exact one, by timing)",
}
SHORT_FLAGS = {"--input": ["-i"], "--num-inference-steps": ["--steps"], "--guidance-scale": ["--guidance"]}


def add(parser: argparse._ActionsContainer, *flags: str) -> None:
    for flag in flags:
        parser.add_argument(*SHORT_FLAGS.get(flag, ()), flag, **FLAGS[flag])


def add_shared(parser: argparse.ArgumentParser, *flags: str, preset: str = "framework") -> None:
    """`flags`, and those of every command that runs requests: the revision, the placement and the request's fields."""
    add(parser, *flags, "--revision", *PLACEMENT)
    if "--model" in flags:
        add(parser, "--quantization")
    group = parser.add_argument_group("request fields", "Flags beat sample files, which beat the config file.")
    group.add_argument("--config", type=Path, metavar="FILE", help="defaults and a policy, in YAML, JSON or TOML")
    group.add_argument("--additional-config", metavar="JSON", help='a policy: {"cosmos3_mixed_precision": {...}}')
    group.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any field; keys may be dotted")
    for name, text in FIELD_FLAGS.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, *SHORT_FLAGS.get(flag, ()), metavar="X", help=text.format(preset=preset))
    group.add_argument("--chunk-prompts", nargs="+", metavar="TEXT", help="a prompt for each chunk of a long clip")
    group.add_argument("--sparse-attention", action="store_const", const=True, help="speed up long clips; lossy")


def checkpoint(args: argparse.Namespace) -> Checkpoint:
    from cosmos3.checkpoint.config import find_checkpoint

    return find_checkpoint(args.model, args.revision, getattr(args, "quantization", None))


def placement(args: argparse.Namespace) -> Placement:
    from cosmos3.runtime.placement import Placement

    parallel = getattr(args, "parallel", None)
    return Placement.choose(args.device, args.dtype, args.max_memory, args.compile, parallel)


def overrides(args: argparse.Namespace, **more: Any) -> Overrides:
    from cosmos3.batch.samples import Overrides
    from cosmos3.request.documents import parse_json
    from cosmos3.request.files import parse_assignments, parse_fields, read_config
    from cosmos3.request.sources import ConfigSource, stack

    flags = {name: getattr(args, name) for name in (*FIELD_FLAGS, "chunk_prompts", "sparse_attention")} | more
    if args.additional_config is not None:
        flags["additional_config"] = parse_json(args.additional_config, "--additional-config")
    named = parse_fields(flags, "the flags")
    assigned = parse_fields(parse_assignments(args.set), "--set")
    for name in named.fields.keys() & assigned.fields.keys():
        if named.fields[name] != assigned.fields[name]:
            raise InputError(f"--set: the {name} is also given by another flag. Keep one.")
    config = read_config(args.config) if args.config else ConfigSource("the config file")
    return Overrides(config, stack([named, assigned], "the flags"), args.config)


def experiment(args: argparse.Namespace) -> Experiment:
    from cosmos3.tools.experiment import Experiment

    flags = overrides(args, prompt=args.prompt)
    return Experiment(checkpoint(args), placement(args), flags, args.input, args.reference)
