"""Score robot policies in a world model, and write a page with their success rates and failures."""

import argparse
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cosmos3.cli import options
from cosmos3.errors import InputError

PASSED_ON = ("success", "judge", "max_episode_steps", "replan_steps", "num_envs", "dataset", "episodes", "camera")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--policy", nargs="+", action="extend", required=True, type=_policy, metavar="[NAME=]WHERE",
        help="a function, as FILE.py:FUNCTION or MODULE:FUNCTION, or a policy server, as ws://HOST:PORT",
    )  # fmt: skip
    test = parser.add_mutually_exclusive_group(required=True)
    test.add_argument("--success", metavar="WHERE", help="a function that says after each step if the task is done")
    test.add_argument("--judge", metavar="QUESTION", help="ask the reasoner this about each clip; yes is success")
    add("--judge-model", metavar="MODEL", help="the checkpoint whose reasoner judges (default: --model)")
    add("--max-episode-steps", type=options.count, metavar="N", help="end an episode after N chunks (default: 20)")
    add("--replan-steps", type=options.count, metavar="N", help="ask the policy again after N chunks of its actions")
    add("--num-envs", type=options.count, metavar="N", help="episodes that share their passes (default: 16)")
    add("--real", nargs="+", default=[], type=_rate, metavar="NAME=RATE", help="real success rates, from 0 to 1")
    add("-o", "--output", type=Path, default=Path("evaluation"), metavar="FOLDER", help="default: evaluation")
    add("--dataset", type=Path, metavar="FOLDER", help="also write the episodes as a new LeRobot dataset")
    add("--overwrite", action="store_true", help="run finished episodes again, as after retraining a policy")
    add("--json", action="store_true", help="print the results as JSON, in place of the table")
    options.add_shared(parser, "--model", "--input", "--episodes", "--camera", "--guardrails")


def run(args: argparse.Namespace) -> int:
    policies, real = _by_name(args.policy, "--policy"), _by_name(args.real, "--real")
    from cosmos3.engine.loader import Loader
    from cosmos3.tools.evaluate.api import evaluate
    from cosmos3.tools.evaluate.report import PAGE, as_text

    placement = options.placement(args)
    results = evaluate(
        policies,
        args.input,
        args.output,
        model=Loader.open(args.model, args.revision, placement, args.guardrails, quantization=args.quantization),
        judge_model=args.judge_model and Loader.open(args.judge_model, None, placement, guardrails=False),
        real=real,
        overwrite=args.overwrite,
        config=options.overrides(args),
        **{name: getattr(args, name) for name in PASSED_ON if getattr(args, name) is not None},
    )
    print(json.dumps(results) if args.json else f"{as_text(results)}\n{args.output / PAGE}")
    return 1 if results["problems"] else 0


def _policy(text: str) -> tuple[str, str]:
    """Without a name, it is called after its function or its address."""
    if match := re.fullmatch(r"([\w .-]+)=(.+)", text):
        return match[1], match[2]
    return text if "://" in text else text.rpartition(":")[2], text


def _rate(text: str) -> tuple[str, float]:
    if not (match := re.fullmatch(r"(.+)=(\d*\.?\d+)", text)):
        raise argparse.ArgumentTypeError("must be a policy's name and its rate, such as mine=0.62")
    return match[1], float(match[2])


def _by_name(pairs: Iterable[tuple[str, Any]], flag: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InputError(f"{flag}: two are called {name!r}. Write NAME= before each, with a name of its own.")
    return found
