"""What to generate. Python, files, flags and HTTP all end in a `Request`; docs/requests.md describes each field."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, JsonValue

from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.quant.tuned import TunedPolicy, write_policy
from cosmos3.request.types import (
    MAX_FRAMES,
    MAX_STEPS,
    DurationTemplate,
    Integer,
    Interval,
    Name,
    Number,
    ResolutionTemplate,
    Side,
    Text,
    spelled,
    with_comma,
)

Mode = Literal[
    "text2image", "text2video", "image2video", "video2video", "forward_dynamics", "inverse_dynamics", "policy"
]
ACTION_MODES = ("forward_dynamics", "inverse_dynamics", "policy")
Tier = Annotated[Literal["256", "480", "704", "720", "768"], spelled(**{f"{n}p": str(n) for n in (256, 480, 720)})]
ViewPoint = Literal["ego_view", "third_person_view", "wrist_view", "concat_view"]


class Request(BaseModel):
    """One sample with every default filled in, so that it means the same behind any door."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name = "sample"
    mode: Annotated[Mode, spelled(wam="policy")]
    prompt: Text = ""
    negative_prompt: Text = ""
    seed: Annotated[Integer, Field(ge=0, lt=2**64)] | None = None  # None: the caller brought the noise.
    noise_source: Annotated[Literal["torch", "numpy"], spelled()]

    num_frames: Annotated[Integer, Field(gt=0, le=MAX_FRAMES)]
    height: Side | None = None  # None until the media is read, in modes that take their size from it.
    width: Side | None = None
    fps: Annotated[Number, Field(gt=0, le=1000)] = 24.0
    aspect_ratio: Annotated[Literal["1,1", "4,3", "3,4", "16,9", "9,16"], with_comma] | None = None

    num_inference_steps: Annotated[Integer, Field(gt=0, le=MAX_STEPS)]
    guidance_scale: Annotated[Number, Field(ge=0, le=100)]
    guidance_interval: Interval | None = None
    normalize_cfg: bool = False
    sigma_grid: Annotated[Literal["scheduler", "native"], spelled()]
    flow_shift: Annotated[Number, Field(gt=0, le=1000)] | None = None  # None: the scheduler's own.
    scheduler: dict[str, JsonValue] | None = None  # A diffusers scheduler's config; None: the checkpoint's.

    use_system_prompt: bool
    prompt_format: Annotated[Literal["diffusers", "framework"], spelled()]
    add_duration_template: bool
    add_resolution_template: bool
    negative_metadata_mode: Annotated[Literal["none", "same", "inverse"], spelled()]
    duration_template: DurationTemplate | None = None
    resolution_template: ResolutionTemplate | None = None
    inverse_duration_template: DurationTemplate | None = None
    inverse_resolution_template: ResolutionTemplate | None = None

    vision_path: Text | None = None
    condition_frame_indexes_vision: tuple[Annotated[Integer, Field(ge=0)], ...] = ()
    condition_video_keep: Annotated[Literal["first", "last"], spelled()] = "first"
    video_fit: Annotated[Literal["stretch", "crop"], spelled()]

    enable_sound: bool = False

    domain_name: Annotated[Text, spelled()] | None = None
    action_path: Text | None = None
    action_chunk_size: Annotated[Integer, Field(gt=0, lt=MAX_FRAMES)] | None = None
    raw_action_dim: Annotated[Integer, Field(gt=0)] | None = None
    image_size: Tier | None = None
    view_point: Annotated[ViewPoint, spelled()] | None = None

    policy: InstanceOf[Cosmos3MixedPrecisionConfig] | InstanceOf[TunedPolicy] | None = None  # None: dense weights.
    lora_path: Text | None = None
    lora_scale: Number = 1.0
    attention_8bit: bool = False
    step_cache: Annotated[Number, Field(ge=0, le=10)] = 0.0

    video_save_quality: Annotated[Integer, Field(ge=0, le=10)] = 10
    image_save_quality: Annotated[Integer, Field(ge=0, le=100)] = 95
    extra: dict[str, JsonValue] = {}

    @property
    def size(self) -> tuple[int, int]:
        assert self.height is not None and self.width is not None, "The size is known once the media is read."
        return self.height, self.width

    def to_fields(self) -> dict[str, Any]:
        """The request as a sample file would hold it."""
        return self.model_dump(mode="json", exclude={"policy"}) | (write_policy(self.policy) if self.policy else {})


class Shorthand(BaseModel):
    """Fields that stand for others, and are gone once a request is resolved."""

    resolution: Tier | None = None
    prompt_path: Text | None = None
    negative_prompt_file: Text | None = None
    negative_prompt_keep_metadata: bool | None = None
    defaults_file: Text | None = None
    num_outputs: Annotated[Integer, Field(gt=0, le=1000)] | None = None
