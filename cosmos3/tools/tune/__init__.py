"""`cosmos3 tune`: a search's best candidates are timed, and the fastest is judged on clips that it did not see."""

import json
import statistics
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from cosmos3.errors import InputError, warn
from cosmos3.media.atomic import write_text
from cosmos3.pipelines.modes.action import first_window
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.quant.tuned import write_policy
from cosmos3.request.files import SAMPLER_FIELDS, overridden_parts
from cosmos3.request.schema import SPEEDUP_FIELDS, Request
from cosmos3.request.sources import ConfigSource, parse_source
from cosmos3.tools.experiment import Experiment
from cosmos3.tools.metrics import is_faster
from cosmos3.tools.page import as_table
from cosmos3.tools.sensitivity import Ranking, has_native_matmul
from cosmos3.tools.tune.measurements import MIN_TO_PASS, REPEATS, Candidate, Measurements, Quality, as_tuned
from cosmos3.tools.tune.search import MIN_GAIN, Search, speedup

GENERATIONS_PER_CLIP = 16  # The limit, over the most clips that one candidate is run on.
FINALISTS = 3


def check_samples(experiment: Experiment, precision_only: bool) -> bool:
    """Return whether only the precision is searched: PSNR would pass any skipping in a sample that makes no frames."""
    requests = experiment.requests
    for name in ("num_inference_steps", *SPEEDUP_FIELDS):
        if any(getattr(request, name) != getattr(requests[0], name) for request in requests):
            raise InputError(f"The samples differ in {name}. Give them one value with --set {name}=...")
    if blind := next((request for request in requests if request.mode == "inverse_dynamics"), None):
        problem = f"{blind.name}: inverse dynamics makes no frames, so every policy gets the same PSNR"
        fix = "by the action error in `cosmos3 compare`."
        if blind.policy is None:
            raise InputError(f"{problem}. Judge settings {fix}")
        warn(f"{problem}, and only the precision is searched. Tune it with --a16-steps, and judge the result {fix}")
    elif other := next((request for request in requests if request.mode == "policy" or request.enable_sound), None):
        warn(f"{other.name}: PSNR judges the frames alone, not actions or sound. Check those before you use a plan.")
    if not (precision_only or blind):
        return False
    name, device = experiment.checkpoint.source.name, experiment.placement.device
    if requests[0].policy is None:
        raise InputError(
            f"{name} is dense, so it has no precision to choose. "
            "Give --min-psnr alone, or make a quantized model with `cosmos3 quantize`."
        )
    if not (requests[0].attention_8bit or has_native_matmul(experiment.checkpoint, device)):
        raise InputError(
            f"{device} has no matmul for the format of {name}, so every policy runs at A16 "
            "and none can be measured. Tune on a GPU that has one, or with --device cpu."
        )
    return True


def tune_policy(measurements: Measurements, path: Path, count: int) -> list[str]:
    """Write the best policy with `count` A16 steps, and return a report."""
    experiment = measurements.experiment
    clips = [first_window(request) for request in experiment.requests]
    shares = [measurements.sensitivity(clip) for clip in clips]
    ranking = Ranking.of(experiment.checkpoint.model, shares)
    tuned, plain = ranking.policy(count, ranking.pins()[-1]), ranking.plain(count)
    a16_psnr = statistics.fmean(float(each["psnr"]) for each in shares)
    tuned_psnr, plain_psnr = (
        Quality(measurements.scores(replace(Candidate.given(clips[0]), policy=policy), clips)).mean
        for policy in (tuned, as_tuned(plain, tuned.num_steps))
    )
    _write_config(path, write_policy(tuned) | clips[0].speedups)
    return [
        f"A16 steps: {list(tuned.a16_steps)}; pinned layers: {', '.join(tuned.pinned_layers) or 'none'}",
        f"Mean PSNR on these samples: {tuned_psnr:.2f} dB (all-A16: {a16_psnr:.2f} dB)",
        f"Best plain policy, for other engines ({plain_psnr:.2f} dB): {json.dumps(write_policy(plain))}",
        str(path),
    ]


