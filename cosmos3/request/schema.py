"""What to generate. Python, files, flags and HTTP all end in a `Request`; docs/requests.md describes each field.

Users write the fields flat, and records hold them so. Inside, each belongs to a part, such as `request.sampling`.
"""

import math
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, InstanceOf, model_validator

from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.quant.tuned import TunedPolicy, write_policy
from cosmos3.request.embodiments import Embodiment, embodiment_of
from cosmos3.request.types import (
    FRAME_STRIDE,
    MAX_CHUNKS,
    MAX_FRAMES,
    MAX_REMEMBERED_FRAMES,
    MAX_STEPS,
    DurationTemplate,
    FrameCount,
    Index,
    Integer,
    Interval,
    JsonObject,
    Name,
    Number,
    ResolutionTemplate,
    Rows,
    Side,
    Text,
    spelled,
    with_comma,
)

ModeName = Literal[
    "text2image", "image2image", "text2video", "image2video", "video2video", "audio_image2video",
    "forward_dynamics", "inverse_dynamics", "policy",
]  # fmt: skip
Preset = Literal["diffusers", "framework", "vllm-omni"]
Tier = Annotated[Literal["256", "480", "704", "720", "768"], spelled(**{f"{n}p": str(n) for n in (256, 480, 720)})]
ViewPoint = Literal["ego_view", "third_person_view", "wrist_view", "concat_view", "top_down_2d_view", "video_game_view"]
Normalization = Literal["quantile", "quantile_rot", "meanstd", "minmax", "none"]
Strength = Literal["very_low", "low", "medium", "high", "very_high"]
StepIndices = Annotated[tuple[Index, ...], Field(max_length=MAX_STEPS + 1)]
Part = TypeVar("Part", bound="RequestPart")

ACTION_MODES = ("forward_dynamics", "inverse_dynamics", "policy")
HINTS = ("edge", "blur", "depth", "seg", "wsm")  # In the order in which the model reads them.
SKIP_FIELDS = ("pass_budget", "sea_cache")
MEDIA_FIELDS = ("vision_path", "sound_path", "action_path", "action_stats_path", "lora_path")


