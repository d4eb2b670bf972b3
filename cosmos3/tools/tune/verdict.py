"""From a search to a plan: its best candidates are timed, and the fastest is judged on clips that it did not see."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cosmos3.errors import InputError, warn
from cosmos3.request.schema import Request
from cosmos3.tools.tune.candidate import Candidate
from cosmos3.tools.tune.measurements import Measurements
from cosmos3.tools.tune.quality import MIN_TO_PASS, Quality, assess, split_clips
from cosmos3.tools.tune.rules import Rules
from cosmos3.tools.tune.search import MIN_GAIN, REPEATS, Search, in_turn, speedup

GENERATIONS_PER_CLIP = 16  # The limit, over the most clips that one candidate is run on.
FINALISTS = 3


@dataclass(frozen=True)
class Verdict:
    plan: Candidate
    quality: Quality  # On clips that the search did not see.
    speedups: dict[Candidate, float]  # Of the finalists' whole clips, over computing every step at A16.
    rejected: dict[Candidate, Quality]  # Faster ones, which those clips put below the floor.
    search: Search
    ran_out: bool  # Of generations.
    dense: tuple[float, Quality] | None = None  # The reference on the plan's steps, and its speed over the plan's.


def find_plan(
    measurements: Measurements, rules: Rules, requests: Sequence[Request], floor: float, precision_only: bool
) -> Verdict:
    count = measurements.limit // GENERATIONS_PER_CLIP
    seen, unseen = split_clips(requests, count)
    search = Search(measurements, rules, seen, floor, precision_only)
    # Judging takes the references, the winner, and either the runner-up or the start.
    with measurements.keeping(3 * count + (FINALISTS + 2) * REPEATS):
        search.run()
    start = search.start
    if search.tried[start].mean < floor:
        raise _unmet(floor, start, search.tried[start], measurements)

    speedups, finalists = _time_finalists(search)
    qualities: dict[Candidate, Quality] = {}
    with measurements.keeping(0 if measurements.is_reference(start, seen[0]) else count):
        for candidate in finalists:
            qualities[candidate] = assess(measurements, candidate, unseen, floor)
            if qualities[candidate].mean >= floor:
                break
    plan = next((candidate for candidate, quality in qualities.items() if quality.mean >= floor), start)
    with_references = unseen[: max((len(each.outcomes) for each in qualities.values()), default=count)]
    quality = qualities.pop(plan, None) or assess(measurements, start, with_references, floor)
    if quality.mean < floor:
        raise _unmet(floor, start, quality, measurements)
    if speedups[plan] * MIN_GAIN < 1:
        warn(f"The speed-ups that you set make a clip slower here: {', '.join(start.speedups)}. Tune without them.")

    verdict = Verdict(plan, quality, speedups, qualities, search, measurements.ran_out)
    if plan.policy and measurements.reference is not measurements.model:
        with measurements.keeping(0):
            verdict = replace(verdict, dense=_dense_rival(measurements, plan, unseen[: len(quality.outcomes)]))
    return verdict


def _time_finalists(search: Search) -> tuple[dict[Candidate, float], list[Candidate]]:
    """The speed-ups, and the candidates that are faster than the start, fastest first."""
    start, full, clips = search.start, Candidate.full(search.clips[0]), search.clips
    finalists = [candidate for candidate in search.passed if candidate != start][:FINALISTS]
    if not finalists and start == full:
        return {full: 1.0}, []
    timed = list(dict.fromkeys([full, start, *finalists]))
    times = in_turn(timed, lambda each, repeat: search.measurements.seconds(each, clips[repeat], repeat)[1])

    def rivals_ahead(candidate: Candidate) -> int:
        """Timing is noisy, so it overturns the order by cost only if it does so every time."""
        return sum(all(a < b for a, b in zip(times[rival], times[candidate], strict=True)) for rival in finalists)

    faster = [each for each in finalists if min(speedup(times[each], times[own]) for own in (full, start)) > MIN_GAIN]
    return {each: speedup(times[each], times[full]) for each in timed}, sorted(faster, key=rivals_ahead)


def _dense_rival(measurements: Measurements, plan: Candidate, clips: Sequence[Request]) -> tuple[float, Quality]:
    rival = replace(plan, policy=None, attention_8bit=False)
    times = in_turn([plan, rival], lambda each, n: measurements.seconds(each, clips[n], n, dense=each is rival)[1])
    outcomes = measurements.outcomes(rival, clips[:MIN_TO_PASS], dense=True)
    return speedup(times[rival], times[plan]), Quality(outcomes)


def _unmet(floor: float, start: Candidate, quality: Quality, measurements: Measurements) -> InputError:
    fixes = ["Lower it"]
    fixes += [f"tune without {', '.join(start.speedups)}"] if start.speedups else []
    fixes += ["tune a wider format or the dense model"] if measurements.reference is not measurements.model else []
    return InputError(
        f"--min-psnr {floor:g} cannot be met: at best ({start}) these samples reach {quality.mean:.2f} dB, "
        f"which is {floor - quality.mean:.2f} short. {', or '.join(fixes)}."
    )