def tune_plan(measurements: Measurements, path: Path, floor: float, precision_only: bool) -> list[str]:
    """Write the fastest plan that holds `floor`, and return a report."""
    count = measurements.limit // GENERATIONS_PER_CLIP
    seen, unseen = _split_clips([first_window(request) for request in measurements.experiment.requests], count)
    search = Search(measurements, seen, floor, precision_only)
    # Judging takes the references, the winner, and either the runner-up or the start.
    with measurements.keeping(3 * count + (FINALISTS + 2) * REPEATS):
        search.run()
    start = search.start
    _require_floor(search, search.tried[start])

    speedups, finalists = _time_finalists(search)
    plan, qualities = start, {}
    with measurements.keeping(0 if measurements.is_reference(start, seen[0]) else count):
        for candidate in finalists:
            qualities[candidate] = measurements.assess(candidate, unseen, floor)
            if qualities[candidate].mean >= floor:
                plan = candidate
                break
    with_references = unseen[: max((quality.count for quality in qualities.values()), default=count)]
    quality = qualities.pop(plan, None) or measurements.assess(start, with_references, floor)
    _require_floor(search, quality)
    if speedups[plan] * MIN_GAIN < 1:
        warn(f"The speed-ups that you set make a clip slower here: {', '.join(start.speedups)}. Tune without them.")

    lines = [*_table(search, plan, speedups, qualities), "", *_notes(search, plan, qualities)]
    if plan.policy and measurements.has_dense:
        with measurements.keeping(0):
            lines.append(_dense_rival(measurements, plan, quality, unseen[: quality.count]))
    conclusion = (
        f"{speedups[plan]:.2f} times as fast as computing every step{' at A16' if plan.policy else ''}, at a mean of "
        f"{quality.mean:.1f} dB and a worst of {quality.lowest:.1f} dB on {quality.count} clips that the search did "
        "not see."
    )
    _write_plan(path, measurements.experiment, plan, conclusion)
    return [*lines, f"Wrote {path} ({plan}) after {measurements.used} generations.", conclusion]


def _write_plan(path: Path, experiment: Experiment, plan: Candidate, conclusion: str) -> None:
    given = experiment.overrides.config.fields | experiment.overrides.flags.fields
    fields = {name: given[name] for name in SAMPLER_FIELDS if name in given} | plan.to_fields()
    _write_config(path, fields, f"# From `cosmos3 tune`, for {experiment.placement.device.type}:\n# {conclusion}\n")
    config = parse_source(fields, str(path))
    warnings: dict[str, str] = {}
    for sample in experiment.samples:
        warnings = overridden_parts(config, sample.config, ConfigSource("no flags")) | warnings
    for warning in warnings.values():
        warn(warning)


def _write_config(path: Path, fields: dict[str, Any], comment: str = "") -> None:
    if path.suffix.lower() == ".json":
        write_text(path, json.dumps(fields, indent=2))
    else:  # One field to a line, even where none is nested.
        style = None if any(isinstance(value, dict) for value in fields.values()) else False
        write_text(path, comment + yaml.safe_dump(fields, sort_keys=False, default_flow_style=style))


def _split_clips(requests: Sequence[Request], count: int) -> tuple[list[Request], list[Request]]:
    """`count` clips to search on, and as many to judge on. They share no prompt, unless there is only one."""
    by_scene: dict[tuple[str, ...], dict[int | None, Request]] = {}
    for request in requests:
        by_scene.setdefault((request.prompt, *request.media_paths.values()), {})[request.seed] = request
    scenes = [list(by_seed.values()) for by_seed in by_scene.values()]
    if len(scenes) == 1:
        clips = _draw(scenes, 2 * count)
        return clips[::2], clips[1::2]
    return _draw(scenes[::2], count), _draw(scenes[1::2], count)


def _draw(scenes: Sequence[Sequence[Request]], count: int) -> list[Request]:
    """From each scene in turn: its samples, and then new seeds."""
    clips = []
    for index in range(count):
        take, position = divmod(index, len(scenes))
        own = scenes[position]
        seed = zlib.crc32(f"{own[0].seed}/{take}".encode()) >> 1
        clips.append(own[take] if take < len(own) else own[0].with_fields(seed=seed))
    return clips


