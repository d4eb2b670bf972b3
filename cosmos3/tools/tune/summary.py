"""What `tune` prints of a verdict."""

import json
import statistics
from collections.abc import Iterator

from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.quant.tuned import write_policy
from cosmos3.tools.tune.candidate import Candidate
from cosmos3.tools.tune.quality import Quality
from cosmos3.tools.tune.verdict import Verdict


def table(verdict: Verdict) -> Iterator[str]:
    """Every candidate that was tried, with its figures on the search's clips."""
    search = verdict.search
    width = max(len(str(each)) for each in ("candidate", *search.tried))
    yield f"{'candidate':<{width}}  passes  {'PSNR, dB':>13}  clips  clip, s"
    for candidate, quality in sorted(search.tried.items(), key=lambda item: search.cost(item[0])):
        passes = statistics.fmean(each.passes for each in quality.outcomes)
        seconds = statistics.median(each.seconds for each in quality.outcomes)
        figures = (
            f"{passes:6.0f}  {quality.mean:6.1f} +- {quality.error:3.1f}  {len(quality.outcomes):5}  {seconds:7.2f}"
        )
        yield f"{candidate!s:<{width}}  {figures}  {_fate(verdict, candidate, quality)}".rstrip()


def notes(verdict: Verdict) -> Iterator[str]:
    search, plan = verdict.search, verdict.plan
    for name, price in search.prices.items():
        yield f"With {'native steps' if name == 'native' else name}, denoising takes {price:.2f} times as long here."
    if verdict.ran_out:
        yield "The search ran out of generations. A higher --max-generations may find a faster plan."
    others = {each: quality for each, quality in (search.tried | verdict.rejected).items() if each != plan}
    if plan == search.start and others:
        closest = max(others, key=lambda each: others[each].mean)
        yield (
            f"Nothing faster held {search.floor:g} dB with a margin. "
            f"The closest was {closest}, at {others[closest].mean:.1f} dB."
        )
    if verdict.dense is not None:
        speed, quality = verdict.dense
        own = Quality(verdict.quality.outcomes[: len(quality.outcomes)]).mean
        advice = " If it fits your memory, tune that instead." if speed >= 1 and quality.mean >= own else ""
        yield (
            f"On the same steps the dense model is {speed:.2f} times as fast as this plan, "
            f"at {quality.mean:.1f} dB against {own:.1f} on {len(quality.outcomes)} clips.{advice}"
        )
    if policy := plan.own_policy:
        first = sum(2 * step < policy.num_steps for step in policy.a16_steps)
        plain = Cosmos3MixedPrecisionConfig(first, len(policy.a16_steps) - first)
        yield f"The nearest plain policy, for other engines: {json.dumps(write_policy(plain))}"


def conclusion(verdict: Verdict) -> str:
    quality = verdict.quality
    return (
        f"{verdict.speedups[verdict.plan]:.2f} times as fast as computing every step"
        f"{' at A16' if verdict.plan.policy else ''}, at a mean of {quality.mean:.1f} dB and a worst of "
        f"{quality.worst:.1f} dB on {len(quality.outcomes)} clips that the search did not see."
    )


def _fate(verdict: Verdict, candidate: Candidate, quality: Quality) -> str:
    if candidate == verdict.plan:
        return "chosen"
    if candidate in verdict.rejected:
        return f"only {verdict.rejected[candidate].mean:.1f} dB on unseen clips"
    if not quality.holds(verdict.search.floor):
        return "below the floor" if quality.mean < verdict.search.floor else "within the margin"
    return f"{verdict.speedups[candidate]:.2f} times as fast" if candidate in verdict.speedups else ""
