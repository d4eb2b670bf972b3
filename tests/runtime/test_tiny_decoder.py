"""The tiny decoder against SGLang's, on random weights, and where it may be used."""

from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch
from engine_rig import serving
from episodes import IMAGE, rows
from safetensors.torch import save_file
from sglang_oracle import definitions

from cosmos3.api.rollout import step_together
from cosmos3.errors import Cosmos3Warning
from cosmos3.request.sources import parse_source
from cosmos3.runtime import tiny_decoder

SMALL = {"height": 32, "width": 32, "seed": 0}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    theirs = definitions("runtime/models/vaes/tiny_autoencoder.py").TinyVideoDecoder(48).requires_grad_(False)
    rng = torch.Generator().manual_seed(0)
    for weight in theirs.parameters():  # Large enough that the last layers still see the first.
        weight.normal_(0, weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1, generator=rng)
    theirs.decoder[-1].weight /= 4
    theirs.decoder[-1].bias += 0.5
    path = tmp_path_factory.mktemp("tiny") / "taew2_2.safetensors"
    save_file(theirs.state_dict() | {"encoder.0.weight": torch.zeros(1)}, path)
    assert sum(weight.numel() for weight in theirs.parameters()) == tiny_decoder.PARAMETERS
    return SimpleNamespace(path=str(path), decode=lambda latents: theirs.decode(latents)[0].transpose(0, 1))


def test_it_equals_sglangs_whole_or_streamed_in_a_batch(tiny, load, checkpoints):
    codec = load(checkpoints() / "dense").engine.model.video
    clips = 2 * torch.randn(2, 1, 48, 4, 2, 3, generator=torch.Generator().manual_seed(0))
    expected = [tiny.decode(clip) for clip in clips]
    assert ((expected[0] > 0) & (expected[0] < 1)).float().mean() > 0.5 and (expected[0] - expected[1]).std() > 0.01
    torch.testing.assert_close(torch.cat(list(codec.decode(clips[0], tiny_path=tiny.path))), expected[0])
    begun = codec.decode_on(clips[:, :, :, :2], [None, None], tiny.path)
    histories = [history for _, history in begun]
    assert sum(frame.numel() for (frame,) in histories[0].values()) == 2 * 3 * tiny_decoder.HISTORY_ELEMENTS
    for _ in ("a fork", "its parent"):
        ended = codec.decode_on(clips[:, :, :, 2:], histories, tiny.path)
        for (first, _), (then, _), whole in zip(begun, ended, expected, strict=True):
            torch.testing.assert_close(torch.cat((first, then)), whole)


def test_steps_take_it_beside_others_that_do_not(tiny, load, checkpoints):
    pipe, actions = load(checkpoints() / "bimanual-raw"), rows(8)
    latents = pipe("Push.", image=IMAGE, actions=actions, output_type="latent", **SMALL).video
    fast = pipe.rollout("Push.", image=IMAGE, tiny_decoder_path=tiny.path, **SMALL)
    exact = pipe.rollout("Push.", image=IMAGE, tiny_decoder_path=tiny.path, tiny_decoder=False, **SMALL)
    plain = pipe.rollout("Push.", image=IMAGE, **SMALL).step(actions)
    expected = 255 * tiny.decode(torch.as_tensor(latents))[1:].permute(0, 2, 3, 1).numpy()
    [planned] = fast.predict([actions])
    stepped, beside = step_together([fast, exact], [actions, actions])
    for ours, theirs in ((planned, expected), (stepped, expected), (beside, plain.astype(float))):
        assert np.abs(ours - theirs).max() <= 1
    assert (fast.record["tiny_decoder_path"], exact.record["tiny_decoder_path"]) == (tiny.path, None)


def test_its_frames_never_start_a_later_chunk(tiny, load, checkpoints):
    pipe, fields = load(checkpoints() / "dense"), SMALL | {"num_inference_steps": 1, "guidance_scale": 1}
    fast = fields | {"tiny_decoder_path": tiny.path}
    latents = torch.as_tensor(pipe("A.", num_frames=9, num_chunks=2, output_type="latent", **fields).video)
    frames = pipe("A.", num_frames=9, num_chunks=2, output_type="pt", **fast).video
    torch.testing.assert_close(frames[-4:], tiny.decode(latents[:, :, 3:])[-4:])

    robot = {"domain_name": "pusht", "action_chunk_size": 4, "action_canvas": "size", "image": IMAGE}
    for more, chunks in (({"num_frames": 9}, 2), (robot, rows(8).view(2, 4, 2) / 4)):
        with pytest.warns(Cosmos3Warning, match="tiny decoder is not used"):
            made = np.array(list(pipe.rollout("A.", **fast, **more).frames(chunks)))
        assert np.array_equal(made, list(pipe.rollout("A.", **fields, **more).frames(chunks)))


def test_what_it_cannot_decode_is_refused_in_a_dry_run(tiny, cli, checkpoints, tmp_path):
    def error(model, setting):
        return cli("generate", "--model", model, "--prompt", "A.", "--set", setting, "--dry-run").err

    save_file({"decoder.1.weight": torch.zeros(256, 16, 3, 3)}, tmp_path / "taew2_1.safetensors")
    for model in ("tiny-world", "tiny-sim"):
        assert "decodes latents of 48 channels" in error(model, f"tiny_decoder_path={tiny.path}")
    assert "is not taew2_2" in error(checkpoints() / "dense", "tiny_decoder_path=taew2_1.safetensors")
    assert "Set tiny_decoder_path" in error(checkpoints() / "dense", "tiny_decoder=true")


def test_over_http_a_request_chooses_it_and_only_the_operator_names_it(tiny, checkpoints, tmp_path):
    defaults = parse_source({"tiny_decoder_path": tiny.path, "tiny_decoder": False}, "--set")
    with serving(checkpoints() / "bimanual-raw", tmp_path, defaults=defaults) as server:

        def post(**fields):
            body = {"prompt": "A.", "size": "32x32", "num_frames": 5, "seed": 0} | fields
            return httpx.post(f"{server.url}/v1/videos/sync", json=body, timeout=60)

        exact, fast, named = post(), post(tiny_decoder=True), post(tiny_decoder_path=tiny.path)
    assert (exact.status_code, fast.status_code, named.status_code) == (200, 200, 400)
    assert exact.content != fast.content and "not accepted over HTTP" in named.text
