"""A preset names whose defaults apply, behind any entry point."""

import io

import numpy as np
import pytest
from engine_rig import picture, png, serving
from helpers import decode
from PIL import Image

from cosmos3.pipelines.resolve import resolve
from cosmos3.request.pending import DEFAULT_PRESETS
from cosmos3.request.profile import ModelProfile
from cosmos3.request.sources import parse_source

NANO = ModelProfile("nano", negative_prompt="ugly", action_dim=64, action_domains=32)
CLIP = {"prompt": "A cube.", "seed": 7, "num_frames": 5, "height": 32, "width": 32, "num_inference_steps": 3}


def test_python_the_command_line_and_http_make_the_same_frames(checkpoints, load, cli, tmp_path):
    path = checkpoints() / "dense"
    (image := tmp_path / "wide.png").write_bytes(png(size=(96, 32)))

    def made_by_each(server, fields):
        name = fields.get("preset", "own")
        files = [tmp_path / f"{name}-{entry_point}.mp4" for entry_point in DEFAULT_PRESETS]
        load(path)(image=Image.open(image), **fields).save(files[0])
        flags = [f"--{field.replace('_', '-')}={value}" for field, value in fields.items()]
        flags.append(f"--set=vision_path={image}")
        assert cli("generate", "--model", path, "--no-guardrails", *flags, "-o", files[1]).code == 0
        reply = server.http.post("/v1/videos/sync", data=fields, files={"input_reference": image.read_bytes()})
        files[2].write_bytes(reply.raise_for_status().content)
        return [decode(file) for file in files]

    with serving(path, tmp_path / "server") as server:
        by_default = made_by_each(server, CLIP)
        for preset, expected in zip(DEFAULT_PRESETS.values(), by_default, strict=True):
            assert all(np.array_equal(clip, expected) for clip in made_by_each(server, CLIP | {"preset": preset}))
    assert len({clip.tobytes() for clip in by_default}) == 3


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"num_frames": 1},
        {"vision_path": "a.mp4"},
        {"vision_path": "a.png", "mode": "policy", "domain_name": "av", "num_frames": 17},
        {"depth": "d.mp4"},
    ],
)
@pytest.mark.parametrize(("owner", "preset"), DEFAULT_PRESETS.items())
def test_a_preset_resolves_as_its_own_entry_point_does(fields, owner, preset):
    expected = resolve(parse_source(fields, "test"), owner, NANO)
    assert expected.preset == preset
    for entry_point in DEFAULT_PRESETS:
        assert resolve(parse_source(fields | {"preset": preset}, "test"), entry_point, NANO) == expected


def test_http_stretches_an_image_only_to_the_requests_own_size(checkpoints, tmp_path):
    size = {"height": 32, "width": 32}
    with serving(checkpoints() / "dense", tmp_path, defaults=parse_source(size, "the server's defaults")) as server:

        def clip(image, **fields):
            fields |= {name: value for name, value in CLIP.items() if name not in size}
            reply = server.http.post("/v1/videos/sync", data=fields, files={"input_reference": image})
            return reply.raise_for_status().content

        wide = png(size=(96, 32))
        picture(size=(96, 32)).resize((32, 32), Image.Resampling.LANCZOS).save(square := io.BytesIO(), "PNG")
        assert clip(wide, **size) == clip(square.getvalue()) != clip(wide) == clip(wide, image_fit="crop", **size)


def test_a_part_holds_its_own_fields_alone():
    request = resolve(parse_source({"guidance_scale": 2, "pass_budget": 0.5}, "test"), "python", NANO)
    assert (request.sampling.guidance_scale, request.speed.pass_budget) == (2, 0.5)
    assert not hasattr(request.sampling, "pass_budget")
    assert request.to_fields().items() >= request.sampling.model_dump(mode="json").items()
