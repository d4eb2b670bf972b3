"""An evaluation's results: rates with intervals, which differences are clear, and how well they match real rates."""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from cosmos3.tools.evaluate.episodes import FORMAT_VERSION, PolicyTrial
from cosmos3.tools.page import as_table, template

RESULTS, PAGE = "evaluation.json", "evaluation.html"
CHANCE = 0.05  # That an interval misses, or that equal policies seem to differ.
Results = dict[str, Any]


def summarise(trials: Sequence[PolicyTrial], real: Mapping[str, float], model: str, output: Path) -> Results:
    """An episode that ended in an error counts neither way."""
    episodes = [_episode(trial, output) for trial in trials]
    verdicts: dict[str, dict[str, bool]] = {trial.name: {} for trial in trials}  # By policy and scene.
    errors: dict[str, list[dict[str, Any]]] = {}
    for episode in episodes:
        if episode["error"]:
            errors.setdefault(episode["policy"], []).append(episode)
        else:
            verdicts[episode["policy"]][episode["scene"]] = episode["is_success"]
    rows: Results = {name: _rate(list(own.values())) | {"real": real.get(name)} for name, own in verdicts.items()}
    ranked = sorted(rows, key=lambda name: (rows[name]["rate"] is None, -(rows[name]["rate"] or 0)))
    pairs = [_compare(first, second, verdicts) for first, second in combinations(ranked, 2)]
    for name, row in rows.items():
        row["clearly_beats"] = [pair["loser"] for pair in pairs if pair["winner"] == name and pair["p"] < CHANCE]
    both = [(real[name], row["rate"]) for name, row in rows.items() if name in real and row["episodes"]]
    return {
        "format_version": FORMAT_VERSION,
        "model": model,
        "policies": {name: rows[name] for name in ranked},
        "pairs": pairs,
        "agreement": agreement(both) if len(both) > 1 else None,
        "problems": [
            f"{len(failed)} episode(s) of {name} ended in an error, and are left out of its rate. Run again to retry "
            f"them. In {failed[0]['scene']}, {failed[0]['error']}"
            for name, failed in errors.items()
        ],
        "episodes": episodes,
    }


def wilson_interval(successes: int, count: int) -> list[float]:
    z = statistics.NormalDist().inv_cdf(1 - CHANCE / 2)
    centre = successes + z**2 / 2
    spread = z * math.sqrt(successes * (count - successes) / count + z**2 / 4)
    return [max((centre - spread) / (count + z**2), 0), min((centre + spread) / (count + z**2), 1)]


def sign_test(wins: int, losses: int) -> float:
    """McNemar's exact test: how likely a fair coin is to fall at least so unevenly."""
    tail = sum(math.comb(wins + losses, fewer) for fewer in range(min(wins, losses) + 1))
    return min(2 * tail / 2 ** (wins + losses), 1)


def agreement(rates: Sequence[tuple[float, float]]) -> dict[str, float | None]:
    """Of each policy's real and simulated rate. MMRV is SimplerEnv's mean maximum rank violation (Li et al., 2024)."""
    violations = [
        max(abs(real - other_real) * ((real > other_real) != (simulated > other)) for other_real, other in rates)
        for real, simulated in rates
    ]
    columns = list(zip(*rates, strict=True))
    has_spread = all(len(set(column)) > 1 for column in columns)
    return {"pearson": statistics.correlation(*columns) if has_spread else None, "mmrv": statistics.fmean(violations)}


def as_text(results: Results) -> str:
    rows = []
    for name, row in results["policies"].items():
        cells = {"policy": name, "successes": f"{row['successes']} of {row['episodes']}", "rate": _percent(row["rate"])}
        cells["95% interval"] = " to ".join(map(_percent, row["interval"])) or "-"
        rows.append(cells | ({"real": _percent(row["real"])} if results["agreement"] else {}))
    return "\n".join([*as_table(rows, left=["policy"]), "", *_findings(results)])


def as_page(results: Results) -> str:
    return template("evaluate/report.html", percent=_percent).render(**results, findings=_findings(results))


def _episode(trial: PolicyTrial, output: Path) -> dict[str, Any]:
    request = trial.scene.request
    return {
        "policy": trial.name,
        "scene": request.name,
        "prompt": request.prompt,
        "seed": request.seed,
        "is_success": None if trial.error else trial.outcome["is_success"],
        "score": trial.outcome.get("score"),
        "clip": trial.clip.relative_to(output).as_posix() if trial.outcome else None,
        "error": trial.error,
    }


def _rate(verdicts: Sequence[bool]) -> dict[str, Any]:
    successes, count = sum(verdicts), len(verdicts)
    return {
        "successes": successes,
        "episodes": count,
        "rate": successes / count if count else None,
        "interval": wilson_interval(successes, count) if count else [],
    }


def _compare(first: str, second: str, verdicts: Mapping[str, Mapping[str, bool]]) -> dict[str, Any]:
    """Scene by scene, as some are hard for every policy."""
    leads = [own - verdicts[second][scene] for scene, own in verdicts[first].items() if scene in verdicts[second]]
    wins, losses = leads.count(1), leads.count(-1)
    if wins < losses:
        return _compare(second, first, verdicts)
    return {"winner": first, "loser": second, "wins": wins, "losses": losses, "p": sign_test(wins, losses)}


def _findings(results: Results) -> list[str]:
    lines = []
    for name, row in results["policies"].items():
        if row["clearly_beats"]:
            lines.append(f"{name} is clearly better than {', '.join(row['clearly_beats'])}.")
    for pair in results["pairs"]:
        if pair["p"] >= CHANCE:
            lines.append(f"{pair['winner']} and {pair['loser']} do not differ clearly in these scenes.")
    if match := results["agreement"]:
        correlation = "undefined" if match["pearson"] is None else f"{match['pearson']:.2f}"
        lines.append(f"Against the real rates, Pearson's r is {correlation} and MMRV is {match['mmrv']:.3f}.")
    return lines


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
