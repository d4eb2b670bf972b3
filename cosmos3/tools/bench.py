"""Timing engines on one request. Each runs in a fresh process, so that its peak memory is its own."""

import json
import multiprocessing
import re
import statistics
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from cosmos3.batch.samples import Overrides, load_samples, resolve_samples
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.source import BUILT_IN, locate
from cosmos3.errors import GenerationError, InputError, warn
from cosmos3.pipelines.memory import plan_memory
from cosmos3.pipelines.modes import mode_of
from cosmos3.pipelines.skipping import SKIPPED
from cosmos3.quant.tuned import write_policy
from cosmos3.request.files import Sample
from cosmos3.request.schema import SPEEDUP_FIELDS, Request
from cosmos3.request.sources import parse_source
from cosmos3.runtime.placement import Placement
from cosmos3.tools.experiment import now
from cosmos3.tools.metrics import relative_l2

SHARED_FIELDS = (
    *("prompt", "negative_prompt", "seed", "num_frames", "height", "width", "fps", "num_inference_steps"),
    *("guidance_scale", "use_system_prompt", "add_duration_template", "add_resolution_template"),
)
# Those that only this engine takes, that the shared ones already express, or that change no work.
OTHER_FIELDS = ("policy", "guidance_rounding", "mode", "aspect_ratio", "name", "extra")
SERVER_TIMEOUT_SECONDS = 3600
# vLLM-Omni reads these from `extra_params`, and ignores them in the form.
SERVER_EXTRAS = {
    "use_system_prompt": "use_system_prompt",
    "add_duration_template": "use_duration_template",
    "add_resolution_template": "use_resolution_template",
}


@dataclass(frozen=True)
class EngineTiming:
    engine: str
    seconds: float  # For a call, without loading.
    peak_bytes: int | None
    stages: dict[str, float] = field(default_factory=dict)
    latents: np.ndarray | None = None
    passes: int | None = None  # Of the generator's blocks.
    warm_up_seconds: float | None = None  # The first call, if others followed.
    repeat_seconds: tuple[float, ...] = ()  # Those others. `seconds` and `stages` are then their medians.

    def figures(self, ours: "EngineTiming") -> dict[str, Any]:
        distance = None
        if self.latents is not None and ours.latents is not None and self is not ours:
            distance = relative_l2(torch.from_numpy(ours.latents), torch.from_numpy(self.latents))
        return {name: value for name, value in vars(self).items() if name != "latents"} | {
            "times_ours": self.seconds / ours.seconds,
            "clips_per_hour": 3600 / statistics.fmean(self.repeat_seconds or [self.seconds]),
            "latents_differ_by": distance,
        }


def request_to_time(checkpoint: Checkpoint, overrides: Overrides, files: list[str]) -> Request:
    samples = load_samples(files) or [Sample(parse_source({"prompt": "A red ball moves left."}, "bench"), "bench")]
    request, *others = resolve_samples(samples, overrides, checkpoint.profile)
    if others or not request.mode.startswith("text") or request.enable_sound:
        raise InputError("bench times one text-to-image or text-to-video sample, without sound. Give one such.")
    given = {*overrides.config.fields, *samples[0].config.fields, *overrides.flags.fields} & Request.model_fields.keys()
    if unused := sorted(given - {*SHARED_FIELDS, *OTHER_FIELDS, *SPEEDUP_FIELDS}):
        warn(f"bench runs only what every engine takes, and leaves out {', '.join(unused)}.")
    return request


def time_engines(
    checkpoint: Checkpoint, placement: Placement, request: Request, dense: str | None, url: str | None, repeats: int
) -> Iterator[EngineTiming]:
    """Ours, then diffusers on the dense weights, then the vLLM-Omni server at `url`."""
    placement.require_present()
    plan_memory(checkpoint, placement, request)
    source = checkpoint.source
    theirs = source if checkpoint.quantization.is_dense or checkpoint.quantization.at_load else None
    if dense or source.name == BUILT_IN:
        theirs = locate(dense or BUILT_IN)
    call = {name: getattr(request, name) for name in SHARED_FIELDS}
    ours = call | request.speedups | {"quantization": checkpoint.quantization.at_load}
    if request.policy:
        ours |= write_policy(request.policy) | {"guidance_rounding": request.guidance_rounding}
    yield time_engine("cosmos3", source.name, source.revision, placement, ours, repeats)
    if lacks := mode_of(request).diffusers_lacks:
        warn(f"diffusers is left out, as it lacks the {lacks} that this checkpoint needs.")
    elif theirs is None:
        warn("diffusers is left out, as it needs dense weights. Name them with --reference.")
    else:
        path, revision = (str(theirs.root), None) if theirs.hub_options is None else (theirs.name, theirs.revision)
        cache = {"sea_cache": {"threshold": request.sea_cache}} if request.sea_cache else {}
        yield time_engine("diffusers", path, revision, placement, call | cache, repeats)
    if url is not None:
        yield time_server(url, call, repeats)