class Hint(BaseModel):
    """Names a control video for transfer, or says how to compute one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    control_path: Text | None = None
    weight: Annotated[Number, Field(ge=0, validation_alias=AliasChoices("weight", "control_weight"))] = 1.0

    @model_validator(mode="before")
    @classmethod
    def _as_written(cls, value: Any) -> Any:
        """`true` stands for an empty hint, and a text for its `control_path`."""
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if item is not None}
        if isinstance(value, str):
            return {"control_path": value}
        return {} if value is True else value


class EdgeHint(Hint):
    preset_edge_threshold: Annotated[Strength, spelled()] = "medium"


class BlurHint(Hint):
    preset_blur_strength: Annotated[Strength | Literal["none"], spelled()] = "medium"


class RequestPart(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    name: Name = "sample"  # Every part has the sample's, for its messages.

    @classmethod
    def own_fields(cls) -> tuple[str, ...]:
        return tuple(name for name in cls.model_fields if name != "name")

    def with_fields(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class ClipPart(RequestPart):
    mode: Annotated[ModeName, spelled(wam="policy")]
    preset: Annotated[Preset, spelled()] | None = None  # Whose defaults filled the fields that were not given.
    num_frames: FrameCount  # In transfer and inverse dynamics, one chunk's until the media is read.
    height: Side | None = None  # None until the media is read, in modes that take their size from it.
    width: Side | None = None
    fps: Annotated[Number, Field(gt=0, le=1000)] = 24.0
    aspect_ratio: Annotated[Literal["1,1", "4,3", "3,4", "16,9", "9,16"], with_comma] | None = None
    vision_path: Text | None = None
    condition_frame_indexes_vision: tuple[Index, ...] = ()
    condition_video_keep: Annotated[Literal["first", "last"], spelled()] = "first"
    video_fit: Annotated[Literal["stretch", "crop"], spelled()]
    resample_video: bool = False
    enable_sound: bool = False
    sound_path: Text | None = None

    @property
    def size(self) -> tuple[int, int]:
        assert self.height is not None and self.width is not None, "The size is known once the media is read."
        return self.height, self.width

    @property
    def latent_frames(self) -> int:
        return 1 + math.ceil((self.num_frames - 1) / FRAME_STRIDE)


class PromptPart(RequestPart):
    prompt: Text = ""
    chunk_prompts: Annotated[tuple[Text, ...], Field(max_length=MAX_CHUNKS)] = ()  # The last serves all later chunks.
    negative_prompt: Text = ""
    use_system_prompt: bool
    prompt_format: Annotated[Preset, spelled()]
    add_duration_template: bool
    add_resolution_template: bool
    negative_metadata_mode: Annotated[Literal["none", "same", "inverse"], spelled()]
    duration_template: DurationTemplate | None = None
    resolution_template: ResolutionTemplate | None = None
    inverse_duration_template: DurationTemplate | None = None
    inverse_resolution_template: ResolutionTemplate | None = None

    @property
    def prompts(self) -> tuple[str, ...]:
        return self.prompt, *self.chunk_prompts

    def prompt_of(self, chunk: int) -> str:
        return self.prompts[: chunk + 2][-1]


class SamplingPart(RequestPart):
    seed: Annotated[Integer, Field(ge=0, lt=2**64)] | None = None  # None: the caller brought the noise.
    noise_source: Annotated[Literal["torch", "numpy"], spelled()]
    num_inference_steps: Annotated[Integer, Field(gt=0, le=MAX_STEPS)]
    guidance_scale: Annotated[Number, Field(ge=0, le=100)]
    guidance_interval: Interval | None = None
    control_guidance: Annotated[Number, Field(ge=0, le=100)] = 1.0
    control_guidance_interval: Interval | None = None
    normalize_cfg: bool = False
    sigma_grid: Annotated[Literal["scheduler", "native"], spelled()]
    flow_shift: Annotated[Number, Field(ge=0.01, le=1000)] | None = None  # None: the scheduler's own.
    scheduler: JsonObject | None = None  # A diffusers scheduler's config; None: the checkpoint's.

    @property
    def num_branches(self) -> int:
        """Of guidance, in the steps that have the most."""
        return 1 + (self.guidance_scale != 1) + (self.control_guidance != 1)


class StochasticPart(RequestPart):
    """Random steps, with their log-probabilities. The names are SGLang's."""

    rollout: bool = False
    rollout_sde_type: Annotated[Literal["sde", "cps", "ode"], spelled()] = "sde"
    rollout_noise_level: Annotated[Number, Field(ge=0, le=10)] = 0.7
    rollout_log_prob_no_const: bool = False
    rollout_sde_step_indices: StepIndices | None = None  # None: all.
    rollout_return_step_indices: StepIndices | None = None


class ActionPart(RequestPart):
    domain_name: Annotated[Text, spelled()] | None = None
    domain_id: Index | None = None  # Needed only for a robot of the user's own.
    action_path: Text | None = None
    actions: Rows | None = None
    action_state: Rows | None = None  # Given rows before the chunk; the last is the robot's state at the first frame.
    action_stats_path: Text | None = None  # If set, actions are raw, in and out.
    action_normalization: Annotated[Normalization, spelled()] | None = None
    action_caption: Annotated[Literal["json", "text"], spelled()] = "json"
    action_chunk_size: Annotated[Integer, Field(gt=0, lt=MAX_FRAMES)] | None = None
    raw_action_dim: Annotated[Integer, Field(gt=0)] | None = None
    image_size: Tier | None = None
    action_canvas: Annotated[Literal["tier", "size"], spelled()] = "tier"  # "size": `height` and `width`, unpadded.
    view_point: Annotated[ViewPoint, spelled()] | None = None
    view_description: Text | None = None

    @property
    def embodiment(self) -> Embodiment:
        assert self.domain_name is not None, "Only action modes have one."
        return embodiment_of(self.domain_name, self.domain_id)


