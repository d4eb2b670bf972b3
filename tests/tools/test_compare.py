import json
import shlex
from collections import defaultdict
from html.parser import HTMLParser

import numpy as np
import oracle
import pytest
from helpers import SMALL_FLAGS, policy
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from cosmos3.tools import experiment, metrics
from cosmos3.tools.compare import judge, report
from cosmos3.tools.compare.report import as_text

HOSTILE = '<script>alert(1)</script><img src=x onerror="alert(2)"> & café'
NO_CLIPS = defaultdict(str)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@settings(max_examples=10)
@given(st.integers(0, 2**32 - 1), st.integers(1, 60))
def test_psnr_and_ssim_match_scikit_image(seed, noise):
    clip = np.stack(oracle.frames(2, 16, 24))
    noisy = (clip + np.random.default_rng(seed).normal(0, noise, clip.shape)).clip(0, 255).astype(np.uint8)
    assert metrics.psnr(noisy, clip) == pytest.approx(peak_signal_noise_ratio(clip, noisy), abs=1e-4)
    expected = np.mean([structural_similarity(a, b, channel_axis=-1) for a, b in zip(noisy, clip, strict=True)])
    assert metrics.ssim(noisy, clip) == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.tuples(st.floats(0, 100), st.floats(0, 100)), min_size=2))
def test_a_difference_is_clear_at_two_standard_errors(pairs):
    ours, theirs = (metrics.Estimate(values) for values in zip(*pairs, strict=True))

    def sem(values):
        return np.std(values, ddof=1) / len(values) ** 0.5

    assert ours.error == pytest.approx(sem(ours.values), abs=1e-9)
    edge = np.mean(ours.values) - 2 * sem(ours.values)
    assert ours.holds(edge - 1e-6) and not ours.holds(edge + 1e-6)
    lead = np.subtract(ours.values, theirs.values)
    if abs(margin := lead.mean() - 2 * sem(lead)) > 1e-6:
        assert ours.exceeds(theirs) == (margin > 0)


def test_flicker_sees_a_changing_error_but_not_a_steady_one():
    clip = np.full((4, 8, 8, 3), 100, np.uint8)
    assert metrics.flicker(clip + 9, clip) == 0
    assert metrics.flicker(clip + np.uint8([0, 9, 0, 9]).reshape(4, 1, 1, 1), clip) == 9


