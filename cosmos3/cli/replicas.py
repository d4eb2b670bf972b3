"""The flags that put a command on Ray."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from cosmos3.cli import options

if TYPE_CHECKING:
    from cosmos3.api.loader import Loader
    from cosmos3.cluster.router import Router


def add_replicas(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--replicas", type=options.count, metavar="N", help="run N engines on Ray, each on its own device"
    )
    parser.add_argument("--ray-address", metavar="HOST:PORT", help="join this Ray (default: start one on loopback)")


def are_wanted(args: argparse.Namespace) -> bool:
    return args.replicas is not None or args.ray_address is not None


def start(args: argparse.Namespace, loader: Loader, most: int | None = None, replaces_dead: bool = False) -> Router:
    from cosmos3.cluster.launch import Hosting, launch

    count = args.replicas or 1
    return launch(loader, Hosting(min(count, most or count), args.ray_address, replaces_dead=replaces_dead))
