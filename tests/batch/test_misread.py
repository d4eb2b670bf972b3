"""Telling the input files whose earlier results were wrong from those whose results stand."""

import json
from types import SimpleNamespace

import pytest
import torch
from footage import ffmpeg, save_video
from PIL import Image
from safetensors.torch import save_file

from cosmos3.batch.misread import misread
from cosmos3.request.pictures import picture_kind
from tests.media.test_media import QUARTERS
from tests.media.test_media_kinds import ADOBE_RGB, animation, tone


def verdict(field, path, **fields):
    return misread(SimpleNamespace(media_paths={field: str(path)}, **{field: str(path)}, **fields)) or ""


def test_pictures_and_videos(tmp_path):
    Image.fromarray(QUARTERS).save(path := tmp_path / "a.jpg")
    plain = save_video(tmp_path / "a.mp4", [QUARTERS])
    assert not any(verdict("vision_path", file) for file in (path, plain, "http://127.0.0.1/a.png"))
    Image.fromarray(QUARTERS).save(path, icc_profile=ADOBE_RGB)
    assert verdict("vision_path", path) == "it ignores the colour profile of a.jpg"
    ffmpeg("-display_hflip", "-i", plain, "-c", "copy", path := tmp_path / "b.mp4")
    assert "mirroring" in verdict("depth.control_path", path)
    path = save_video(tmp_path / "a.mov", [QUARTERS], "-c:v", "qtrle", "-pix_fmt", "argb")
    assert "transparency" in verdict("vision_path", path)
    path = save_video(tmp_path / "c.mp4", [QUARTERS], "-vf", "setparams=color_primaries=smpte432")
    assert "gamut" in verdict("vision_path", path)


def test_sounds(tmp_path):
    assert not verdict("sound_path", tone(tmp_path / "a.wav", "stereo", 2))
    assert "downmix" in verdict("sound_path", tone(tmp_path / "b.wav", "5.1", 6))


@pytest.mark.parametrize(("header", "wrong"), [(None, False), ({"alpha": "4.0"}, False), ({"lora_alpha": "16"}, True)])
def test_adapters(tmp_path, header, wrong):
    save_file({"proj_in.lora_A.weight": torch.ones(4, 8)}, tmp_path / "adapter_model.safetensors", header)
    assert bool(verdict("lora_path", tmp_path)) == wrong


@pytest.mark.parametrize(
    ("mode", "top", "wrong"), [("forward_dynamics", 0, 1), ("forward_dynamics", 1, 0), ("policy", 0, 0)]
)
def test_statistics(tmp_path, mode, top, wrong):
    (path := tmp_path / "a.json").write_text(json.dumps({"q01": [0, 0], "q99": [1, top]}))
    fields = dict(action_state=None, raw_action_dim=2, action_normalization="quantile", domain_name="pusht")
    assert bool(verdict("action_stats_path", path, mode=mode, **fields)) == wrong


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.avif", "a.gif"])
def test_a_still_is_told_from_an_animation_by_its_content(tmp_path, name):
    assert [picture_kind(animation(tmp_path / name, count)) for count in (1, 3)] == ["image", "video"]
