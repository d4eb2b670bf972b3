"""Every command runs as `cosmos3 COMMAND`, or as `python -m cosmos3 COMMAND`.

Results go to standard output, and warnings and errors to standard error. The exit code is 0 on success, 1 if something
failed while running, 2 for bad input, and 130 after an interruption.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cosmos3.cli import bench, compare, doctor, evaluate, generate, lerobot, quantize, review, serve, triton, tune
from cosmos3.errors import Cosmos3Warning, GenerationError, InputError

# A command imports torch only when it runs, so that `--help` is instant.
COMMANDS = (generate, review, lerobot, evaluate, quantize, compare, tune, bench, doctor, serve, triton)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cosmos3", description="Run NVIDIA's Cosmos3 world models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        summary = str(command.__doc__).splitlines()[0]  # The rest is for the reference.
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        with _plain_warnings():
            return args.run(args)
    except BrokenPipeError:  # The reader has what it wanted, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InputError, GenerationError, OSError) as error:
        for line in str(error).splitlines():
            print(f"error: {line}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show each warning once, as a line without a source location."""
    shown: set[str] = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Libraries address these to each other.
        warnings.simplefilter("always", Cosmos3Warning)
        warnings.showwarning = show
        yield
