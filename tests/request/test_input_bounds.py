"""Small inputs that would cost a great deal of memory or time, or end the process."""

import ctypes
import gc
import json
import pickle
import sys
import tracemalloc
from pathlib import Path
from unittest import mock
from unittest.mock import Mock

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from engine_rig import Rig, load_model, mp4, picture, serving
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cosmos3.batch.samples import load_samples
from cosmos3.engine.interface import Picture
from cosmos3.engine.text import language
from cosmos3.errors import InputError
from cosmos3.media import colour, read
from cosmos3.media.pixels import cover, stretch
from cosmos3.pipelines.inputs import Inputs
from cosmos3.pipelines.modes import mode_of
from cosmos3.pipelines.resolve import read_inputs, resolve
from cosmos3.request import documents
from cosmos3.request.sources import parse_source
from cosmos3.runtime.vision import Patching
from tests.request.test_documents import VALUES, aliases

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak of memory from /proc.")
MB = 2**20


def peak_of(work):
    """By how many bytes the process grows, at most, while it works."""

    def status(name):
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or what earlier tests freed would be used again, unseen.
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("key.toml", "a." * 5000 + "a = 1", "32 levels"),
        ("quoted.toml", "x = '''\"'''\n" + "\"a\" . 'b'." * 2500 + "a = 1", "32 levels"),
        ("lists.json", '{"extra": [' + "[]," * 2_000_000 + "[]]}", "1,000,000 values"),
        ("nests.jsonl", "[" + "[[[[[[[[[[]]]]]]]]]]," * 200_000 + "0]", "1,000,000 values"),
        ("lines.jsonl", "{}\n" * 1_000_002, "1,000,000 lines"),
        ("key.yaml", aliases(1, 7) + "\n  ? *a6\n  : 1", "not valid YAML"),
        ("pairs.yaml", aliases(1, 8).replace("extra:", "seed: !!pairs").replace("  a", "- a"), "1,000,000 values"),
        ("merge.yaml", f"a: &a {{{','.join(map(str, range(2000)))}}}\nb: {{<<: [{'*a,' * 3000}]}}", "1,000,000 values"),
        ("number.yaml", "seed: !!int 1" + ":1" * 5000, "too long"),
        ("wide.csv", "prompt" + ",extra.a" * 5000 + "\n" + "a\n" * 2000, "1,000 columns"),
        ("sparse.csv", "prompt" + "".join(f",extra.{n}" for n in range(999)) + "\n" + "a\n" * 21_000, "000 cells"),
        ("row.csv", "prompt,seed\n" + "," * 1_000_000, "1,000 columns"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_is_refused_before_it_is_expanded(tmp_path, monkeypatch, name, text, message):
    (path := tmp_path / name).write_text(text)
    monkeypatch.setattr(
        documents.read_text, "__defaults__", (8 * MB,)
    )  # Reading reserves this, but leaves it untouched.
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            load_samples([str(path)])
        assert tracemalloc.get_traced_memory()[1] < 40 * MB
    finally:
        tracemalloc.stop()


@given(VALUES, st.text('[]{},"\\', max_size=30))
def test_json_at_the_limit_of_values_is_read(value, text):
    def count(value):
        children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        return sum(1 + count(child) for child in children)

    with mock.patch.object(documents, "MAX_VALUES", count(document := [value, {text: text}])):
        assert documents.parse_json(json.dumps(document), "") == document


def test_dots_in_toml_text_are_no_key(tmp_path):
    dots = "a." * 50
    lines = [f'a = "\\"{dots}"', f"b = '{dots}' # {dots}", f'c = """"\n{dots}""""', f"d = '''\n'{dots}'''"]
    (path := tmp_path / "a.toml").write_text("\n".join([*lines, f"e = {[0.5] * 50}", "f." * 30 + "f = 1"]))
    assert list(documents.read_document(path)) == list("abcdef")


def test_yaml_may_merge_a_base_into_many_entries():
    base = dict.fromkeys(map(str, range(50)), 1)
    text = f"- &a {yaml.safe_dump(base, default_flow_style=True)}" + "- <<: *a\n" * 200
    assert documents.parse_yaml(text, "") == [base] * 201


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    with serving(checkpoints() / "dense", tmp_path_factory.mktemp("jobs")) as server:
        yield server


def chain(count):
    links = {str(i): {"type": "object", "properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (chain(1500), "too deep"),
        ({"patternProperties": {f"^a{i}$": {} for i in range(500)}}, "too long to compile"),
        ({"type": "string", "pattern": "(a"}, "unclosed group"),
        ({"type": "string", "pattern": "^" + "(a|bc)?" * 1000 + "$"}, "too many expressions"),
        ({"$ref": "#"}, "cannot be followed"),
    ],
    ids=["chain", "slow", "unclosed", "fails-later", "circle"],
)
def test_a_schema_that_llguidance_cannot_follow_is_the_clients_fault(server, schema, message):
    def ask(schema):
        wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
        body = {"messages": [{"role": "user", "content": "hi"}], "response_format": wanted, "max_tokens": 8, "seed": 0}
        return server.http.post("/v1/chat/completions", json=body)

    response = ask(schema)
    assert response.status_code == 400 and message in response.text, response.text
    assert ask(chain(30)).status_code == 200


@on_linux
def test_a_long_prompt_after_a_shorter_one_with_the_same_start_needs_no_dense_mask(checkpoints):
    rig = Rig(load_model(checkpoints() / "dense"), cache_tokens=32768)
    rig.finish(rig.media("red ball " * 100, num_inference_steps=1))
    peak = peak_of(lambda: rig.finish(rig.media("red ball " * 1500, num_inference_steps=1)))
    assert rig.cache.prompt_tokens > 10_000 and peak < 10_000**2 * 2  # The mask took five bytes for each pair.


@on_linux
@pytest.mark.parametrize(
    ("name", "mode", "copies"), [("a.jpg", "RGB", 1), ("a.png", "RGBA", 2), ("b.png", "I;16", 1.5)]
)
def test_a_large_picture_is_never_widened_whole(tmp_path, name, mode, copies):
    Image.new(mode, (4000, 3000)).save(path := tmp_path / name, compress_level=1)
    peak = peak_of(lambda: cover([read.read_image(str(path))], 64, 64))
    assert peak < (copies + 1) * 4000 * 3000 * 4  # Widening it whole takes three more.


def test_bands_change_no_pixel(tmp_path, monkeypatch):
    monkeypatch.setattr(colour, "BAND_PIXELS", 700)
    (image := picture(size=(300, 200))).save(path := tmp_path / "a.jpg")
    photo = pickle.loads(pickle.dumps(read.read_image(str(path))))  # As it travels to a replica.
    assert np.array_equal(photo, Image.open(path))
    planes = torch.tensor(np.array(image)).permute(2, 0, 1)[:, None].float().contiguous()
    whole = F.interpolate(planes, (32, 48), mode="bilinear", antialias=True).transpose(0, 1)
    assert torch.equal(cover([image], 32, 48), whole.round() / 127.5 - 1)
    deep = np.arange(203 * 301, dtype=np.int32).reshape(203, 301)  # Its first band alone would pass for 8 bits.
    assert np.array_equal(np.array(colour.as_viewed(Image.fromarray(deep)))[..., 0], (deep / 257).round())


@on_linux
def test_a_thin_picture_is_cropped_before_it_is_enlarged():
    (column := np.zeros((20_000, 2, 3), np.uint8))[9_900:10_100] = 255
    fitted = []
    assert peak_of(lambda: fitted.append(cover([column], 32, 32))) < 30 * MB
    assert fitted[0].shape == (1, 3, 32, 32) and (fitted[0] == 1).all()


def test_pictures_that_unpack_to_too_much_are_refused(tmp_path, monkeypatch):
    Image.new("1", (1, 70_000)).save(path := tmp_path / "a.png")
    with pytest.raises(InputError, match="1x70000, over the limit"):
        read.read_image(str(path))
    picture().save(path, save_all=True, append_images=[picture(1), picture(2)])
    monkeypatch.setattr(read, "MAX_HELD_PIXELS", 2 * 48 * 32)
    with pytest.raises(InputError, match="3 frames"):
        read.video_timing(str(path))


def test_a_chats_video_is_shrunk_as_it_is_read(tmp_path, monkeypatch):
    (path := tmp_path / "a.mp4").write_bytes(mp4(8, (96, 64)))
    whole = language.sample_video(str(path), count=4)
    monkeypatch.setattr(language, "HELD_PIXELS", 4 * 48 * 32, raising=False)
    shrunk = language.sample_video(str(path), count=4)
    assert [frame.size for frame in shrunk.frames] == [(48, 32)] * 4 and shrunk.seconds == whole.seconds
    for small, large in zip(shrunk.frames, whole.frames, strict=True):
        assert np.abs(np.array(small, float) - np.array(large.reduce(2))).mean() < 3


@pytest.mark.parametrize(("video_fit", "fit"), [("crop", cover), ("stretch", stretch)])
def test_a_waiting_job_holds_its_frames_at_the_canvas_size(checkpoints, tmp_path, video_fit, fit):
    (path := tmp_path / "a.mp4").write_bytes(mp4(5, (150, 90)))
    rig = Rig(load_model(checkpoints() / "dense"))
    held = rig.tasks[rig.media(vision_path=str(path), video_fit=video_fit, num_frames=9)].job.inputs.frames
    assert {frame.size for frame in held} == {(32, 32)}
    assert torch.equal(fit(held, 32, 32), fit(read.read_video(str(path), len(held)), 32, 32))


PHOTO = (1536, 1024)
ROBOT = {"domain_name": "av", "action_chunk_size": 4, "image_size": 256}


@pytest.mark.parametrize("kind", ["file", "image", "array"])
@pytest.mark.parametrize(
    "fields",
    [
        {"mode": "policy", **ROBOT},
        {"mode": "policy", "preset": "framework", **ROBOT},
        {"mode": "inverse_dynamics", **ROBOT},
        {"mode": "image2image", "height": 32, "width": 48},
    ],
)
def test_a_waiting_job_holds_no_photo_and_makes_the_same(checkpoints, tmp_path, monkeypatch, fields, kind):
    model = load_model(checkpoints() / "dense")
    photo, medium = picture(size=PHOTO), "video" if fields["mode"] == "inverse_dynamics" else "image"
    path = tmp_path / ("a.mp4" if medium == "video" else "a.bmp")
    if kind == "file":
        path.write_bytes(mp4(1, PHOTO)) if medium == "video" else photo.save(path)
    given = parse_source(fields | {"prompt": "a", "vision_path": str(path) if kind == "file" else None}, "test")
    frames = {"image": [photo], "array": [np.array(photo)]}.get(kind)
    request = resolve(given, "python", model.checkpoint.profile, frames and medium)
    monkeypatch.setattr(model.video, "encode", Mock(side_effect=StopIteration))

    def held_and_seen():
        settled, inputs = read_inputs(request, model.checkpoint, Inputs(frames=frames))
        with pytest.raises(StopIteration):
            mode_of(settled).chunk(model, settled, inputs, 0, iter(()))
        return len(pickle.dumps(inputs if kind == "file" else inputs.frames)), model.video.encode.call_args.args[0]

    held, seen = held_and_seen()
    assert held < MB
    monkeypatch.setattr("cosmos3.media.pixels.SMALL_PIXELS", 2**30)
    assert torch.equal(seen, held_and_seen()[1])


def test_a_transfer_holds_no_photo(checkpoints, tmp_path):
    picture(size=PHOTO).save(path := str(tmp_path / "a.bmp"))
    rig = Rig(load_model(checkpoints() / "dense"))
    assert len(pickle.dumps(rig.tasks[rig.media(vision_path=path, depth=path)].job)) < MB
    assert rig.finish("0")


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("tiny-sim", {}),
        ("tiny-sim", {"preset": "vllm-omni"}),
        ("tiny-world", {"domain_name": "pusht", "action_canvas": "size"}),
    ],
)
def test_a_rollout_holds_no_photo_and_still_resets(load, model, fields):
    rollout = load(model).rollout("a", image=picture(size=PHOTO), seed=0, height=64, width=64, **fields)
    first = rollout.frame
    assert len(pickle.dumps(rollout._image)) < MB
    assert np.array_equal(rollout.reset(), first)


