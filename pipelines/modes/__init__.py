"""A request's `mode` says what it takes and makes. It usually follows from the inputs.

| `mode` | Takes | Makes |
|---|---|---|
| `text2image`, `text2video` | a prompt | an image, or a video |
| `image2image` | an image | an edited image |
| `image2video` | an image | the video that follows it |
| `video2video` | a video's first or last frames | the video that follows them |
| `audio_image2video` | an image and `sound_path` | a video that suits the sound |
| `forward_dynamics` | a frame and actions | the video of what they do |
| `inverse_dynamics` | a video | the actions that led to it |
| `policy` | a frame | actions, and their video |

`enable_sound` adds sound to a video that starts from text, an image or a video. Every mode works with every precision
policy, with `pass_budget` and with LoRA.
"""

from cosmos3.errors import InputError
from cosmos3.pipelines.modes.action import ActionMode, ForwardDynamics, InverseDynamics
from cosmos3.pipelines.modes.causal import CausalTransfer
from cosmos3.pipelines.modes.causal_actions import CausalActions
from cosmos3.pipelines.modes.mode import Mode, Simulator
from cosmos3.pipelines.modes.scene import EditMode, SceneMode
from cosmos3.pipelines.modes.transfer import TransferMode
from cosmos3.request.locations import IMAGE_SUFFIXES, VIDEO_SUFFIXES, kind_by_name, media_kind
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import ACTION_MODES, HINTS, Request
from cosmos3.request.sources import ConfigSource

# Each with the kinds of `vision_path` that it starts from.
FORWARD_DYNAMICS = ForwardDynamics("image", "video", is_chained=True)
MODES: dict[str, Mode] = {
    "text2image": SceneMode(None),
    "image2image": EditMode("image"),
    "text2video": SceneMode(None, is_chained=True),
    "image2video": SceneMode("image", is_chained=True),
    "video2video": SceneMode("video", is_chained=True),
    "audio_image2video": SceneMode("image"),
    "forward_dynamics": FORWARD_DYNAMICS,
    "inverse_dynamics": InverseDynamics("video"),
    "policy": ActionMode("image", "video"),
}
TRANSFER = TransferMode()  # Under any of those names, if a hint is set.
CAUSAL_ACTIONS = CausalActions()
CAUSAL_TRANSFER = CausalTransfer()


def mode_of(request: Request) -> Mode:
    if request.latent_chunk_size is not None:
        return CAUSAL_TRANSFER if request.hints else CAUSAL_ACTIONS
    return TRANSFER if request.hints else MODES[request.mode]


def only_mode(model: ModelProfile) -> CausalActions | CausalTransfer | None:
    """That of a checkpoint which was trained for one mode, and has none of `MODES`."""
    if model.causal.chunk_size is None:
        return None
    return CAUSAL_TRANSFER if model.required_hints else CAUSAL_ACTIONS


def simulator_for(model: ModelProfile) -> Simulator:
    """The mode of a rollout's steps on this checkpoint."""
    mode = only_mode(model) or FORWARD_DYNAMICS
    if not isinstance(mode, Simulator):
        raise InputError(f"{model.name} follows a control video, not actions. Call the pipeline.")
    return mode


def choose_mode(said: ConfigSource, model: ModelProfile, in_memory: str | None) -> tuple[str, Mode]:
    """Its name, which follows from the input unless it is set, and the mode."""
    kind = _input_kind(said) or in_memory
    hints = [name for name in HINTS if name in said.fields]
    if mode := only_mode(model):
        return mode.choose_name(said, model, kind, hints), mode
    medium = "image" if said.fields.get("num_frames") == 1 and kind != "video" else "video"
    name = said.fields.get("mode", f"{kind or 'text'}2{medium}")
    if hints and name in ACTION_MODES:
        raise said.error(hints[0], f"is a transfer hint, which {name} cannot follow. Remove it, or change mode.")
    if hints:
        return name, TRANSFER
    wanted = MODES[name].starts_from
    if kind not in wanted:
        fix = f"Give it one {' or '.join(filter(None, wanted))}" if wanted[0] else "Remove it"
        path = said.fields.get("vision_path", "not set")
        raise said.error("vision_path", f"is {path}, which does not suit {name}. {fix}, or change mode.")
    return name, MODES[name]


def _input_kind(said: ConfigSource) -> str | None:
    path = said.fields.get("vision_path")
    if path is None:
        return None
    kind = media_kind(path)
    if kind is None:
        suffixes = ", ".join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
        raise said.error("vision_path", f"is {path}, but must end in one of {suffixes}.")
    # Under a mode that asks for it, a still GIF is a video of one frame, and an animated WebP its first frame.
    asked = MODES.get(said.fields.get("mode", ""))
    return kind if asked is None or kind in asked.starts_from else kind_by_name(path)