def test_the_page_and_the_figures(checkpoints, cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("cosmos3_mixed_precision: {first_steps: 5, last_steps: 0}")
    policies = ("native", "3/3", "a16", "mine.yaml", "0/0+sea=5+attention8")
    finished = cli(
        "compare",
        "--model",
        checkpoints() / "nvfp4",
        "--prompt",
        HOSTILE,
        *SMALL_FLAGS,
        "--json",
        "--policy",
        *policies,
    )
    (figures,) = finished.lines
    summary, runs = figures["summary"], figures["samples"][0]["policies"]
    assert summary["native"]["psnr"]["mean"] < summary["3/3"]["psnr"]["mean"] < summary["a16"]["psnr"]["mean"] == 100
    assert [error > 0 for error in runs["mine.yaml"]["error_by_step"]] == [False] * 5 + [True] * 3
    assert "cached" in runs[policies[-1]]["precision_trace"]

    page = Page((tmp_path / "compare.html").read_text())
    tags = [tag for tag, _ in page.tags]
    assert HOSTILE in page.text
    assert (tags.count("video"), tags.count("polyline"), tags.count("script"), tags.count("img")) == (6, 4 + 3, 1, 0)
    (native,) = figures["native_steps"].values()
    assert native["text"] in page.text and native["text"] in as_text(figures).replace("\n", " ")
    assert "Too few samples to pick" in page.text and "±" not in page.text and figures["verdict"]["pick"] is None
    assert all(attributes["src"].startswith("data:") for _, attributes in page.tags if "src" in attributes)
    assert "--overwrite" in cli("compare", "--model", checkpoints() / "nvfp4", "--prompt", "a").err


def test_actions_against_a_dense_reference(checkpoints, cli, tmp_path):
    oracle.frames(1, 32, 32)[0].save(tmp_path / "view.png")
    sample = {
        "mode": "policy",
        "domain_name": "pusht",
        "vision_path": "view.png",
        "action_chunk_size": 4,
        "num_steps": 8,
    }
    (tmp_path / "push.json").write_text(json.dumps(sample))
    root = checkpoints()
    (figures,) = cli(
        "compare", "--model", root / "fp8", "--reference", root / "dense", "-i", "push.json", "--json"
    ).lines
    assert list(figures["summary"]) == ["native", "3/3", "a16"]
    assert all(0 < row["action_error"]["mean"] < 0.1 for row in figures["summary"].values())
    assert f"{figures['summary']['a16']['action_error']['mean']:.2e}" in as_text(figures)


def test_steps_budgets_plans_and_checkpoints_share_one_reference(checkpoints, cli, editable, tmp_path, monkeypatch):
    (tmp_path / "my+plan.yaml").write_text("{num_inference_steps: 6, pass_budget: 0.5, guidance_scale: 3}")
    editable("fp8").rename("fp8+mine")
    made, run = [], experiment.Models.run
    monkeypatch.setattr(experiment.Models, "run", lambda *args: made.append(run(*args)) or made[-1])
    common = ("--model", checkpoints() / "dense", "--prompt", "a", *SMALL_FLAGS, "--guidance=3", "--num-frames=1")
    common = [flag for flag in common if flag != "--set=num_frames=5"]
    specs = ["steps=4", "budget=0.5", "my+plan.yaml", "model=fp8+mine+1/0+steps=3"]
    (figures,) = cli("compare", *common, "--set=num_outputs=2", "--seed=7", "--policy", *specs, "--json").lines
    assert len(made) == 2 * 5
    rows, reference = figures["summary"], figures["reference_summary"]
    assert [row["passes"]["mean"] for row in (reference, *rows.values())] == [16, 8, 8, 6, 6]
    for name, row in rows.items():
        runs = {sample["name"]: sample["policies"][name] for sample in figures["samples"]}
        assert row["worst"]["psnr"] == runs[row["worst"]["sample"]]["psnr"] == min(run["psnr"] for run in runs.values())
        assert row["speedup"] == pytest.approx(reference["clip_seconds"]["mean"] / row["clip_seconds"]["mean"])
        assert row["seconds"]["mean"] < row["clip_seconds"]["mean"]
        assert len(row["error_by_step"]) == (8 if name == "budget=0.5" else 0)

    # The flags that the page offers make the clip that it judged.
    common.remove("--set=num_inference_steps=8")
    for name, trial in zip(specs[2:], made[3:5], strict=True):
        flags = shlex.split(rows[name]["flags"])
        assert cli("generate", *common, *flags, "--seed=7", "-o", path := f"{len(name)}.png").code == 0
        assert np.array_equal(Image.open(path), trial.frames[0])


@pytest.mark.parametrize(
    ("variant", "more", "default"),
    [
        ("fp8", ("--policy", "native", "3/3"), "3/3"),
        ("fp8", ("--additional-config", json.dumps(policy(1, 0)), "--reference", "dense"), "checkpoint"),
        ("dense", ("--policy", "steps=1"), "reference"),
        ("dense", ("--set", "sea_cache=5"), "checkpoint"),
    ],
)
def test_the_default_row_is_marked_and_the_reference_has_flags_too(checkpoints, cli, tmp_path, variant, more, default):
    more = [checkpoints() / word if word == "dense" else word for word in more]
    common = ("--model", checkpoints() / variant, "--prompt", "a", *SMALL_FLAGS[1:], "--num-frames=1")
    (figures,) = cli("compare", *common, *more, "--json").lines
    rows = {"reference": figures["reference_summary"]} | figures["summary"]
    assert [name for name, row in rows.items() if row["is_default"]] == [default]
    assert f"{default} (default)" in as_text(figures)
    assert Page((tmp_path / "compare.html").read_text()).text.count("the default") == 1

    (record,) = cli("generate", *common, *shlex.split(rows["reference"]["flags"]), "--dry-run").lines
    assert record["precision_trace"] == figures["samples"][0]["reference"]["precision_trace"]
    figures["verdict"]["pick"] = "reference"
    advice = "The pick runs by default." if default == "reference" else f"add: {rows['reference']['flags']}"
    assert advice in as_text(figures)
    assert (rows["reference"]["flags"] or "It runs by default.") in Page(report.as_page(figures, [NO_CLIPS], "")).text


def test_both_roundings_stand_side_by_side(checkpoints, cli):
    command = ("compare", "--model", checkpoints() / "fp8", "--prompt", "a", *SMALL_FLAGS, "--json")
    rows = cli(*command, "--policy", "paired", "separate").lines[0]["summary"]
    assert rows["paired"]["error_by_step"][3] < rows["separate"]["error_by_step"][3]  # The first native step.
    assert [row["is_default"] for row in rows.values()] == [True, False]
    assert rows["separate"]["flags"] == "--set guidance_rounding=separate"


def test_a_dense_model_needs_no_policy(checkpoints, cli):
    command = ("compare", "--model", checkpoints() / "dense", "--prompt", "a", *SMALL_FLAGS[:3], "--overwrite")
    for steps, rows in ((5, ["budget=0.6", "steps=3", "budget=0.4", "steps=2"]), (2, ["steps=1"]), (1, ["checkpoint"])):
        header, *lines = cli(*command, "--steps", steps).out.split("\n\n")[0].splitlines()
        assert [line.split()[0] for line in lines] == ["reference", *rows]
        assert "speed-up" in header and "+-" not in "".join(lines)


def test_a_trial_times_the_whole_clip_but_not_its_warm_up(checkpoints, cli, monkeypatch):
    """On a clock that only these calls move. The first of each, and the first pass of each kind, is slow."""
    clock, seen = [0], set()

    def charge(owner, name, cost, kind=lambda *_: None):
        function = getattr(owner, name)

        def charged(*args):
            clock[0] += cost if (name, kind(*args)) in seen else 1e6
            seen.add((name, kind(*args)))
            return function(*args)

        monkeypatch.setattr(owner, name, charged)

    charge(experiment.loop, "prepare", 100)
    charge(experiment.loop, "velocities", 1, lambda _model, _states, plan: plan.precision)
    charge(experiment, "decoded", 1000)
    monkeypatch.setattr(experiment, "now", lambda _: clock[0])
    command = ("compare", "--model", checkpoints() / "fp8", "--prompt", "a", *SMALL_FLAGS, "--json")
    (figures,) = cli(*command, "--policy", "3/3", "budget=0.5").lines
    rows = (figures["reference_summary"], *figures["summary"].values())
    assert [(row["seconds"]["mean"], row["clip_seconds"]["mean"]) for row in rows] == [(8, 1108), (8, 1108), (4, 1104)]


def verdict(mode="text2video", count=6, **rows):
    """Each row is its seconds and its PSNRs, which repeat over the samples. The reference takes 10 s."""
    runs = {
        name: [{"clip_seconds": s[index % len(s)], "psnr": p[index % len(p)]} for index in range(count)]
        for name, (s, p) in rows.items()
    }
    return judge({"reference": [{"clip_seconds": 10}] * count} | runs, 30, [mode])


def test_the_pick_is_the_fastest_that_surely_holds_the_floor():
    rows = {"poor": ([1], [20, 22]), "unsure": ([2], [25, 37]), "good": ([4], [33, 35]), "fine": ([6], [40, 44])}
    found = verdict(**rows, worse=([5], [31, 32]))
    assert (found["pick"], found["beaten_by"]) == ("good", {"worse": "good"})
    assert "2.50x as fast as the reference, at 34.0 dB on average and 33.0 dB on its worst" in found["text"]
    assert "below the floor" in found["notes"][0] and "so few samples" in found["notes"][1]
    assert verdict(count=600, **rows)["pick"] == "unsure"
    assert verdict(count=4, **rows)["pick"] is verdict("inverse_dynamics", **rows)["pick"] is None


def test_noise_in_the_times_buys_no_loss_of_quality():
    assert verdict(lucky=([3, 4.8], [33]), steady=([4], [40]))["pick"] == "steady"
    found = verdict(lucky=([8, 11.5], [33]), slow=([12], [50]))
    assert (found["pick"], found["beaten_by"]["slow"]) == ("reference", "reference")


@given(st.lists(st.tuples(st.floats(1e-4, 1e4), st.floats(0, 100), st.floats(0, 1)), min_size=1), st.floats(0, 100))
def test_every_point_lies_inside_the_plot(levels, floor):
    rows = {
        str(index): {"clip_seconds": {"mean": seconds}, "psnr": {"mean": psnr}, "worst": {"psnr": psnr * share}}
        for index, (seconds, psnr, share) in enumerate(levels)
    }
    plot = report.quality_by_time(rows, floor)
    assert all(0 <= x <= 100 and 0 <= y <= worst <= 100 for x, y, worst in plot["points"].values())
    assert 0 <= plot["floor"] <= 100 and len(plot["x_ticks"]) <= 8 and len(plot["y_ticks"]) <= 9


def test_bad_comparisons(checkpoints, cli, editable, tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "Model", None)  # Each is refused before any weights load.
    (tmp_path / "guided.yaml").write_text("guidance_scale: 1.5")
    (editable() / "cosmos3_defaults.json").write_text('{"format_version": 1, "defaults": {"num_frames": 9}}')
    command = ("compare", "--model", checkpoints() / "fp8", "--prompt", "a", "--height=32", "--width=32")
    for more, words in (
        (("--policy", "fast"), "'fast' is no policy"),
        (("--policy", "cache=0.2"), "'cache=0.2' is no policy"),
        (("--reference", checkpoints() / "nvfp4"), "is quantized"),
        (("--reference", checkpoints("b") / "dense"), "another architecture"),
        (("--policy", "steps=0"), "--policy steps=0: num_inference_steps"),
        (("--policy", "budget=0.01"), "--policy budget=0.01: pass_budget"),
        (("--policy", "guided.yaml"), "guidance_scale would differ"),
        (("--policy", "model="), "give one checkpoint"),
        (("--policy", "model=nowhere"), "no such folder"),
        (("--policy", tmp_path / "checkpoint"), "write model="),
        (("--policy", "model=./checkpoint"), "in num_frames"),
        (("--policy", "model=tiny-world@fp8"), "another architecture"),
        (("--policy", f"model={checkpoints() / 'dense'}+3/3"), "is dense"),
        (("--min-psnr", "nan"), "Give a number of dB"),
        (("-o", "page.txt"), "must end in .html"),
    ):
        finished = cli(*command, *more)
        assert finished.code == 2 and words in finished.err
