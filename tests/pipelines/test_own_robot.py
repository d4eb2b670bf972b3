"""A robot that is not in the table, named by a domain id and a width."""

import json

import pytest
import torch
from PIL import Image

from cosmos3.errors import InputError

FRAME = Image.new("RGB", (32, 32), "red")
POLICY = dict(mode="policy", image=FRAME, action_chunk_size=4, image_size=256, num_inference_steps=2, seed=0)


@pytest.fixture
def pipe(load, checkpoints):
    return load(checkpoints() / "dense")


def test_the_id_chooses_the_head_and_the_name_is_a_label(pipe):
    known = pipe("Push.", domain_name="pusht", **POLICY).action[0]
    own = pipe("Push.", domain_name="mine", domain_id=4, raw_action_dim=2, **POLICY).action[0]
    other = pipe("Push.", domain_name="mine", domain_id=3, raw_action_dim=2, **POLICY).action[0]
    assert torch.equal(own, known) and not torch.allclose(other, known)


@pytest.mark.parametrize(("width", "name", "columns"), [(None, "pusht", 2), (2, "pusht", 2), (6, "domain_4", 6)])
def test_an_id_alone_is_the_known_robot_if_the_width_fits(pipe, width, name, columns):
    out = pipe("Push.", domain_id=4, raw_action_dim=width, **POLICY)
    assert (out.record["domain_name"], out.action[0].shape) == (name, (4, columns))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(domain_name="mine"), "set domain_id and raw_action_dim"),
        (dict(domain_name="mine", domain_id=0), "raw_action_dim must be set"),
        (dict(domain_name="pusht", domain_id=3), "domain_id is 3, but that of 'pusht' is 4"),
        (dict(domain_id=999, raw_action_dim=2), "domain_id is 999, but .* has 0 to"),
        (dict(domain_id=0, raw_action_dim=999), "no action head of 999 columns"),
    ],
)
def test_a_robot_that_the_model_cannot_drive_is_refused(pipe, fields, message):
    with pytest.raises(InputError, match=message):
        pipe("Push.", **fields, **POLICY)


def test_a_checkpoints_own_robot_is_the_default_and_its_record_replays(cli, editable, tmp_path):
    robot = {"domain_name": "mine", "domain_id": 0, "raw_action_dim": 6}
    (editable("dense") / "cosmos3_defaults.json").write_text(json.dumps({"format_version": 1, "defaults": robot}))
    FRAME.save("frame.png")
    flags = ("--model", "checkpoint", "--dry-run")
    policy = ("generate", *flags, "--prompt", "Push.", "--image", "frame.png", "--set", "mode=policy")
    [record] = cli(*policy).lines
    assert robot.items() <= record.items()
    (tmp_path / "record.json").write_text(json.dumps(record))
    assert cli("generate", *flags, "-i", "record.json").lines == [record]
    [known] = cli(*policy, "--set", "domain_name=pusht", "--set", "raw_action_dim=2").lines
    assert (known["domain_name"], known["domain_id"]) == ("pusht", None)
