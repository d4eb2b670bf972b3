"""Look through a folder of clips and reject the bad ones, which the next generate makes again.

It serves a page, which needs the extra `serve`. The page listens only on loopback, so reach another machine's through
an SSH tunnel to `--port`.

| Key | What it does |
|---|---|
| Arrows | Move between clips. |
| `X`, `A` | Reject or accept a clip. Press again to undo. |
| `F` | Show the clip on the full screen. |
| `N`, `P` | Go to the next or the previous page of 24. |
| `/` | Search names, prompts and labels. A label, such as `split: valid`, must match whole. |

**Accept the rest** accepts the page's undecided clips, so it never overrules another tab or a scorer. **Replacements**
shows the clips that replace your latest rejections. A tile changes once its decision is on the disk. The command may
run beside `generate`, and **Refresh** then lists the clips made meanwhile.

With `--judge` there is no page, and the command prints each clip's score and path. The reasoner sees about two frames a
second, the question, and "Answer yes or no." The score is P(yes) / (P(yes) + P(no)) for the first token of its answer.
Scores are stored, so trying another threshold loads no weights, and a threshold of 0 withdraws the question's
rejections. They agree with transformers' on a random checkpoint, but how well NVIDIA's reasoners judge is unmeasured.
"""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from cosmos3.cli import options, serve
from cosmos3.errors import InputError, warn

if TYPE_CHECKING:
    from cosmos3.tools.review import ReviewedClip, ReviewFolder

THRESHOLD = 0.5
JUDGE_FLAGS = ("threshold", "model", "revision", "device", "dtype", "max_memory", "compile")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="an output folder of generate")
    add("--port", type=int, default=0, help="the page's port (default: a free one)")
    add("--judge", metavar="QUESTION", help="have the reasoner answer this for each clip; {prompt} is the clip's own")
    add("--threshold", type=float, metavar="P", help=f'reject below this probability of "yes" (default: {THRESHOLD})')
    add("--model", help="the judge, which needs a vision encoder (default: the checkpoint that made the first clip)")
    options.add(parser, "--revision", *options.PLACEMENT)


def run(args: argparse.Namespace) -> int:
    from cosmos3.tools.review import ReviewFolder

    folder = ReviewFolder(args.folder)
    clips = folder.clips()
    if not clips:
        raise InputError(f"{args.folder}: holds no finished clip or image. Name the folder that generate's -o did.")
    folder.index.update()  # The last command may have been killed.
    with folder.index.updated_after():
        failed = _show(args, folder) if args.judge is None else _judge(args, folder, clips)
    clips = folder.clips()
    rejected = sum(clip.is_rejected for clip in clips)
    next_step = " Run generate again to replace them." if rejected else ""
    unscored = f", {failed} could not be scored" if failed else ""
    print(f"{len(clips)} clip(s), {rejected} rejected{unscored}.{next_step}", file=sys.stderr)
    return 1 if failed else 0


def _show(args: argparse.Namespace, folder: ReviewFolder) -> int:
    for name in JUDGE_FLAGS:
        value = getattr(args, name)
        if value is not None and value is not False:
            warn(f"--{name.replace('_', '-')} has no effect without --judge.")
    serve.require_extra("The review page")
    from cosmos3.serve.review import create_review_app
    from cosmos3.serve.server import Server, connections_allowed
    from cosmos3.serve.service import Limits

    with serve.listen("127.0.0.1", args.port, "--port") as listener, suppress(KeyboardInterrupt):
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        print(f"review {args.folder} at {address}, and press Ctrl-C when you are done", file=sys.stderr, flush=True)
        Server(create_review_app(folder), listener, Limits(connections=connections_allowed(64))).run_until()
    return 0


def _judge(args: argparse.Namespace, folder: ReviewFolder, clips: list[ReviewedClip]) -> int:
    """Prints each score and path, and returns how many clips failed."""
    threshold = THRESHOLD if args.threshold is None else args.threshold
    if not 0 <= threshold <= 1:
        raise InputError(f"--threshold is {threshold:g}, but must be a probability from 0 to 1.")
    from tqdm import tqdm

    from cosmos3.batch.api import recorded_model
    from cosmos3.engine.loader import Loader
    from cosmos3.request.sources import parse_source
    from cosmos3.tools.judge import Judge

    question = parse_source({"prompt": args.judge}, "--judge").fields["prompt"].strip()
    if not question:
        raise InputError('--judge is empty. Ask a question to which a good clip\'s answer is "yes".')
    model, revision = recorded_model(args.model, args.revision, clips[0].run)
    loader = Loader.open(model, revision, options.placement(args), guardrails=False)
    failed = []

    def fail(clip: ReviewedClip, error: Exception) -> None:
        failed.append(clip)
        tqdm.write(f"error: {clip.name} failed: {error}", sys.stderr)

    scores = Judge(loader, question).scores(folder, clips, fail)
    stored = folder.score(scores, question, threshold, loader.checkpoint.source.digest)
    for clip, score in tqdm(stored, total=len(clips), unit="clip", disable=None):
        tqdm.write(f"{score:.4f}\t{clip.path}", sys.stdout)
    return len(failed)
