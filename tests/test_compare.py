import json
from html.parser import HTMLParser

import numpy as np
import oracle
import pytest
from helpers import SMALL_FLAGS
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from cosmos3.tools import metrics

HOSTILE = '<script>alert(1)</script><img src=x onerror="alert(2)"> & café'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@given(st.integers(0, 2**32 - 1), st.integers(1, 60))
def test_psnr_and_ssim_match_scikit_image(seed, noise):
    clip = np.stack(oracle.frames(2, 16, 24))
    noisy = (clip + np.random.default_rng(seed).normal(0, noise, clip.shape)).clip(0, 255).astype(np.uint8)
    assert metrics.psnr(noisy, clip) == pytest.approx(peak_signal_noise_ratio(clip, noisy), abs=1e-4)
    expected = np.mean([structural_similarity(a, b, channel_axis=-1) for a, b in zip(noisy, clip, strict=True)])
    assert metrics.ssim(noisy, clip) == pytest.approx(expected, abs=1e-6)


def test_flicker_sees_a_changing_error_but_not_a_steady_one():
    clip = np.full((4, 8, 8, 3), 100, np.uint8)
    assert metrics.flicker(clip + 9, clip) == 0
    assert metrics.flicker(clip + np.uint8([0, 9, 0, 9]).reshape(4, 1, 1, 1), clip) == 9


def test_the_page_and_the_figures(checkpoints, cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("cosmos3_mixed_precision: {first_steps: 5, last_steps: 0}")
    policies = ("native", "3/3", "a16", "mine.yaml", "0/0+cache=5+attention8")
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
    assert (tags.count("video"), tags.count("polyline"), tags.count("script"), tags.count("img")) == (6, 5, 0, 0)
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


def test_bad_comparisons(checkpoints, cli):
    command = ("compare", "--model", checkpoints() / "fp8", "--prompt", "a")
    for more, words in (
        (("--policy", "fast"), "'fast' is no policy"),
        (("--reference", checkpoints() / "nvfp4"), "is quantized"),
        (("--reference", checkpoints("b") / "dense"), "another architecture"),
        (("-o", "page.txt"), "must end in .html"),
    ):
        finished = cli(*command, *more)
        assert (finished.code, words in finished.err) == (2, True)
