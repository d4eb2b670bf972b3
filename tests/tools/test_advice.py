"""Planning and pricing for a card that is not here, and the machines that we cannot run on."""

import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import decode

from cosmos3 import Cosmos3Pipeline, InputError
from cosmos3.checkpoint import source
from cosmos3.quant.cards import CARDS, card_named, nearest_card
from cosmos3.quant.formats import Format
from cosmos3.runtime.placement import Placement
from cosmos3.tools.doctor.published import NANO, WAN_VAE, write_configs


@pytest.fixture
def no_hub(monkeypatch):
    monkeypatch.setattr(source, "_download", lambda name, *_: pytest.fail(f"{name} was looked up."))


def rows_of(out):
    rows = (re.split(r"\s{2,}", line.replace("*", " ").strip()) for line in out.splitlines())
    return [row for row in rows if len(row) >= 7 and re.fullmatch(r"W\d+A\d+", row[1])]


@pytest.mark.parametrize(("gpu", "gigabytes"), [("rtx3060", 12), ("rtx4090", 24), ("h100", 80)])
def test_the_recommended_command_fits_the_card(cli, tmp_path, no_hub, gpu, gigabytes):
    done = cli("doctor", "--model", "nvidia/Cosmos3-Nano", "--gpu", gpu, "--prompt", 'It\'s $5; a "cat".', "--seed", 3)
    assert done.code == 0 and "projections" in done.out
    assert {row[0] for row in rows_of(done.out)} == {"BF16", "FP8", "INT8", "NVFP4"}
    program, *words = shlex.split(done.out.splitlines()[-1])
    at = words.index("--model") + 1
    write_configs(tmp_path / "nano", NANO, Format.FP8 if words[at].endswith("FP8") else Format.DENSE, WAN_VAE)
    words[at] = tmp_path / "nano"
    [record] = cli(*words, "--dry-run", "--device", gpu).lines
    assert (program, record["prompt"], record["seed"]) == ("cosmos3", 'It\'s $5; a "cat".', 3)
    assert (record["height"], record["num_frames"], record["pass_budget"]) == (720, 189, 0.4)
    assert record["peak_bytes"] < gigabytes * 2**30


def test_each_format_shows_the_precision_that_the_card_has(cli, no_hub):
    out = cli("doctor", "--model", "nvidia/Cosmos3-Edge", "--gpu", "RTX 3090", "--num-frames", 1, "--steps", 8).out
    assert {row[0]: row[1] for row in rows_of(out)} == {
        "BF16": "W16A16",
        "FP8": "W8A16",
        "INT8": "W8A8",
        "NVFP4": "W4A16",
    }
    assert "--pass-budget" not in out and "--sparse-attention" not in out


@pytest.mark.parametrize(("gpu", "middle", "rounding"), [("a100", "W8A16", "separate"), ("rtx4090", "W8A8", "paired")])
def test_a_dry_run_shows_what_the_named_card_would_run(cli, gpu, middle, rounding):
    done = cli("generate", "--prompt", "A ball.", "--dry-run", "--device", gpu)
    [record] = done.lines
    assert (record["precision_trace"][17], record["guidance_rounding"]) == (middle, rounding)
    assert ("A100 has no FP8 matmul" in done.err) == (gpu == "a100")


def test_a_named_card_cannot_run_and_an_unknown_one_lists_the_others(cli):
    with pytest.raises(InputError, match="only a dry run"):
        Cosmos3Pipeline.from_pretrained(device="rtx4090")
    done = cli("doctor", "--gpu", "rtx9999")
    assert done.code == 2 and "--gpu is 'rtx9999'" in done.err and "dgxspark" in done.err


@pytest.mark.parametrize(
    ("reported", "key"),
    [
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 NVL", "h100nvl"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA GB10", "dgxspark"),
        ("Tesla T4", None),
    ],
)
def test_a_present_gpu_is_told_by_its_name(reported, key):
    assert nearest_card(reported) == CARDS.get(key)


def test_cards_are_named_as_people_write_them():
    assert {card_named(name, "--gpu") for name in ("RTX 4090", "rtx-4090", "GeForce RTX_4090")} == {CARDS["rtx4090"]}


@pytest.mark.parametrize(("is_integrated", "gigabytes"), [(True, 101), (False, 21)])
def test_shared_memory_counts_cached_files_as_free(monkeypatch, is_integrated, gigabytes):
    monkeypatch.setattr(Placement, "is_present", True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=is_integrated))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (20 * 10**9, 128 * 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * 10**9))
    assert Placement.choose("cuda").budget() == gigabytes * 10**9


def test_a_clip_is_made_without_the_modules_that_windows_lacks(tmp_path):
    script = """
import sys
import psutil  # Its half for Linux needs them, and its half for Windows does not.
sys.modules.update(fcntl=None, resource=None)
from cosmos3 import *
import cosmos3.tools.bench
from cosmos3.cli import main
sys.exit(main(["generate", "--prompt", "A red ball.", "--steps", "2", "-o", "clip.mp4"]))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert len(decode(tmp_path / "clip.mp4")) == 17