def time_engine(
    engine: str, model: str, revision: str | None, placement: Placement, call: dict[str, Any], repeats: int = 0
) -> EngineTiming:
    """`engine` is "cosmos3" or "diffusers", and `call` holds keywords that it takes, and a `seed`.

    For ours it may hold the load option `quantization`, and for diffusers a `SeaCacheConfig`'s fields as `sea_cache`.
    With `repeats`, the first call is a warm-up; without, it is the one that is timed.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_time_here, engine, model, revision, placement, call, repeats).result()
        except (RuntimeError, OSError, TypeError) as error:
            raise GenerationError(f"{engine} failed: {error}") from None


def time_server(url: str, call: dict[str, Any], repeats: int = 0) -> EngineTiming:
    """A running vLLM-Omni server, through its synchronous video route. The time includes encoding the MP4."""
    return _repeat(lambda: _time_request(url, call), repeats)


def _time_request(url: str, call: dict[str, Any]) -> EngineTiming:
    form = {key: value for key, value in call.items() if key not in SERVER_EXTRAS}
    extras = {theirs: call[ours] for ours, theirs in SERVER_EXTRAS.items() if ours in call}
    data = urllib.parse.urlencode(form | {"extra_params": json.dumps(extras)}).encode()
    start = time.perf_counter()
    try:
        with urllib.request.urlopen(f"{url.rstrip('/')}/v1/videos/sync", data, SERVER_TIMEOUT_SECONDS) as response:
            response.read()
    except urllib.error.HTTPError as error:
        raise GenerationError(f"{url} failed: {error}: {error.read(500).decode(errors='replace')}") from None
    except OSError as error:
        raise GenerationError(f"{url} failed: {error}") from None
    seconds = time.perf_counter() - start
    stages = json.loads(response.headers.get("X-Stage-Durations", "{}"))
    stages = {name.removesuffix("_ms"): value / (1000 if name.endswith("_ms") else 1) for name, value in stages.items()}
    return EngineTiming(url, seconds, int(float(response.headers.get("X-Peak-Memory-MB", 0)) * 2**20) or None, stages)


def _repeat(time_call: Callable[[], EngineTiming], repeats: int) -> EngineTiming:
    first = time_call()
    if not (warm := [time_call() for _ in range(repeats)]):
        return first
    totals = tuple(timing.seconds for timing in warm)
    stages = {
        name: statistics.median(each.stages[name] for each in warm if name in each.stages) for name in warm[0].stages
    }
    # The peak stays the first call's: a process's can only grow, with every scrap that its allocator keeps.
    return replace(
        warm[-1],
        seconds=statistics.median(totals),
        peak_bytes=first.peak_bytes,
        stages=stages,
        warm_up_seconds=first.seconds,
        repeat_seconds=totals,
    )


def peak_bytes(device: torch.device) -> int:
    """Of this process: what torch reserved on a GPU, or the resident size, mapped files included."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    # Linux's `ru_maxrss` starts from the parent's size, so it is only the fallback.
    if sys.platform == "linux" and (match := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())):
        return int(match[1]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def stages_of(began: float, step_ends: Sequence[float], ended: float, computed: Collection[int]) -> dict[str, float]:
    """`step` is a computed step's time. A skipped one takes next to none."""
    steps = [after - before for before, after in pairwise([began, *step_ends])]
    step = statistics.median([steps[index] for index in computed if index > 0] or steps[:1])
    # Neither engine reports where its first step begins, so a typical step is taken off.
    return {"prepare": max(steps[0] - step, 0), "step": step, "decode": ended - step_ends[-1]}


def _time_here(
    engine: str, model: str, revision: str | None, placement: Placement, call: dict[str, Any], repeats: int
) -> EngineTiming:
    device = placement.device
    options: dict[str, Any] = {"revision": revision, "dtype": placement.dtype, "enable_safety_checker": False}
    if engine == "cosmos3":
        from cosmos3.api.pipeline import Cosmos3Pipeline as Pipeline

        options |= {"device": device, "max_memory": placement.max_memory, "compile": placement.compile}
        options["quantization"] = call.pop("quantization", None)
    else:
        from diffusers import Cosmos3OmniPipeline as Pipeline  # type: ignore[no-redef]

    began = now(device)
    pipe = Pipeline.from_pretrained(model, **options).to(device)
    pipe.set_progress_bar_config(disable=None, desc=engine, leave=False)
    step_ends: list[float] = []
    passes: list[int] = []  # The step of each of diffusers' passes.
    if engine == "diffusers":
        pipe.transformer.layers[0].register_forward_hook(lambda *_: passes.append(len(step_ends)))
        if cache := call.pop("sea_cache", None):
            from diffusers import SeaCacheConfig  # Older releases lack it.

            pipe.transformer.enable_cache(SeaCacheConfig(**cache))
    load = now(device) - began
    seed = call.pop("seed")
    last: dict[str, Any] = {}

    def mark(_pipe: object, _index: int, _timestep: object, tensors: dict[str, Any]) -> dict[str, Any]:
        step_ends.append(now(device))
        last.update(tensors)
        return {}

    def time_call() -> EngineTiming:
        step_ends.clear()
        passes.clear()
        start = now(device)
        output = pipe(**call, generator=torch.Generator().manual_seed(seed), callback_on_step_end=mark)
        end = now(device)
        computed = set(passes) or {index for index, label in enumerate(output.precision_trace) if label != SKIPPED}
        stages = {"load": load} | stages_of(start, step_ends, end, computed)
        count = len(passes) or output.record["run"]["passes"]
        return EngineTiming(engine, end - start, peak_bytes(device), stages, last["latents"].cpu().numpy(), count)

    return _repeat(time_call, repeats)
