"""Media that could reach the model looking or sounding unlike what a viewer or a player gives."""

import struct
import sys

import numpy as np
import pillow_heif
import pytest
import torch
from footage import ffmpeg, listen, play, save_video
from PIL import Image, ImageCms

from cosmos3.errors import Cosmos3Warning, InputError, collect_warnings
from cosmos3.media.pixels import as_frames, cover, stretch
from cosmos3.media.read import read_image, read_sound, read_video, video_frames, video_timing
from cosmos3.request.locations import picture_kind
from tests.media.test_media import QUARTERS, distance, greys, numbers, saved

pytestmark = pytest.mark.filterwarnings("error::cosmos3.errors.Cosmos3Warning")


def animation(path, count=9, **options):
    first, *rest = map(Image.fromarray, greys(count))
    first.save(path, save_all=True, append_images=rest, **{"duration": 50, "lossless": True} | options)
    return str(path)


# Stills and animations


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.avif", "a.gif"])
def test_an_animation_is_read_whole_or_with_a_warning(tmp_path, name):
    path = animation(tmp_path / name)
    assert numbers(read_video(path, 9)) == list(range(9)) and numbers(read_video(path, 2, "last")) == [7, 8]
    assert video_timing(path).fps == 20
    with pytest.warns(Cosmos3Warning, match="only the first"):
        assert numbers([read_image(path)]) == [0]


def test_an_animated_png_does_not_play_its_poster(tmp_path):
    assert numbers(video_frames(animation(tmp_path / "a.png", 4, default_image=True))) == [1, 2, 3]


@pytest.mark.parametrize("name", ["a.gif", "a.avif"])
def test_a_still_in_a_format_that_can_move(tmp_path, name):
    Image.fromarray(QUARTERS).save(path := tmp_path / name, quality=100)
    assert distance(read_image(str(path)), QUARTERS) <= 3 and distance(read_video(str(path), 1)[0], QUARTERS) <= 3


def test_a_phones_heic_is_upright_or_asks_for_the_extra(tmp_path, monkeypatch):
    (exif := Image.Exif())[0x0112] = 6
    stored = np.ascontiguousarray(np.rot90(QUARTERS))
    pillow_heif.from_bytes("RGB", (32, 48), stored.tobytes()).save(path := tmp_path / "a.HEIC", exif=exif.tobytes())
    assert (image := read_image(str(path))).size == (48, 32) and distance(image, QUARTERS) <= 8
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    for read in (read_image, video_timing):
        with pytest.raises(InputError, match=r"a.HEIC: is HEIC.*cosmos3\[heic\]"):
            read(str(path))


# Colours


def icc_profile(gamma, primaries=None):
    """A display profile of ICC version 2: grey, or RGB with these D50 primaries."""

    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    curve, white = b"curv\0\0\0\0" + struct.pack(">IHxx", 1, round(gamma * 256)), xyz((0.9642, 1, 0.8249))
    tags = {b"wtpt": white} | {name + b"TRC": curve for name in ((b"r", b"g", b"b") if primaries else (b"k",))}
    tags |= dict(zip((b"rXYZ", b"gXYZ", b"bXYZ"), map(xyz, primaries or ()), strict=False))
    table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, body in tags.items():
        table, data = table + name + struct.pack(">II", start + len(data), len(body)), data + body
    header = struct.pack(">I4xI", start + len(data), 0x02100000) + b"mntr" + (b"RGB " if primaries else b"GRAY")
    return ((header + b"XYZ " + bytes(12) + b"acsp").ljust(68, b"\0") + white[8:]).ljust(128, b"\0") + table + data


ADOBE_RGB = icc_profile(2.2, [(0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)])