class TransferPart(RequestPart):
    """Long clips take the three fields about chunks too."""

    edge: EdgeHint | None = None
    blur: BlurHint | None = None
    depth: Hint | None = None
    seg: Hint | None = None
    wsm: Hint | None = None
    control_attention: Annotated[Literal["joint", "weighted"], spelled()] | None = None
    num_video_frames_per_chunk: FrameCount | None = None  # None: one chunk.
    num_conditional_frames: Index | None = None
    max_frames: Annotated[Integer, Field(gt=0)] | None = None
    num_first_chunk_conditional_frames: Index | None = None
    share_vision_temporal_positions: bool | None = None
    emphasize_control_in_prompt: bool | None = None
    show_control_condition: bool | None = None
    show_input: bool | None = None

    @property
    def hints(self) -> dict[str, Hint]:
        """A request with any is a transfer."""
        return {name: hint for name in HINTS if (hint := getattr(self, name)) is not None}

    @property
    def control_weights(self) -> tuple[float, ...]:
        """Each hint's share of the attention. Empty if all attend jointly, as a single one always does."""
        weights = [hint.weight for hint in self.hints.values()]
        is_weighted = self.control_attention == "weighted" and len(weights) > 1
        return tuple(weight / sum(weights) for weight in weights) if is_weighted else ()


class CausalPart(RequestPart):
    """In latent frames."""

    latent_chunk_size: Annotated[Integer, Field(gt=0)] | None = None
    window_frames: Annotated[Integer, Field(gt=1, le=MAX_FRAMES)] | None = None  # None: every frame is remembered.
    sink_frames: Index | None = None


class SpeedPart(RequestPart):
    """Beside the policy, what trades exactness for speed. Each is off by default."""

    pass_budget: Annotated[Number, Field(gt=0, le=1)] = 1.0
    sea_cache: Annotated[Number, Field(ge=0, le=10)] = 0.0
    attention_8bit: bool = False
    attention_backend: Annotated[Literal["auto", "cudnn", "flash", "fa3", "fa4", "sage"], spelled()] = "auto"
    sparse_attention: bool = False
    dense_attention_layers: tuple[Index, ...] = ()  # They stay exact under sparse attention.

    @property
    def speedups(self) -> dict[str, Any]:
        """Those that are on."""
        return self.model_dump(mode="json", include=set(SPEEDUP_FIELDS), exclude_defaults=True)


SPEEDUP_FIELDS = SpeedPart.own_fields()
NO_SPEEDUPS = {name: SpeedPart.model_fields[name].default for name in SPEEDUP_FIELDS}


