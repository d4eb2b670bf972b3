"""The frame sizes that Cosmos3 was trained on."""

from dataclasses import dataclass

ASPECT_RATIOS = ("1,1", "4,3", "3,4", "16,9", "9,16")

# Per tier: the square's side, then the short and long sides at 4:3 and at 16:9.
_SIDES = {
    "256": (256, (256, 320), (192, 320)),
    "480": (640, (544, 736), (480, 832)),
    "704": (960, (832, 1088), (704, 1280)),
    "720": (960, (832, 1104), (720, 1280)),
    "768": (1024, (880, 1184), (768, 1360)),
}

# (height, width) by tier and aspect ratio.
SIZES: dict[str, dict[str, tuple[int, int]]] = {
    tier: dict(zip(ASPECT_RATIOS, ((side, side), classic, classic[::-1], wide, wide[::-1]), strict=True))
    for tier, (side, classic, wide) in _SIDES.items()
}

PORTRAIT_CANVAS = (768, 512)  # At tier 480 the framework also pads observations to this, which it calls "2,3".
EDIT_SIDE, EDIT_MULTIPLE = 512, 32
ADVISED_FRAMES = {"256": (24, 400), "480": (24, 300), "720": (24, 200), "768": (24, 200)}  # By NVIDIA's framework.


@dataclass(frozen=True)
class TrainedSize:
    height: int
    width: int
    fewest_frames: int
    most_frames: int


def nvidia_sizes(largest_tier: str) -> tuple[TrainedSize, ...]:
    tiers = [tier for tier in ADVISED_FRAMES if int(tier) <= int(largest_tier)]
    return tuple(TrainedSize(*SIZES[tier]["16,9"], *ADVISED_FRAMES[tier]) for tier in tiers)


def nearest_aspect_ratio(height: int, width: int) -> str:
    def distance(name: str) -> float:
        across, down = name.split(",")
        return abs(int(across) / int(down) - width / height)

    return min(ASPECT_RATIOS, key=distance)


def nearest_canvas(tier: str, height: int, width: int, with_portrait: bool = False) -> tuple[int, int]:
    sizes = [*SIZES[tier].values(), *([PORTRAIT_CANVAS] if with_portrait and tier == "480" else [])]
    return min(sizes, key=lambda size: abs(size[0] / size[1] - height / width))


def tier_of(height: int, width: int) -> str:
    """The one that NVIDIA's framework puts a picture in."""
    if (height, width) in SIZES["768"].values():
        return "768"
    return next((tier for tier in ("256", "480", "720") if min(height, width) <= _SIDES[tier][0]), "768")


def edit_size(height: int, width: int) -> tuple[int, int]:
    """The size at which image2image works on an image, unless it is told another."""
    scale = EDIT_SIDE / max(height, width)
    rows, columns = (max(int(side * scale) // EDIT_MULTIPLE, 1) * EDIT_MULTIPLE for side in (height, width))
    return rows, columns