@pytest.mark.parametrize(
    ("name", "mode", "stored", "profile", "shown"),
    [
        ("adobe.jpg", "RGB", (115, 199, 62), ADOBE_RGB, (30, 200, 40)),
        ("adobe.png", "RGBA", (115, 199, 62, 128), ADOBE_RGB, (142, 227, 147)),
        ("adobe-palette.png", "P", (115, 199, 62), ADOBE_RGB, (30, 200, 40)),
        ("linear-grey.png", "L", 55, icc_profile(1), (128, 128, 128)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_colour_profile_is_applied_once(tmp_path, name, mode, stored, profile, shown):
    Image.new(mode, (16, 16), stored).save(path := tmp_path / name, icc_profile=profile, quality=100)
    with Image.open(path) as opened:
        for image in (read := read_image(str(path)), *as_frames([opened, read], "image")):
            assert image.getpixel((8, 8)) == pytest.approx(shown, abs=5)


def test_an_srgb_profile_changes_nothing_and_a_damaged_one_warns(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    image.save(path := tmp_path / "a.png", icc_profile=srgb.tobytes())
    assert read_image(str(path)).tobytes() == image.tobytes()
    image.save(path, icc_profile=ADOBE_RGB[:100])
    with pytest.warns(Cosmos3Warning, match="a.png: has a colour profile that cannot be read"):
        assert read_image(str(path)).tobytes() == image.tobytes()


def test_a_wide_gamut_video_is_converted(tmp_path):
    """BT.2087's matrix takes linear BT.709 to BT.2020."""
    matrix = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    colour = np.array([90, 200, 110])
    linear = matrix @ ((colour / 255 + 0.099) / 1.099) ** (1 / 0.45)
    stored = np.full((1, 32, 48, 3), (255 * (1.099 * linear**0.45 - 0.099)).round(), np.uint8)
    path = save_video(tmp_path / "a.mp4", stored, "-vf", "setparams=color_primaries=bt2020", lossless=True)
    assert read_video(path, 1)[0].getpixel((8, 8)) == pytest.approx(tuple(colour), abs=3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mov", ("-c:v", "prores_ks", "-profile:v", "4444", "-pix_fmt", "yuva444p10le")),
        ("a.mov", ("-c:v", "qtrle")),
        ("a.webm", ("-c:v", "libvpx-vp9", "-pix_fmt", "yuva420p", "-lossless", 1)),
    ],
    ids=["ProRes 4444", "Animation", "VP9"],
)
def test_a_videos_transparent_pixels_are_white(tmp_path, name, options):
    cut_out, on_white = np.dstack([QUARTERS, np.full((32, 48), 255, np.uint8)]), QUARTERS.copy()
    cut_out[:16, :24, 3], on_white[:16, :24] = 0, 255
    source = ("-f", "rawvideo", "-pix_fmt", "rgba", "-s", "48x32", "-i", "-")
    ffmpeg(*source, *options, path := tmp_path / name, stdin=cut_out.tobytes() * 3)
    assert distance(np.stack(read_video(str(path), 3)), on_white) <= 4


@pytest.mark.parametrize("flip", ["-display_hflip", "-display_vflip"])
@pytest.mark.parametrize("degrees", [0, 90])
def test_a_mirrored_video_is_shown_as_a_player_shows_it(tmp_path, flip, degrees):
    stored = save_video(tmp_path / "a.mp4", [QUARTERS])
    ffmpeg("-display_rotation", degrees, flip, "-i", stored, "-c", "copy", path := tmp_path / "mirrored.mp4")
    (frame,) = read_video(str(path), 1)
    assert frame.size == ((32, 48) if degrees else (48, 32))
    assert distance(frame, play(path, frame.height, frame.width)[0]) <= 3


@pytest.mark.parametrize("saturation", [0, 1])
def test_saving_and_loading_does_not_darken_a_clip(tmp_path, saturation):
    ramps = np.stack(np.broadcast_arrays(np.arange(96), np.arange(64)[:, None] * 2, 150 - np.arange(96)), -1)
    frames = first = np.stack([(50 + ramps * saturation + ramps[..., :1] * (1 - saturation)).astype(np.uint8)] * 3)
    for _ in range(5):
        frames = np.stack(read_video(str(saved(tmp_path / "a.mp4", frames)), 3))
    assert np.abs((frames.astype(int) - first).mean((0, 1, 2))).max() < 0.7


# Floats


@pytest.mark.parametrize("fit", [cover, stretch])
@pytest.mark.parametrize(
    ("black", "white", "stray"), [(0, 1, 1.02), (0, 1, -0.05), (0, 1, 3), (-1, 1, 1.2), (0, 255, -4), (0, 255, 270)]
)
def test_a_stray_value_does_not_change_the_range_of_a_clip(fit, black, white, stray):
    clip = np.stack([QUARTERS] * 2) / 255 * (white - black) + black
    clip[1, 0, 0, 0] = stray
    for given in (clip, torch.from_numpy(clip).permute(0, 3, 1, 2)):
        with collect_warnings(warned := []):
            pixels = fit(as_frames(given, "video"), 32, 48)
        torch.testing.assert_close(pixels[0], fit([QUARTERS], 32, 48)[0])
        assert pixels.abs().max() <= 1 and len(warned) == 1 and f"taken for [{black}, {white}]" in warned[0]


@pytest.mark.parametrize(("levels", "first"), [((0.5, -1), 0.5), ((1, 255), 1 / 127.5 - 1)])
def test_a_part_of_a_clip_has_the_range_of_the_whole(levels, first):
    frames = as_frames([np.full((4, 4, 3), level, np.float16) for level in levels], "video")
    assert stretch(frames[:1], 4, 4).mean() == pytest.approx(first)


def test_frames_of_mixed_types_and_masks():
    frames = as_frames([Image.new("RGB", (4, 4), "white"), np.ones((4, 4, 3)), np.ones((4, 4, 3), bool)], "video")
    assert cover(frames, 4, 4).min() == 1


# Sound


def tone(path, layout, channels, gain=0.9, codec="pcm_s16le"):
    samples = (gain * np.sin(np.arange(4800) * 2 * np.pi / 48)).astype(np.float32).repeat(channels)
    ffmpeg("-f", "f32le", "-ar", 48000, "-ch_layout", layout, "-i", "-", "-c:a", codec, path, stdin=samples.tobytes())
    return str(path)


@pytest.mark.parametrize(
    ("layout", "stored", "wanted"), [("5.1", 6, 2), ("7.1", 8, 2), ("quad", 4, 1), ("stereo", 2, 1), ("mono", 1, 2)]
)
def test_a_downmix_keeps_its_level(tmp_path, layout, stored, wanted):
    sound = read_sound(tone(tmp_path / "a.wav", layout, stored), 48000, wanted, 4800)
    assert np.abs(sound - listen(tone(tmp_path / "b.wav", "stereo", 2), 48000)[:wanted]).max() < 1e-3


@pytest.mark.parametrize(("layout", "stored"), [("stereo", 2), ("5.1", 6)])
def test_floats_far_past_full_scale_are_turned_down(tmp_path, layout, stored):
    with pytest.warns(Cosmos3Warning, match="turned down"):
        sound = read_sound(tone(tmp_path / "a.wav", layout, stored, 32767, "pcm_f32le"), 48000, 2, 4800)
    assert np.abs(sound - np.sin(np.arange(4800) * 2 * np.pi / 48)).max() < 1e-3


# Frame rates


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize(("own", "fps"), [(10, 24), (12, 24), (10, 10)])
def test_a_faster_rate_repeats_the_frames_that_ffmpeg_does(tmp_path, name, own, fps):
    path = save_video(tmp_path / name, greys(20), fps=own, lossless=True)
    ffmpeg("-i", path, "-vf", f"fps={fps}", "-c:v", "ffv1", theirs := tmp_path / "theirs.mkv")
    expected = numbers(play(theirs, 32, 48)[0])
    assert numbers(video_frames(path, fps=fps)) == expected
    assert numbers(read_video(path, 4, "last", fps)) == expected[-4:]
    assert (video_timing(path).fps, video_timing(path, fps).fps) == (own, fps)


@pytest.mark.parametrize(("own", "fps", "kept"), [(36, 12, range(0, 25, 3)), (30, 7, [0, 4, 9, 13, 17, 21])])
def test_a_slower_rate_keeps_the_nearest_frames(tmp_path, own, fps, kept):
    assert numbers(video_frames(save_video(tmp_path / "a.mp4", greys(25), fps=own), fps=fps)) == list(kept)


def test_a_variable_rate_is_resampled_by_its_timestamps(tmp_path):
    path = save_video(tmp_path / "a.mp4", greys(10), "-vf", "select='not(between(n,2,4))'", "-fps_mode", "vfr")
    assert numbers(video_frames(path, fps=10)) == [0, 1, 1, 1, 1, 5, 6, 7, 8, 9]
    path = animation(tmp_path / "a.webp", 4, duration=[100, 300, 100, 100])
    assert numbers(video_frames(path, fps=10)) == [0, 1, 1, 1, 2, 3]


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.avif", "a.gif"])
def test_a_still_is_told_from_an_animation_by_its_content(tmp_path, name):
    assert [picture_kind(animation(tmp_path / name, count)) for count in (1, 3)] == ["image", "video"]
