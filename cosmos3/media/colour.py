"""Converting between stored colours and the 8-bit sRGB that a viewer shows."""

import functools
import gc
import io
from collections.abc import Iterator

import av
import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageOps

from cosmos3.errors import warn

# swscale's fast paths round down, by a level or two on each trip through YUV, and differ between processors.
SCALE = "scale=flags=bilinear+full_chroma_int+accurate_rnd+bitexact"
UNTAG = "setparams=color_trc=unknown:color_primaries=unknown"  # swscale refuses some curves, though it applies none.
HDR_CURVES = (16, 18)  # FFmpeg's codes for PQ and HLG.
WIDE_PRIMARIES = {9: "bt2020", 11: "smpte431", 12: "smpte432"}  # The last two are P3.
BAND_PIXELS = 2**18


def bands(height: int, width: int) -> Iterator[slice]:
    """Runs of rows. A large picture is converted and widened by one at a time."""
    rows = max(BAND_PIXELS // width, 1)
    return (slice(top, min(top + rows, height)) for top in range(0, height, rows))


def as_viewed(image: Image.Image, name: str = "An image", in_place: bool = False) -> Image.Image:
    """A copy in 8-bit sRGB that looks as the image does in a viewer. With `in_place`, `image` may be used up for it."""
    image.load()
    if in_place:
        ImageOps.exif_transpose(image, in_place=True)
    elif image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    boxes = [(0, rows.start, image.width, rows.stop) for rows in bands(image.height, image.width)]
    white = transform = None
    if image.mode.startswith(("I", "F")):  # Deep greys, which `convert` would clip.
        most = 65535 if "16" in image.mode else max(np.nan_to_num(np.asarray(image.crop(box))).max() for box in boxes)
        white = next((level for level in (1, 255) if most <= level), 65535)
    profile = image.info.get("icc_profile")
    try:
        if profile and image.mode != "LAB":
            transform = _to_srgb(profile)
    except (OSError, KeyError, ImageCms.PyCMSError):
        warn(f"{name}: has a colour profile that cannot be read, so it is taken for sRGB. Save it again as sRGB.")
    # Other formats keep their decoder's buffers for as long as the image lives.
    viewed = image if in_place and (image.format, image.mode) == ("JPEG", "RGB") else Image.new("RGB", image.size)
    for box in boxes:
        viewed.paste(_band_as_viewed(image.crop(box), white, transform), box)
    viewed.info = {}  # Or a second call would convert again.
    return viewed


def _band_as_viewed(band: Image.Image, white: int | None, transform: ImageCms.ImageCmsTransform | None) -> Image.Image:
    if white is not None:
        band = Image.fromarray((np.nan_to_num(np.asarray(band)) / white * 255).round().clip(0, 255).astype(np.uint8))
    alpha = None
    if band.has_transparency_data:
        band = band.convert("RGBA")
        alpha = band.getchannel("A")
    band = transform.apply(band.convert(transform.input_mode)) if transform else band.convert("RGB")
    # What lies under transparent pixels is arbitrary; viewers show white.
    return band if alpha is None else Image.composite(band, Image.new("RGB", band.size, "white"), alpha)


@functools.lru_cache(8)
def _to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB but for rounding, as most are."""
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    mode = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}[source.profile.xcolor_space.strip()]
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    colours = Image.fromarray(np.mgrid[:256:51, :256:51, :256:51].T.reshape(1, -1, 3).astype(np.uint8)).convert(mode)
    moved = np.asarray(ImageChops.difference(transform.apply(colours), colours.convert("RGB")))
    return transform if moved.max() > 1 else None


def frame_as_viewed(frame: av.VideoFrame, primaries: int) -> Image.Image:
    """`primaries` is FFmpeg's code. HDR is not tone-mapped."""
    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    layout = "rgba" if has_alpha else "rgb24"
    image = Image.fromarray(_filtered(frame, UNTAG, SCALE, f"format={layout}").to_ndarray())
    if primaries in WIDE_PRIMARIES:
        narrow = f"colorspace=all=bt709:iall=bt709:iprimaries={WIDE_PRIMARIES[primaries]}"  # It takes only YUV.
        narrowed = _filtered(as_yuv(np.asarray(image.convert("RGB")), "yuv444p12le"), narrow, SCALE, "format=rgb24")
        image = Image.merge(image.mode, (*narrowed.to_image().split(), *image.split()[3:]))
    return as_viewed(image) if image.mode == "RGBA" else image


def as_yuv(pixels: np.ndarray, layout: str, matrix: str = "bt709") -> av.VideoFrame:
    """uint8 `[height, width, 3]` to YUV in limited range, with chroma between the pixels."""
    frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
    return _filtered(frame, f"{SCALE}:out_color_matrix={matrix}:out_range=tv:out_chroma_loc=center", f"format={layout}")


def _filtered(frame: av.VideoFrame, *filters: str) -> av.VideoFrame:
    """In place of `VideoFrame.reformat`, which in av 14 takes every video for BT.601."""
    graph = av.filter.Graph()
    stored = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
    try:
        source = graph.add("buffer", f"{stored}:colorspace={frame.colorspace}:range={frame.color_range}")
        graph.link_nodes(source, *(graph.add(*text.split("=", 1)) for text in filters), graph.add("buffersink"))
        graph.configure()
        graph.vpush(frame)
        return graph.vpull()
    finally:
        # A graph and its filters refer to each other, and it has no `close`. Left to the garbage collector, dozens
        # would live on, each with its threads and a frame.
        for held in gc.get_referents(graph):
            if isinstance(held, dict | list):
                held.clear()
