"""Media as people have it, and output as players want it."""

import errno
import io
import re
import threading
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pillow_heif
import pytest
import torch
from filelock import Timeout
from footage import ffmpeg, listen, play, save_video
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cosmos3.errors import Cosmos3Warning, InputError
from cosmos3.media import read
from cosmos3.media.atomic import atomic, atomic_folder, atomic_group, check_writable, locked
from cosmos3.media.pixels import as_frames, cover, stretch
from cosmos3.media.read import read_image, read_video, video_frames, video_timing
from cosmos3.media.write import Clip, Sound, encode
from cosmos3.request import locations

COLOURS = np.array([[220, 30, 30], [30, 200, 60], [40, 60, 230], [128, 128, 128]], np.uint8)
QUARTERS = COLOURS.reshape(2, 2, 3).repeat(16, 0).repeat(24, 1)  # 32 high, 48 wide.


def corners(image):
    pixels = np.asarray(image).astype(int)
    return pixels[..., [4, 4, -5, -5], [4, -5, 4, -5], :]


def distance(image, expected):
    return np.abs(corners(image) - corners(expected)).max()


def greys(count, height=32, width=48):
    """Frame i has the level 10 i."""
    return np.stack([np.full((height, width, 3), 10 * index, np.uint8) for index in range(count)])


def numbers(frames):
    return [round(np.asarray(frame).mean() / 10) for frame in frames]


def saved(path, frames, fps=24, **options):
    with path.open("wb") as file:
        encode(Clip(iter(np.array_split(frames, 3)), fps, **options), file, path.suffix)
    return path


# Writing


@pytest.mark.parametrize(("fps", "shown"), [(24, "24"), (5, "5"), (30000 / 1001, "29.97")])
def test_mp4_is_what_every_player_opens(tmp_path, fps, shown):
    path = saved(tmp_path / "a.mp4", np.stack([QUARTERS] * 9), fps)
    frames, report = play(path, 32, 48)
    assert re.search(rf"h264 \(High\).*yuv420p\(tv, bt709.*48x32.* {shown} fps", report)
    assert len(frames) == 9 and distance(frames, QUARTERS) <= 3
    data = path.read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")


