"""From samples to a plan: a search's best candidates are timed, and the fastest is judged on clips it did not see."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from cosmos3.errors import InputError, warn
from cosmos3.media.atomic import write_text
from cosmos3.pipelines.modes.action import first_window
from cosmos3.quant.tuned import Policy, TunedPolicy
from cosmos3.request.files import SAMPLER_FIELDS, overridden_parts
from cosmos3.request.schema import SPEEDUP_FIELDS, Request
from cosmos3.request.sources import ConfigSource, parse_source
from cosmos3.tools.experiment import Experiment
from cosmos3.tools.metrics import Estimate, is_faster
from cosmos3.tools.sensitivity import Ranking, has_native_matmul
from cosmos3.tools.tune.candidates import Candidate, as_tuned
from cosmos3.tools.tune.measurements import MIN_TO_PASS, Measurements, Quality
from cosmos3.tools.tune.search import MIN_GAIN, REPEATS, Search, in_turn, speedup

GENERATIONS_PER_CLIP = 16  # The limit, over the most clips that one candidate is run on.
FINALISTS = 3


@dataclass
class Tuning:
    """How a plan was found."""

    search: Search
    plan: Candidate
    quality: Quality  # On clips that the search did not see.
    speedups: dict[Candidate, float]  # Of the finalists' whole clips, over computing every step at A16.
    rejected: dict[Candidate, Quality]  # Faster ones, which those clips put below the floor.
    ran_out: bool  # Of generations.
    dense: tuple[float, Quality] | None = None  # The reference's speed-up over the plan, on its steps.

    @property
    def conclusion(self) -> str:
        return (
            f"{self.speedups[self.plan]:.2f} times as fast as computing every step"
            f"{' at A16' if self.plan.policy else ''}, at a mean of {self.quality.mean:.1f} dB and a worst of "
            f"{self.quality.lowest:.1f} dB on {self.quality.count} clips that the search did not see."
        )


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


class Policies(NamedTuple):
    """The best tuned policy and the best first/last one, at one count of A16 steps."""

    tuned: TunedPolicy
    plain: Policy
    psnr: dict[str, float]  # The mean of "tuned", "plain" and "a16".


def find_policies(experiment: Experiment, measurements: Measurements, count: int) -> Policies:
    clips = [first_window(request) for request in experiment.requests]
    shares = [measurements.sensitivity(clip) for clip in clips]
    ranking = Ranking.of(measurements.model.config, shares)
    tuned, plain = ranking.policy(count, ranking.pins()[-1]), ranking.plain(count)
    psnr = {"a16": Estimate(float(each["psnr"]) for each in shares).mean}
    for name, policy in (("tuned", tuned), ("plain", as_tuned(plain, tuned.num_steps))):
        candidate = replace(Candidate.given(clips[0]), policy=policy)
        psnr[name] = Quality(measurements.scores(candidate, clips)).mean
    return Policies(tuned, plain, psnr)


def find_plan(experiment: Experiment, measurements: Measurements, floor: float, precision_only: bool) -> Tuning:
    count = measurements.limit // GENERATIONS_PER_CLIP
    seen, unseen = _split_clips([first_window(request) for request in experiment.requests], count)
    search = Search(measurements, experiment, seen, floor, precision_only)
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

    tuning = Tuning(search, plan, quality, speedups, qualities, measurements.ran_out)
    if plan.policy and measurements.has_dense:
        with measurements.keeping(0):
            tuning.dense = _dense_rival(measurements, plan, unseen[: quality.count])
    return tuning


def write_plan(path: Path, experiment: Experiment, tuning: Tuning) -> None:
    given = experiment.overrides.config.fields | experiment.overrides.flags.fields
    fields = {name: given[name] for name in SAMPLER_FIELDS if name in given} | tuning.plan.to_fields()
    comment = f"# From `cosmos3 tune`, for {experiment.placement.device.type}:\n# {tuning.conclusion}\n"
    write_config(path, fields, comment)
    plan = parse_source(fields, str(path))
    warnings: dict[str, str] = {}
    for sample in experiment.samples:
        warnings = overridden_parts(plan, sample.config, ConfigSource("no flags")) | warnings
    for warning in warnings.values():
        warn(warning)


def write_config(path: Path, fields: dict[str, Any], comment: str = "") -> None:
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
    times = in_turn(
        [full, start, *finalists], lambda each, n: search.measurements.timed(each, clips[n], n).clip_seconds
    )
    faster = [each for each in finalists if min(speedup(times[each], times[own]) for own in (full, start)) > MIN_GAIN]
    # Timing is noisy, so it overturns the order by cost only where the difference is clear.
    faster.sort(key=lambda each: sum(is_faster(times[rival], times[each]) for rival in finalists))
    return {each: speedup(own, times[full]) for each, own in times.items()}, faster


def _dense_rival(measurements: Measurements, plan: Candidate, clips: Sequence[Request]) -> tuple[float, Quality]:
    rival = replace(plan, policy=None, attention_8bit=False)
    times = in_turn([plan, rival], lambda each, n: measurements.timed(each, clips[n], n, each is rival).clip_seconds)
    scores = measurements.scores(rival, clips[:MIN_TO_PASS], dense=True)
    return speedup(times[rival], times[plan]), Quality(scores)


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
