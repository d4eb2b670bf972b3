"""The flags that put a command on Ray."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from cosmos3.cli import options

if TYPE_CHECKING:
    from cosmos3.checkpoint.config import Checkpoint
    from cosmos3.cluster.router import Router
    from cosmos3.engine.local import Capacity
    from cosmos3.runtime.placement import Placement


def add_replicas(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--replicas", type=options.count, metavar="N", help="run N engines on Ray, each on its own device"
    )
    parser.add_argument("--ray-address", metavar="HOST:PORT", help="join this Ray (default: start one on loopback)")


def are_wanted(args: argparse.Namespace) -> bool:
    return args.replicas is not None or args.ray_address is not None


def start(
    args: argparse.Namespace, checkpoint: Checkpoint, placement: Placement, capacity: Capacity, most: int | None = None
) -> Router:
    from cosmos3.cluster.launch import Hosting, launch
    from cosmos3.cluster.replica import Recipe

    count = args.replicas or 1
    hosting = Hosting(min(count, most or count), args.ray_address)
    return launch(Recipe.of(checkpoint, placement, args.guardrails, capacity), hosting)