@pytest.mark.parametrize(("rate", "channels"), [(48000, 2), (16000, 1), (20000, 2)])
def test_sound_is_in_step_with_the_picture(tmp_path, rate, channels):
    frames, samples = np.zeros((21, 32, 48, 3), np.uint8), np.zeros((channels, 3 * rate), np.float32)
    frames[15] = 255
    samples[0, int(1.5 * rate) :][: rate // 10] = 0.5 * np.sin(np.arange(rate // 10) * 2 * np.pi * 1000 / rate)
    path = saved(tmp_path / "a.mp4", frames, 10, sound=Sound(samples, rate))
    (shown, report), heard = play(path, 32, 48), listen(path, rate)
    assert "aac (LC)" in report and "Duration: 00:00:02.10, start: 0.000000" in report
    assert np.argmax(np.abs(heard[0]) > 0.15) / rate == pytest.approx(shown.mean((1, 2, 3)).argmax() / 10, abs=0.002)
    assert channels == 1 or np.abs(heard[1]).max() < 0.01


def test_gif_keeps_its_frames_and_length(tmp_path):
    frames, report = play(saved(tmp_path / "a.gif", greys(24)), 32, 48)
    assert numbers(frames) == list(range(24)) and "Duration: 00:00:01.00" in report


@pytest.mark.parametrize(("suffix", "tolerance"), [(".png", 0), (".JPG", 3), (".gif", 0), (".mp4", 3)])
def test_a_single_frame_keeps_its_colours(tmp_path, suffix, tolerance):
    frames, _ = play(saved(tmp_path / f"a{suffix}", QUARTERS[None]), 32, 48)
    assert len(frames) == 1 and distance(frames, QUARTERS) <= tolerance


def test_a_clip_gives_the_same_bytes_in_memory_and_on_disk(tmp_path):
    encode(Clip([greys(9)], 24), buffer := io.BytesIO(), ".mp4")
    assert buffer.getvalue() == saved(tmp_path / "a.mp4", greys(9)).read_bytes()


def test_a_failed_write_leaves_the_old_files(tmp_path):
    paths = [tmp_path / "a", tmp_path / ("b" * 255)]
    for path in paths:
        check_writable(path, overwrite=False)
        with atomic(path) as scratch:
            scratch.write_text("old")
    with pytest.raises(FileNotFoundError), atomic_group(paths) as scratches:
        scratches[paths[0]].write_text("new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


def test_a_lock_keeps_others_out_and_leaves_no_file(tmp_path):
    with locked(tmp_path / "new" / "a"), locked(tmp_path / "new" / "b"):
        for _ in range(2):  # A try that fails must not free it.
            with pytest.raises(Timeout), locked(tmp_path / "new" / "a"):
                pass
    with locked(tmp_path / "new" / "a"):
        assert len(list(tmp_path.glob("new/*"))) == 1
    assert not list(tmp_path.glob("new/*"))


def test_a_file_system_without_locks_is_written_with_a_warning(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.warns(Cosmos3Warning, match="one command at a time"), locked(tmp_path / "a"):
        (tmp_path / "a").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    with pytest.warns(Cosmos3Warning), atomic_folder(tmp_path / "b") as running:
        (running / "weights").touch()
        with atomic_folder(tmp_path / "c"):  # It cannot tell that the first is still running.
            pass
        assert (running / "weights").exists()


# Photos


def photos():
    rgb, exif = Image.fromarray(QUARTERS), Image.Exif()
    exif[0x0112] = 6  # A viewer turns it a quarter clockwise.
    grey = QUARTERS[..., :1].repeat(3, -1)
    cut_out, on_white = np.dstack([QUARTERS, np.full((32, 48), 255, np.uint8)]), QUARTERS.copy()
    cut_out[:16, :24, 3], on_white[:16, :24] = 0, 255
    palette = rgb.quantize(4)
    return {
        "turned.jpg": (rgb.rotate(90, expand=True), {"exif": exif, "quality": 98}, QUARTERS),
        "alpha.png": (Image.fromarray(cut_out), {}, on_white),
        "alpha.webp": (Image.fromarray(cut_out), {"lossless": True}, on_white),
        "palette.png": (palette, {}, QUARTERS),
        "clear-palette.png": (palette, {"transparency": palette.getpixel((0, 0))}, on_white),
        "grey.png": (Image.fromarray(grey[..., 0]), {}, grey),
        "cmyk.jpg": (rgb.convert("CMYK"), {"quality": 98}, QUARTERS),
        "16-bit.png": (Image.fromarray(grey[..., 0].astype(np.uint16) * 257), {}, grey),
        "float.tiff": (Image.fromarray(grey[..., 0].astype(np.float32) / 255), {}, grey),
    }


@pytest.mark.parametrize("name", photos())
def test_a_photo_is_read_as_a_viewer_shows_it_from_a_file_and_from_python(tmp_path, name):
    image, options, expected = photos()[name]
    image.save(path := tmp_path / name, **options)
    with Image.open(path) as opened:
        for result in (read_image(str(path)), *as_frames(opened, "image")):
            assert (result.mode, result.size) == ("RGB", (48, 32)) and distance(result, expected) <= 3


def test_16_bit_colour(tmp_path):
    save_video(tmp_path / "deep.png", [QUARTERS], "-pix_fmt", "rgb48be")
    assert distance(read_image(str(tmp_path / "deep.png")), QUARTERS) <= 1
    assert torch.equal(cover([QUARTERS.astype(np.uint16) * 257], 16, 16), cover([QUARTERS], 16, 16))


@given(*[st.integers(1, 70)] * 4, st.sampled_from([cover, stretch]))
def test_any_size_fits_any_canvas(rows, columns, height, width, fit):
    pixels = fit([Image.new("RGB", (columns, rows), (255, 0, 51))], height, width)
    torch.testing.assert_close(pixels, torch.tensor([1, -1, -0.6]).view(1, 3, 1, 1).expand(1, 3, height, width))


@pytest.fixture(scope="module")
def whole_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    for name in ("a.png", "a.jpg", "a.webp"):
        Image.fromarray(QUARTERS).save(folder / name)
    first, *rest = map(Image.fromarray, greys(9))
    for name in ("moving.png", "moving.webp", "moving.avif", "moving.gif"):
        first.save(folder / name, save_all=True, append_images=rest, duration=50)
    pillow_heif.from_pillow(Image.fromarray(QUARTERS)).save(folder / "a.heic")
    saved(folder / "a.mp4", greys(9))
    return folder


@pytest.mark.filterwarnings("ignore::cosmos3.errors.Cosmos3Warning")
@pytest.mark.parametrize(
    "name", "a.png a.jpg a.webp a.heic a.mp4 moving.png moving.webp moving.avif moving.gif".split()
)
@given(place=st.floats(0, 1), patch=st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused_by_name(whole_files, name, place, patch):
    data = (whole_files / name).read_bytes()
    at = int(place * len(data))
    (path := whole_files / f"damaged-{name}").write_bytes(data[:at] + (patch and patch + data[at + len(patch) :]))
    try:
        read_video(str(path), 9) if name.startswith(("a.mp4", "moving")) else read_image(str(path))
    except InputError as error:
        assert str(error).startswith(str(path))


# Videos


@pytest.mark.parametrize("name", ["a.mp4", "a.MOV", "a.mkv", "a.webm", "a.avi", "a.gif"])
def test_an_even_video_is_read_frame_for_frame(tmp_path, name):
    options = {"a.gif": ("-pix_fmt", "gray"), "a.avi": ("-c:v", "libx264")}.get(name, ())
    path = save_video(tmp_path / name, greys(25), *options, fps=24)
    with warnings.catch_warnings(action="error"):
        assert numbers(video_frames(path)) == list(range(25))
        assert numbers(read_video(path, 3)) == [0, 1, 2]
        assert numbers(read_video(path, 3, "last")) == [22, 23, 24]
    assert video_timing(path).fps == pytest.approx(24, rel=0.01)


def test_a_variable_frame_rate_is_evened_out(tmp_path):
    """Each frame's level tells its time; the camera dropped those from 2 to 4."""
    dropped = ("-vf", "select='not(between(n,2,4))'", "-fps_mode", "vfr")
    path = save_video(tmp_path / "a.mp4", greys(10), *dropped)
    assert numbers(play(path, 32, 48)[0]) == [0, 1, 5, 6, 7, 8, 9]
    with pytest.warns(Cosmos3Warning, match="variable frame rate"):
        assert numbers(video_frames(path)) == [0, 1, 1, 5, 6, 8, 9]  # At times 0, 1.5, 3, ... 9.
    assert video_timing(path).fps == pytest.approx(10 / 1.5, rel=0.06)


def test_a_trimmed_video_starts_where_a_player_starts_it(tmp_path):
    ffmpeg("-ss", 0.5, "-i", save_video(tmp_path / "a.mp4", greys(12)), "-c", "copy", path := tmp_path / "cut.mp4")
    assert numbers(video_frames(str(path))) == numbers(play(path, 32, 48)[0]) == list(range(5, 12))


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_phone_video_is_turned_upright(tmp_path, degrees):
    stored = save_video(tmp_path / "a.mp4", [QUARTERS])
    ffmpeg("-display_rotation", degrees, "-i", stored, "-c", "copy", path := tmp_path / "turned.mp4")
    (frame,) = read_video(str(path), 1)
    assert frame.size == ((48, 32) if degrees == 180 else (32, 48))
    assert distance(frame, play(path, frame.height, frame.width)[0]) <= 3


@pytest.mark.parametrize(
    ("options", "size"),
    [
        (("-vf", "crop=47:31:0:0", "-pix_fmt", "yuv444p"), (47, 31)),
        (("-vf", "setsar=2"), (96, 32)),
        (("-vf", "scale=out_color_matrix=bt709", "-colorspace", "bt709", "-pix_fmt", "yuv420p"), (48, 32)),
        (("-pix_fmt", "yuvj420p"), (48, 32)),
        (("-pix_fmt", "yuv420p10le"), (48, 32)),
        (("-bsf:v", "h264_metadata=transfer_characteristics=9"), (48, 32)),
    ],
    ids=["odd size", "wide pixels", "BT.709", "full range", "10 bits", "log curve"],
)
def test_a_video_keeps_its_shape_and_colours(tmp_path, options, size):
    (frame,) = read_video(save_video(tmp_path / "a.mp4", [QUARTERS], *options), 1)
    assert frame.size == size and distance(frame, QUARTERS) <= 5


def test_hdr_gets_a_notice(tmp_path):
    path = save_video(tmp_path / "a.mp4", [QUARTERS], "-vf", "setparams=color_trc=arib-std-b67")
    with pytest.warns(Cosmos3Warning, match="HDR"):
        read_video(path, 1)


def test_sound_alone_is_no_video(tmp_path):
    ffmpeg("-f", "lavfi", "-i", "sine=d=0.1", path := tmp_path / "a.mp4")
    with pytest.raises(InputError, match="holds no video"):
        read_video(str(path), 1)


@pytest.mark.parametrize(("limit", "value"), [("MAX_PIXELS", 1535), ("MAX_VIDEO_FRAMES", 8), ("MAX_HELD_PIXELS", 9999)])
def test_the_limits_on_media(whole_files, monkeypatch, limit, value):
    monkeypatch.setattr(read, limit, value)
    with pytest.raises(InputError, match=f"a.mp4: .*{value:,}"):
        read_video(str(whole_files / "a.mp4"), 9)


def test_a_huge_image_is_refused_by_its_header(tmp_path):
    Image.new("1", (9000, 8000)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="9000x8000, over the limit"):
        read_image(str(tmp_path / "a.png"))


# URLs


@pytest.fixture
def site(whole_files, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    over, asked = threading.Event(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            body = (whole_files / "a.png").read_bytes()
            self.send_response({"/moved": 302, "/gone": 404}.get(self.path, 200))
            self.send_header("Location", "/caf%C3%A9%201.png")
            if length := {"/declared": 2**40, "/cut": len(body) + 1}.get(self.path):
                self.send_header("Content-Length", length)
            self.end_headers()
            try:
                while self.path in ("/endless", "/drip") and not over.wait(0.01):
                    self.wfile.write(bytes(2**20 if self.path == "/endless" else 1))
                if self.path == "/silent":
                    over.wait()
                self.wfile.write(body)
            except ConnectionError:
                pass

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        over.set()
        server.shutdown()


def test_a_url_is_fetched_once(site):
    url, asked = site
    for path in ("/café 1.png", "/café 1.png", "/moved"):
        assert distance(read_image(url + path), QUARTERS) == 0
    assert asked == ["/caf%C3%A9%201.png", "/moved", "/caf%C3%A9%201.png"]


@pytest.mark.parametrize(
    ("path", "limits", "reason"),
    [
        ("/gone", {}, "404"),
        ("/cut", {}, "closed early"),
        ("/declared", {}, "larger than 512 MiB"),
        ("/endless", {"MAX_DOWNLOAD_BYTES": 2**21}, "larger than 2 MiB"),
        ("/drip", {"MAX_DOWNLOAD_SECONDS": 0.05}, "takes over"),
        ("/silent", {"MAX_SILENCE_SECONDS": 0.05}, "timed out"),
    ],
)
def test_the_limits_on_downloads(site, monkeypatch, path, limits, reason):
    for name, value in limits.items():
        monkeypatch.setattr(locations, name, value)
    with pytest.raises(InputError, match=f"{path}: cannot be downloaded .*{reason}"):
        locations.local_file(site[0] + path)


def test_a_new_folder_clears_those_of_killed_runs_but_not_of_running_ones(tmp_path):
    names = ["b" * 255, "notes.partial"]
    (tmp_path / names[1]).mkdir()
    with pytest.raises(KeyboardInterrupt), atomic_folder(tmp_path / "a") as running:
        (tmp_path / ".0123abcd.0123abcd.partial" / "videos").mkdir(parents=True)
        with atomic_folder(tmp_path / names[0]):
            pass
        assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {running.name, *names}
        raise KeyboardInterrupt
    assert sorted(path.name for path in tmp_path.iterdir()) == names
