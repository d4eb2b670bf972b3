"""Converting between stored colours and the 8-bit sRGB that a viewer shows."""

import functools
import io

import av
import numpy as np
from PIL import Image, ImageChops, ImageCms, ImageOps

from cosmos3.errors import warn

# swscale's fast paths round down, by a level or two on each trip through YUV, and differ between processors.
SCALE = "scale=flags=bilinear+full_chroma_int+accurate_rnd+bitexact"
UNTAG = "setparams=color_trc=unknown:color_primaries=unknown"  # swscale refuses some curves, though it applies none.
HDR_CURVES = (16, 18)  # FFmpeg's codes for PQ and HLG.
WIDE_PRIMARIES = {9: "bt2020", 11: "smpte431", 12: "smpte432"}  # The last two are P3.


def as_viewed(image: Image.Image, name: str = "An image") -> Image.Image:
    """A copy in 8-bit sRGB that looks as the image does in a viewer."""
    image = ImageOps.exif_transpose(image)
    profile = image.info.pop("icc_profile", None)  # Or a second call would convert again.
    if image.mode.startswith(("I", "F")):  # Deep greys, which `convert` would clip.
        levels = np.nan_to_num(np.asarray(image))
        white = 65535 if "16" in image.mode or levels.max() > 255 else 255 if levels.max() > 1 else 1
        image = Image.fromarray((levels / white * 255).round().clip(0, 255).astype(np.uint8))
    alpha = (image := image.convert("RGBA")).getchannel("A") if image.has_transparency_data else None
    try:
        if profile and image.mode != "LAB" and (transform := to_srgb(profile)):
            mode = transform.input_mode
            image = transform.apply(image if image.mode == mode else image.convert(mode))
    except (OSError, KeyError, ImageCms.PyCMSError):
        warn(f"{name}: has a colour profile that cannot be read, so it is taken for sRGB. Save it again as sRGB.")
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha is not None:  # What lies under transparent pixels is arbitrary; viewers show white.
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info.pop("icc_profile", None)
    return image


@functools.lru_cache(8)
def to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB but for rounding, as most are."""
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    mode = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}[source.profile.xcolor_space.strip()]
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    colours = Image.fromarray(np.mgrid[:256:51, :256:51, :256:51].T.reshape(1, -1, 3).astype(np.uint8)).convert(mode)
    moved = np.asarray(ImageChops.difference(transform.apply(colours), colours.convert("RGB")))
    return transform if moved.max() > 1 else None


def has_alpha(layout: av.VideoFormat) -> bool:
    return layout.has_palette or any(component.is_alpha for component in layout.components)


def frame_as_viewed(frame: av.VideoFrame, primaries: int) -> Image.Image:
    """`primaries` is FFmpeg's code. HDR is not tone-mapped."""
    layout = "rgba" if has_alpha(frame.format) else "rgb24"
    image = Image.fromarray(_filtered(frame, UNTAG, SCALE, f"format={layout}").to_ndarray())
    if primaries in WIDE_PRIMARIES:
        narrow = f"colorspace=all=bt709:iall=bt709:iprimaries={WIDE_PRIMARIES[primaries]}"  # It takes only YUV.
        narrowed = _filtered(as_yuv(np.asarray(image.convert("RGB")), "yuv444p12le"), narrow, SCALE, "format=rgb24")
        image = Image.merge(image.mode, (*narrowed.to_image().split(), *image.split()[3:]))
    return as_viewed(image) if image.mode == "RGBA" else image


def as_yuv(pixels: np.ndarray, layout: str) -> av.VideoFrame:
    """uint8 `[height, width, 3]` to BT.709 in limited range, with chroma between the pixels."""
    frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
    return _filtered(frame, f"{SCALE}:out_color_matrix=bt709:out_range=tv:out_chroma_loc=center", f"format={layout}")


def _filtered(frame: av.VideoFrame, *filters: str) -> av.VideoFrame:
    """In place of `VideoFrame.reformat`, which in av 14 takes every video for BT.601."""
    graph = av.filter.Graph()
    stored = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
    source = graph.add("buffer", f"{stored}:colorspace={frame.colorspace}:range={frame.color_range}")
    graph.link_nodes(source, *(graph.add(*text.split("=", 1)) for text in filters), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()