# A record lists the parts' fields from the last base to the first.
class Request(SpeedPart, CausalPart, TransferPart, ActionPart, StochasticPart, SamplingPart, PromptPart, ClipPart):
    """One sample with every default filled in, so that it means the same behind any entry point."""

    policy: InstanceOf[Cosmos3MixedPrecisionConfig] | InstanceOf[TunedPolicy] | None = None  # None: dense weights.
    guidance_rounding: Annotated[Literal["auto", "paired", "separate"], spelled()] = "auto"
    lora_path: Text | None = None
    lora_scale: Number = 1.0
    video_save_quality: Annotated[Integer, Field(ge=0, le=10)] = 10
    image_save_quality: Annotated[Integer, Field(ge=0, le=100)] = 95
    extra: JsonObject = {}

    @property
    def prompting(self) -> PromptPart:
        return self._part(PromptPart)

    @property
    def sampling(self) -> SamplingPart:
        return self._part(SamplingPart)

    @property
    def stochastic(self) -> StochasticPart:
        return self._part(StochasticPart)

    @property
    def action(self) -> ActionPart:
        return self._part(ActionPart)

    @property
    def speed(self) -> SpeedPart:
        return self._part(SpeedPart)

    @property
    def media_paths(self) -> dict[str, str]:
        """Every file that the request reads, by field."""
        paths = {name: getattr(self, name) for name in MEDIA_FIELDS}
        paths |= {f"{name}.control_path": hint.control_path for name, hint in self.hints.items()}
        return {name: path for name, path in paths.items() if path is not None}

    @property
    def played_paths(self) -> list[str]:
        """The files whose frames lie on the clip's clock. Unless `fps` is set, the first video among them sets it."""
        own = [self.vision_path] if self.hints or self.mode in ("video2video", "inverse_dynamics") else []
        controls = [hint.control_path for hint in self.hints.values()]
        return [path for path in own + controls if path]

    @property
    def media_decides(self) -> tuple[str, ...]:
        """The fields that are only provisional until the media is read."""
        names = ["height", "width"] if self.height is None or self.mode in ACTION_MODES else []
        if self.max_frames is not None:
            names += ["num_frames"]
        if self.played_paths and ("fps" not in self.model_fields_set or (self.hints and self.vision_path)):
            names += ["fps"]
        return tuple(names)

    @property
    def chunk_frames(self) -> int:
        """How many frames are denoised together."""
        if self.latent_chunk_size is not None:
            return FRAME_STRIDE * self.latent_chunk_size
        if self.action_chunk_size is not None:
            return self.action_chunk_size + 1
        return self.num_video_frames_per_chunk or self.num_frames

    @property
    def chunk_stride(self) -> int:
        """How many frames each chunk after the first adds."""
        return self.action_chunk_size or self.chunk_frames - (self.num_conditional_frames or 0)

    @property
    def num_chunks(self) -> int:
        if self.latent_chunk_size is not None:  # Frame 0 is one of its own, unless it is given.
            later = math.ceil((self.latent_frames - 1) / self.latent_chunk_size)
            return later + (not self.condition_frame_indexes_vision)
        beyond = self.num_frames - self.chunk_frames
        return 1 + math.ceil(beyond / self.chunk_stride) if beyond > 0 else 1

    @property
    def chunk_action_rows(self) -> int:
        """How many rows of actions a chunk follows or predicts."""
        return 0 if self.domain_name is None else self.action_chunk_size or self.chunk_frames

    @property
    def remembered_frames(self) -> int:
        """The most latent frames whose keys and values are held at once: the window's, and two chunks more."""
        if self.latent_chunk_size is None:
            return 0
        most = 1 + MAX_REMEMBERED_FRAMES // FRAME_STRIDE
        if self.window_frames is not None:
            most = self.window_frames - 1 + 2 * self.latent_chunk_size
        return most if self.num_frames == 1 else min(most, self.latent_frames)  # One frame opens a rollout.

    @property
    def total_steps(self) -> int:
        return self.num_chunks * self.num_inference_steps

    @property
    def num_controls(self) -> int:
        """Given clips, each of the output's size, that the generator reads beside the one it makes."""
        return len(self.hints) or int(self.mode == "image2image")

    def to_fields(self) -> dict[str, Any]:
        """The request as a sample file would hold it."""
        return self.model_dump(mode="json", exclude={"policy"}) | (write_policy(self.policy) if self.policy else {})

    def _part(self, kind: type[Part]) -> Part:
        return kind.model_construct(**{name: getattr(self, name) for name in kind.model_fields})


class Shorthand(BaseModel):
    """Fields that stand for others, and are gone once a request is resolved."""

    resolution: Tier | None = None
    prompt_path: Text | None = None
    negative_prompt_file: Text | None = None
    negative_prompt_keep_metadata: bool | None = None
    defaults_file: Text | None = None
    num_chunks: Annotated[Integer, Field(gt=0, le=MAX_CHUNKS)] | None = None
    num_outputs: Annotated[Integer, Field(gt=0, le=1000)] | None = None