def _time_finalists(search: Search) -> tuple[dict[Candidate, float], list[Candidate]]:
    """The speed-ups, and the candidates that are faster than the start, fastest first."""
    start, clips = search.start, search.clips
    full = Candidate.full(clips[0])
    finalists = [candidate for candidate in search.passed if candidate != start][:FINALISTS]
    if not finalists and start == full:
        return {full: 1.0}, []
    times = search.measurements.times([full, start, *finalists], clips[:REPEATS], "clip_seconds")
    faster = [each for each in finalists if min(speedup(times[each], times[own]) for own in (full, start)) > MIN_GAIN]
    # Timing is noisy, so it overturns the order by cost only where the difference is clear.
    faster.sort(key=lambda each: sum(is_faster(times[rival], times[each]) for rival in finalists))
    return {each: speedup(own, times[full]) for each, own in times.items()}, faster


def _dense_rival(measurements: Measurements, plan: Candidate, quality: Quality, clips: Sequence[Request]) -> str:
    rival = replace(plan, policy=None, attention_8bit=False)
    times = measurements.times([plan, rival], clips[:REPEATS], "clip_seconds")
    speed = speedup(times[rival], times[plan])
    dense = Quality(measurements.scores(rival, clips[:MIN_TO_PASS]))
    own = statistics.fmean(quality.values[: dense.count])
    advice = " If it fits your memory, tune that instead." if speed >= 1 and dense.mean >= own else ""
    return (
        f"On the same steps the dense model is {speed:.2f} times as fast as this plan, "
        f"at {dense.mean:.1f} dB against {own:.1f} on {dense.count} clips.{advice}"
    )


def _require_floor(search: Search, quality: Quality) -> None:
    if (short := search.floor - quality.mean) <= 0:
        return
    fixes = ["Lower it"]
    if search.start.speedups:
        fixes.append(f"tune without {', '.join(search.start.speedups)}")
    if search.measurements.has_dense:
        fixes.append("tune a wider format or the dense model")
    raise InputError(
        f"--min-psnr {search.floor:g} cannot be met: at best ({search.start}) these samples reach "
        f"{quality.mean:.2f} dB, which is {short:.2f} short. {', or '.join(fixes)}."
    )


def _table(
    search: Search, plan: Candidate, speedups: dict[Candidate, float], rejected: dict[Candidate, Quality]
) -> list[str]:
    """Every candidate that was tried, with its figures on the search's clips."""
    rows = []
    for candidate in sorted(search.tried, key=search.cost):
        quality = search.tried[candidate]
        fate = f"{speedups[candidate]:.2f} times as fast" if candidate in speedups else ""
        if candidate == plan:
            fate = "chosen"
        elif candidate in rejected:
            fate = f"only {rejected[candidate].mean:.1f} dB on unseen clips"
        elif not quality.holds(search.floor):
            fate = quality.shortfall(search.floor)
        row = {
            "candidate": str(candidate),
            "passes": f"{statistics.fmean(score.passes for score in quality.scores):.0f}",
            "PSNR, dB": f"{quality:.1f}",
            "clips": str(quality.count),
            "clip, s": f"{statistics.median(score.clip_seconds for score in quality.scores):.2f}",
        }
        rows.append(row | {"": fate})
    return as_table(rows, left=["candidate", ""])


def _notes(search: Search, plan: Candidate, rejected: dict[Candidate, Quality]) -> Iterator[str]:
    for name, price in search.prices.items():
        yield f"With {'native steps' if name == 'native' else name}, denoising takes {price:.2f} times as long here."
    if search.measurements.ran_out:
        yield "The search ran out of generations. A higher --max-generations may find a faster plan."
    others = {each: quality.mean for each, quality in (search.tried | rejected).items() if each != plan}
    if plan == search.start and others:
        closest = max(others, key=others.__getitem__)
        yield f"Nothing faster held {search.floor:g} dB with a margin."
        yield f"The closest was {closest}, at {others[closest]:.1f} dB."
    if policy := plan.own_policy:
        first = sum(2 * step < policy.num_steps for step in policy.a16_steps)
        plain = Cosmos3MixedPrecisionConfig(first, len(policy.a16_steps) - first)
        yield f"The nearest plain policy, for other engines: {json.dumps(write_policy(plain))}"