def test_a_chats_photo_is_shrunk_as_the_engine_would(monkeypatch):
    monkeypatch.setattr(language, "PIXELS", [(0, 2**16)])
    patching, photo = Patching(16, 2, 2, 2**10, 2**16, (), ()), picture(size=(1000, 700))
    small = language.shrink_photo(photo, None)
    ours, whole = (language.look_at(Picture([image]), patching, 10**6) for image in (small, photo))
    assert small.width * small.height <= 2**16 and torch.equal(ours.pixels, whole.pixels)


@on_linux
@pytest.mark.parametrize(
    ("call", "shape", "message"),
    [
        ("predict", (1024, 5000, 2), "5,120,000 rows"),
        ("predict", (10**7, 4, 2), "1 to 1024 arrays"),
        ("predict", (1, 4, 10**7), "at most 1,024 numbers"),
        ("step", (10**7, 2), "the limit is 5000"),
        ("step", (4, 10**7), "at most 1,024 numbers"),
        ("act", (10**7, 2), "action_state"),
    ],
)
def test_too_many_actions_are_refused_before_they_are_copied(load, call, shape, message):
    rollout, rows = load("tiny-sim").rollout("a", seed=0), np.broadcast_to(0.5, shape)
    arguments = [rollout.frame, rows] if call == "act" else [rows]
    _ = rollout.frame

    def refused():
        with pytest.raises(InputError, match=message):
            getattr(rollout, call)(*arguments)

    assert peak_of(refused) < 20 * MB


def test_no_filter_graph_waits_for_the_garbage_collector(tmp_path):
    gc.collect()
    gc.disable()
    try:
        (path := tmp_path / "a.mp4").write_bytes(mp4())
        read.read_video(str(path), 9)
        assert not any(type(item) is av.filter.Graph for item in gc.get_objects())
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scheduler": {"_class_name": "UniPCMultistepScheduler", "solver_order": 10**6}}, "solver_order is 1000000"),
        ({"scheduler": {"_class_name": "UniPCMultistepScheduler", "beta_schedule": 1}}, "does not take these"),
        ({"prompt_path": "long.txt"}, "long.txt: prompt is"),
    ],
)
def test_a_samples_parts_are_checked_before_they_are_used(cli, checkpoints, tmp_path, fields, message):
    (tmp_path / "long.txt").write_text("a" * 200_001)
    (tmp_path / "a.json").write_text(json.dumps(fields))
    finished = cli("generate", "--model", checkpoints() / "dense", "--dry-run", "-i", "a.json")
    assert finished.code == 2 and message in finished.err
