"""Serve videos, images, actions and text over HTTP.

It needs the extra `serve`. `--config`, `--set` and the flags for request fields give defaults for every request. With
`--parallel`, it starts its ranks on Ray, so it needs no `torchrun`. [Routes](routes.md) describes what it answers. The
server has not run on a GPU or with NVIDIA's weights.
"""

from __future__ import annotations

import argparse
import gc
import os
import socket
import sys
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from cosmos3.cli import options
from cosmos3.cli.options import count
from cosmos3.errors import GenerationError, InputError, suggest, warn

if TYPE_CHECKING:
    from cosmos3.checkpoint.config import Checkpoint
    from cosmos3.serve.service import Limits, Settings

PACKAGES = ("fastapi", "llguidance", "msgpack", "prometheus_client", "python_multipart", "uvicorn", "websockets")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: loopback)")
    add("--port", type=int, default=8000, help="the port, or 0 for any free one (default: 8000)")
    add("--served-model-name", metavar="NAME", help="the model's name in requests (default: as --model gives it)")
    add("--api-key", metavar="KEY", help="require it on every route but /health (default: $COSMOS3_API_KEY)")
    add("--lora-dir", type=Path, metavar="DIR", help="serve each adapter in it under its name")
    add(
        "--allowed-local-media-path", type=Path, action="append", default=[], metavar="DIR",
        help="requests may name files in this folder",
    )  # fmt: skip
    add("--allowed-media-domains", **options.MANY, metavar="HOST", help="requests may name URLs on these hosts")
    add("--jobs-dir", type=Path, metavar="DIR", help="where jobs are kept (default: ~/.local/state/cosmos3/jobs-PORT)")
    add("--keep-hours", type=_positive, default=24.0, metavar="H", help="how long an ended job stays (default: 24)")
    add("--timeout", type=_positive, default=600.0, metavar="S", help="time limit, except for jobs (default: 600)")
    add("--max-tokens", type=count, default=1024, metavar="N", help="max_tokens if none is sent (default: 1024)")
    add("--max-queue", type=count, default=64, metavar="N", help="requests per replica; more get 429 (default: 64)")
    add("--cache-tokens", type=count, metavar="N", help="prompt cache size (default: 32768, or a tenth of the memory)")
    add("--policy-video", action="store_true", help="have /predict return the video that a policy expects")
    add("--limit", action="append", default=[], metavar="NAME=N", help="change a limit, such as frames or pixels")
    options.add_shared(parser, "--model", "--guardrails", *options.SCALING, preset="vllm-omni")


def run(args: argparse.Namespace) -> int:
    require_extra("Serving")
    from cosmos3.cluster.launch import Hosting, launch
    from cosmos3.engine.loader import Capacity, Loader
    from cosmos3.engine.local import LocalEngine
    from cosmos3.serve.access import is_loopback
    from cosmos3.serve.app import create_app
    from cosmos3.serve.jobs import JobStore
    from cosmos3.serve.server import Server, connections_allowed

    capacity = Capacity(max_queue=args.max_queue, cache_tokens=args.cache_tokens)
    loader = Loader(options.checkpoint(args), options.placement(args), args.guardrails, capacity)
    settings = _settings(args, loader.checkpoint)
    with listen(args.host, args.port) as listener:  # Before the weights, which may take minutes.
        address, port = listener.getsockname()[:2]
        if not is_loopback(address) and not settings.api_key:
            warn(f"Anyone who can reach {address} can use this server. Set --api-key.")
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        store = JobStore(args.jobs_dir or state / "cosmos3" / f"jobs-{port}")
        on_ray = args.replicas is not None or args.ray_address is not None or loader.placement.layout.ranks > 1
        hosting = Hosting(args.replicas or 1, args.ray_address, replaces_dead=True)
        engine = launch(loader, hosting) if on_ray else LocalEngine(loader)
        limits = replace(settings.limits, connections=connections_allowed(settings.limits.connections))
        settings = replace(settings, limits=limits)
        app = create_app(engine, store, settings)
        host = f"[{address}]" if ":" in address else address
        print(f"serving {settings.name} at http://{host}:{port}", file=sys.stderr, flush=True)
        gc.freeze()  # A full collection would stop every thread to walk all that torch and diffusers have imported.
        failure = Server(app, listener, limits).run_until(lambda: engine.failure)
    if failure is not None:
        raise GenerationError(f"{failure} Start the server again, and its jobs will go on.")
    return 0


def _settings(args: argparse.Namespace, checkpoint: Checkpoint) -> Settings:
    from cosmos3.pipelines.modes import only_mode
    from cosmos3.pipelines.modes.robot import read_scale
    from cosmos3.pipelines.observations import robot_for, without_clip_size
    from cosmos3.pipelines.resolve import resolve_defaults
    from cosmos3.request.embodiments import named_domain
    from cosmos3.request.sources import stack
    from cosmos3.serve.service import Settings

    overrides = options.overrides(args)
    defaults = stack([overrides.config, overrides.flags], "the server's defaults")
    # A default that cannot work would fail every request.
    if named_domain(defaults.fields) and not only_mode(checkpoint.profile):
        request = robot_for(checkpoint, without_clip_size(defaults), {}).request({})
        if request.action_stats_path is not None:
            read_scale(request.action)
    else:
        resolve_defaults(defaults, "http", checkpoint.profile)
    for folder in filter(None, (args.lora_dir, *args.allowed_local_media_path)):
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder.")
    key = os.environ.get("COSMOS3_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not key.strip():
        raise InputError("The API key is empty, which would let everyone in. Set one, or leave it out.")
    return Settings(
        name=args.served_model_name or args.model or checkpoint.source.name,
        keep_seconds=args.keep_hours * 3600,
        timeout=args.timeout,
        max_queue=args.max_queue * (args.replicas or 1),
        max_tokens=args.max_tokens,
        api_key=key,
        policy_video=args.policy_video,
        lora_folder=args.lora_dir,
        allowed_folders=tuple(args.allowed_local_media_path),
        allowed_hosts=tuple(args.allowed_media_domains),
        limits=_limits(args.limit),
        defaults=defaults,
    )


def _limits(assignments: list[str]) -> Limits:
    from cosmos3.serve.service import Limits

    limits = Limits()
    names = [field.name for field in fields(Limits)]
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        if name not in names:
            raise InputError(f"--limit {assignment}: there is no such limit. {suggest(name, names)}")
        if not value.isdecimal() or int(value) < 1:
            raise InputError(f"--limit {assignment}: write it as {name}=N, with a positive whole number.")
        limits = replace(limits, **{name: int(value)})
    return limits


def require_extra(purpose: str) -> None:
    if missing := [name for name in PACKAGES if find_spec(name) is None]:
        raise InputError(f"{purpose} needs {missing[0]}. Install the extra: pip install 'cosmos3[serve]'.")


def listen(host: str, port: int, flags: str = "--host or --port") -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}:{port} ({error}). Change {flags}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it; tokens are small.
    return listener


def _positive(text: str) -> float:
    if not 0 < float(text) < 1e9:
        raise argparse.ArgumentTypeError("must be a positive number")
    return float(text)
