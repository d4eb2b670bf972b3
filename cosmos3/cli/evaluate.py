"""Score robot policies in a world model, and write a page with their success rates and failures.

`-i` gives the scenes, as tables, sample files or a LeRobot dataset. A scene has a `prompt`, an `image`, and any field
that a rollout takes, with the defaults of the `diffusers` preset. A policy is a function, or a server that speaks
openpi's protocol. Policies and the test of success all get this observation:

| Key | Value |
|---|---|
| `observation/image` | The latest frame, as uint8 `[height, width, 3]`. |
| `prompt`, `extra` | The scene's prompt, and its labels, which are a table's `extra.*` columns. |
| `scene`, `frame_index` | The scene's name, and how many frames have passed. |
| `seed` | For a policy that samples. It differs from call to call, and is the same for all policies. |

Episodes take turns, so a policy with a memory must keep one for each scene. A world model makes no robot state. If a
server wants other keys or an API key, write a function that builds its request.

A policy answers with rows, or a dict that has them under `actions` or `action`. A step is one chunk, and a single row
is held for a step. Of more rows, every whole chunk is stepped before the policy is asked again, and the rest are
dropped.

Each rate has Wilson's 95% interval. A difference is clear if McNemar's exact test gives p < 0.05, and each pair is
tested by itself. `--real` adds Pearson's r and SimplerEnv's mean maximum rank violation (MMRV), which is 0 when the
rankings agree. An episode that ends in an error counts neither way, and the command then exits with 1.

Each episode is stored in the output's `episodes` folder as it ends, and the same command runs only those that are
missing or failed. An episode also runs anew if you change its scene, the world model, the limits, or the file that
defines its policy or its test of success. A new question only judges the clips again. New weights or arguments of a
policy go unnoticed, so give it a new name or pass `--overwrite`.

`--dataset` writes the episodes as `save_episodes` does, with a reward of 1 at success. Its `meta/cosmos3.json` names
each episode's policy and scene.
"""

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
    add(
        "-o", "--output", type=Path, default=Path("evaluation"), metavar="FOLDER",
        help="where the results and the episodes go (default: evaluation)",
    )  # fmt: skip
    add("--dataset", type=Path, metavar="FOLDER", help="also write the episodes as a new LeRobot dataset")
    add("--overwrite", action="store_true", help="run finished episodes again, as after retraining a policy")
    add("--json", action="store_true", help="print the results as JSON, in place of the table")
    options.add_shared(parser, "--model", "--input", "--episodes", "--camera", "--guardrails", preset="diffusers")


def run(args: argparse.Namespace) -> int:
    policies, real = _by_name(args.policy, "--policy"), _by_name(args.real, "--real")
    from cosmos3.engine.loader import Loader
    from cosmos3.tools.evaluate import evaluate
    from cosmos3.tools.evaluate.report import PAGE, as_text

    placement = options.placement(args)
    results = evaluate(
        policies,
        args.input,
        args.output,
        model=Loader(options.checkpoint(args), placement, args.guardrails),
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
