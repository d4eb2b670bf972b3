"""Frame rates: the clip keeps its input's unless `fps` is set, and no video changes its speed unannounced."""

import math

from cosmos3.errors import InputError, warn
from cosmos3.media.read import video_timing
from cosmos3.request.rules.pending import ModelProfile
from cosmos3.request.schema import Request
from cosmos3.request.sources import media_kind

MAX_FPS = 1000
SAME_RATE = 0.01  # 29.97 passes for 30.
# The defaults of the data sets in NVIDIA's framework.
TRAINED_FPS = {
    name: fps
    for names, fps in (
        ("fractal", 3),
        ("bridge_orig_lerobot", 5),
        ("umi robomind-franka robomind-franka-dual robomind-ur agibotworld", 10),
        ("droid_lerobot hand_pose", 15),
        ("libero", 20),
    )
    for name in names.split()
}


def settle_rate(request: Request, model: ModelProfile) -> Request:
    files = {path: video_timing(path) for path in request.played_paths if media_kind(path) == "video"}
    timings = {path: timing for path, timing in files.items() if len(timing.shown) > 1}
    if not timings:
        if request.resample_video:
            warn(f"{request.name}: resample_video has no effect, as no video file is played.")
        if files and "fps" not in request.model_fields_set:  # One frame has no rate, so the default holds after all.
            return request.model_copy(update={"fps": model.defaults.fields.get("fps", request.fps)})
        return request
    first, is_set = next(iter(timings)), "fps" in request.model_fields_set
    if not is_set or (request.hints and first == request.vision_path and not request.resample_video):
        if (fps := timings[first].fps) > MAX_FPS:
            raise InputError(f"{first}: has {fps:g} fps, over the limit of {MAX_FPS}. Set fps and resample_video.")
        if is_set and request.fps != fps:
            warn(f"{request.name}: fps has no effect in transfer with a vision_path, which has {fps:g}.")
        request = request.model_copy(update={"fps": fps})
        if request.mode == "inverse_dynamics":
            _compare_with_training(first, request, model)
    for path, timing in timings.items():
        if _differ(timing.fps, request.fps) and not request.resample_video:
            warn(
                f"{path}: has {timing.fps:g} fps, but is played at {request.fps:g}, so "
                f"{request.fps / timing.fps:.2g}x as fast. To keep its speed, set resample_video."
            )
    return request


def _compare_with_training(path: str, request: Request, model: ModelProfile) -> None:
    """A row is the motion between two frames, so its size depends on the rate."""
    policy = model.action_defaults.fields
    stated = model.defaults.fields | (policy if policy.get("domain_name") == request.domain_name else {})
    if (trained := stated.get("fps", TRAINED_FPS.get(request.domain_name or ""))) and _differ(trained, request.fps):
        warn(
            f"{path}: has {request.fps:g} fps, but the model learned these actions at {trained:g}, so a row covers "
            f"{trained / request.fps:.2g}x the usual time. Set fps to {trained:g} and resample_video."
        )


def _differ(one: float, other: float) -> bool:
    return not math.isclose(one, other, rel_tol=SAME_RATE)
