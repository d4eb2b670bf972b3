"""What to generate. Python, files, flags and HTTP all end in a `Request`.

Users write the fields flat, and records hold them so. Inside, each belongs to a part, such as `request.sampling`.
The docstring under a field is its entry in the reference.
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
Sigmas = Annotated[tuple[Number, ...], Field(min_length=1, max_length=MAX_STEPS)]
Part = TypeVar("Part", bound="RequestPart")

ACTION_MODES = ("forward_dynamics", "inverse_dynamics", "policy")
HINTS = ("edge", "blur", "depth", "seg", "wsm")  # In the order in which the model reads them.
SKIP_FIELDS = ("pass_budget", "sea_cache")
MEDIA_FIELDS = ("vision_path", "sound_path", "action_path", "action_stats_path", "lora_path", "tiny_decoder_path")


class Hint(BaseModel):
    """Names a control video for transfer, or says how to compute one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    control_path: Text | None = None
    """The control video. A text in place of the whole hint stands for this path."""
    weight: Annotated[Number, Field(ge=0, validation_alias=AliasChoices("weight", "control_weight"))] = 1.0
    """Its share of the attention, beside other hints."""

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
    """How strong an edge must be, when the control is computed from the input video."""


class BlurHint(Hint):
    preset_blur_strength: Annotated[Strength | Literal["none"], spelled()] = "medium"
    """How much to blur, when the control is computed from the input video."""


class RequestPart(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    name: Name = "sample"
    """The name of the output's folder. In a sample file it defaults to the file's stem."""

    @classmethod
    def own_fields(cls) -> tuple[str, ...]:
        return tuple(name for name in cls.model_fields if name != "name")

    def with_fields(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class ClipPart(RequestPart):
    """What to make, how large it is, and what it starts from."""

    mode: Annotated[ModeName, spelled(wam="policy")]
    """What the request takes and makes. Unset, it follows from `vision_path` and `num_frames`."""
    preset: Annotated[Preset, spelled()] | None = None
    """Whose defaults fill the fields that you leave unset."""
    num_frames: FrameCount
    """The clip's length, rounded up to 4k + 1 with a warning. 1 makes an image."""
    height: Side | None = None
    """In pixels, a multiple of 16 (8 on the built-in models). Some modes take it from their media."""
    width: Side | None = None
    """In pixels, with the same rules as `height`."""
    fps: Annotated[Number, Field(gt=0, le=1000)] = 24.0
    """Frames a second. Unset, a mode that plays an input video or a control takes that file's rate. A transfer always
    keeps the rate of its input video."""
    aspect_ratio: Annotated[Literal["1,1", "4,3", "3,4", "16,9", "9,16"], with_comma] | None = None
    """With `resolution`, it picks one of the trained sizes."""
    vision_path: Text | None = None
    """The image or video to start from, as a path or a URL."""
    condition_frame_indexes_vision: tuple[Index, ...] = ()
    """The latent frames that are given: `[0]` from an image, and `[0, 1]`, which is five frames, from a video."""
    condition_video_keep: Annotated[Literal["first", "last"], spelled()] = "first"
    """Whether to start from the input video's first or last frames."""
    video_fit: Annotated[Literal["stretch", "crop"], spelled()]
    """Whether a video is stretched to the size, or scaled and cropped. In action modes, `stretch` first resizes the
    observation to multiples of 16."""
    image_fit: Annotated[Literal["stretch", "crop"], spelled()] = "crop"
    """With `stretch`, an input image is first resized to `height` and `width`, whatever its shape. With `crop` it is
    left to the mode, which scales and crops a clip's first frame."""
    resample_video: bool = False
    """Drop or repeat frames of input videos, so that they keep their speed at `fps`. Without it, a video of another
    rate changes speed, with a warning."""
    enable_sound: bool = False
    """Make sound too, when starting from text, an image or a video."""
    sound_path: Text | None = None
    """A sound for the video to suit. It needs the checkpoint's sound encoder, and the output holds the sound as the
    tokenizer reproduces it."""

    @property
    def size(self) -> tuple[int, int]:
        assert self.height is not None and self.width is not None, "The size is known once the media is read."
        return self.height, self.width

    @property
    def latent_frames(self) -> int:
        return 1 + math.ceil((self.num_frames - 1) / FRAME_STRIDE)


class PromptPart(RequestPart):
    """The text that the model reads."""

    prompt: Text = ""
    """What to make. A control token in it, such as `<|im_end|>`, stays text."""
    chunk_prompts: Annotated[tuple[Text, ...], Field(max_length=MAX_CHUNKS)] = ()
    """A prompt for each chunk of a long clip, which also sets `num_chunks` unless you do. An empty or missing one
    repeats the one before. In a table, use the columns `chunk_prompts.1`, `chunk_prompts.2` and so on."""
    negative_prompt: Text = ""
    """What guidance steers away from. The `framework` preset gives videos the checkpoint's
    `assets/negative_prompt.json`."""
    use_system_prompt: bool
    """Put the system turn before the prompt."""
    prompt_format: Annotated[Preset, spelled()]
    """How the duration and size join a prompt that is a JSON object. `diffusers` appends them, and `framework` merges
    them in. `vllm-omni` always merges them, and takes such a prompt as the whole caption of an action request."""
    add_duration_template: bool
    """Append a sentence that gives the clip's duration and rate."""
    add_resolution_template: bool
    """Append a sentence that gives the clip's size."""
    negative_metadata_mode: Annotated[Literal["none", "same", "inverse"], spelled()]
    """Whether the negative prompt gets none of those sentences, the same ones, or their negations."""
    duration_template: DurationTemplate | None = None
    """Another sentence for the duration, with `{duration}` and `{fps}`."""
    resolution_template: ResolutionTemplate | None = None
    """Another sentence for the size, with `{height}` and `{width}`."""
    inverse_duration_template: DurationTemplate | None = None
    """Another negation of the duration's sentence."""
    inverse_resolution_template: ResolutionTemplate | None = None
    """Another negation of the size's sentence."""

    @property
    def prompts(self) -> tuple[str, ...]:
        return self.prompt, *self.chunk_prompts

    def prompt_of(self, chunk: int) -> str:
        return self.prompts[: chunk + 2][-1]


class SamplingPart(RequestPart):
    """The noise, the steps that remove it, and guidance."""

    seed: Annotated[Integer, Field(ge=0, lt=2**64)] | None = None
    """It decides the noise, and must be below 2**32 with `numpy` noise. A sample in a batch that has none gets one from
    its name and prompt. The record holds it, unless the caller brought the noise."""
    noise_source: Annotated[Literal["torch", "numpy"], spelled()]
    """`torch` draws all noise from one generator. `numpy` draws each stream's from the seed anew, and each chunk's from
    the seed plus its index."""
    num_inference_steps: Annotated[Integer, Field(gt=0, le=MAX_STEPS)]
    """Denoising steps, in each chunk. A distilled checkpoint has its own count, and runs without guidance."""
    guidance_scale: Annotated[Number, Field(ge=0, le=100)]
    """How hard to steer from the negative prompt to the prompt. 1 skips the pass under the negative prompt."""
    guidance_interval: Interval | None = None
    """Guide only between these two timesteps, which run from 1000 down to 0. The ends are excluded, except beside
    diffusers' `control_videos=`."""
    control_guidance: Annotated[Number, Field(ge=0, le=100)] = 1.0
    """In transfer, how hard to steer away from a pass without the controls. 1 skips that pass."""
    control_guidance_interval: Interval | None = None
    """The timesteps between which `control_guidance` applies."""
    normalize_cfg: bool = False
    """Scale the guided prediction down, where it is larger than the one under the prompt alone."""
    sigma_grid: Annotated[Literal["scheduler", "native"], spelled()]
    """Whether the noise levels are the scheduler's own, or the `native` ones of NVIDIA's framework."""
    flow_shift: Annotated[Number, Field(ge=0.01, le=1000)] | None = None
    """Moves the steps towards high noise. Unset, it is the scheduler's own."""
    scheduler: JsonObject | None = None
    """A diffusers scheduler's config, with its `_class_name`, in place of the checkpoint's."""

    @property
    def num_branches(self) -> int:
        """Of guidance, in the steps that have the most."""
        return 1 + (self.guidance_scale != 1) + (self.control_guidance != 1)


class StochasticPart(RequestPart):
    """Random steps, with their log-probabilities. The names are SGLang's."""

    rollout: bool = False
    """Take random steps, and in Python return their latents and log-probabilities as `trajectory`."""
    rollout_sde_type: Annotated[Literal["sde", "cps", "ode"], spelled()] = "sde"
    """`sde` is Flow-GRPO's step, `cps` swaps part of the latents' noise for new noise, and `ode` draws none."""
    rollout_noise_level: Annotated[Number, Field(ge=0, le=10)] = 0.7
    """How much noise a step draws. Under `cps` it is at most 1."""
    rollout_log_prob_no_const: bool = False
    """Give minus the mean square of the added noise in place of the density. The last `cps` step needs it."""
    rollout_sde_step_indices: StepIndices | None = None
    """Only these steps, counted from 0, draw noise. Unset, all do."""
    rollout_return_step_indices: StepIndices | None = None
    """Keep only the latents that these steps began from. The index after the last step stands for the result."""


class ActionPart(RequestPart):
    """The actions that a clip follows or predicts."""

    domain_name: Annotated[Text, spelled()] | None = None
    """The embodiment: which robot or vehicle the actions are for."""
    domain_id: Index | None = None
    """The embodiment's row in the model's action heads. Only a robot of your own needs it."""
    action_path: Text | None = None
    """A JSON file that holds the actions to follow, as an array of rows."""
    actions: Rows | None = None
    """The actions to follow, with one row for each frame."""
    action_state: Rows | None = None
    """Given rows before the chunk. The last is the robot's state at the first frame."""
    action_stats_path: Text | None = None
    """A file of statistics. With it, you give and get actions in the robot's own units."""
    action_normalization: Annotated[Normalization, spelled()] | None = None
    """How the statistics scale actions, by default `quantile`. `none` takes rows as they are, even where a causal
    checkpoint would normalise them."""
    action_caption: Annotated[Literal["json", "text"], spelled()] = "json"
    """Whether the prompt goes into a JSON caption or a plain sentence."""
    action_chunk_size: Annotated[Integer, Field(gt=0, lt=MAX_FRAMES)] | None = None
    """Rows in a chunk, a multiple of 4. A chunk has one frame more than rows. Under the `vllm-omni` preset,
    `num_frames` alone sets it."""
    raw_action_dim: Annotated[Integer, Field(gt=0)] | None = None
    """The width of a row. It is needed only where the embodiment has no fixed width."""
    image_size: Tier | None = None
    """The tier to whose nearest shape the observation is shrunk and padded."""
    action_canvas: Annotated[Literal["tier", "size"], spelled()] = "tier"
    """`tier` pads the observation to `image_size`. `size` stretches it to `height` and `width`, rounded down to
    multiples of 16."""
    view_point: Annotated[ViewPoint, spelled()] | None = None
    """Where the camera is, for the caption."""
    view_description: Text | None = None
    """More about the cameras, for the caption."""
    idle_frames: Index | None = None
    """How many rows of the chunk a JSON caption calls idle, for a policy that was trained with that count."""

    @property
    def embodiment(self) -> Embodiment:
        assert self.domain_name is not None, "Only action modes have one."
        return embodiment_of(self.domain_name, self.domain_id)


class TransferPart(RequestPart):
    """A request with a hint is a transfer: it follows control videos. Long clips take the fields about chunks too."""

    edge: EdgeHint | None = None
    """Follow a video of edges. Without a `control_path` they are computed from the input video, which needs the extra
    `transfer`."""
    blur: BlurHint | None = None
    """Follow a blurred video, which can be computed in the same way."""
    depth: Hint | None = None
    """Follow a video of depths."""
    seg: Hint | None = None
    """Follow a video of segmentation masks."""
    wsm: Hint | None = None
    """Follow a video of a world scenario map, for driving."""
    control_attention: Annotated[Literal["joint", "weighted"], spelled()] | None = None
    """Whether several controls attend together, or each apart with its weight. Unequal weights choose `weighted`."""
    num_video_frames_per_chunk: FrameCount | None = None
    """The length of a chunk, rounded up to 4k + 1. `num_frames` is then that of the whole clip, unless `num_chunks` is
    set."""
    num_conditional_frames: Index | None = None
    """How many frames a chunk takes from the one before: 4k + 1, and by default 5 in a long clip."""
    max_frames: Annotated[Integer, Field(gt=0)] | None = None
    """Cuts a clip that is as long as its input: a transfer's first control, the actions of `forward_dynamics`, or the
    video of `inverse_dynamics`."""
    num_first_chunk_conditional_frames: Index | None = None
    """How many frames a transfer's first chunk takes from `vision_path`."""
    share_vision_temporal_positions: bool | None = None
    """Whether the controls and the clip run side by side on the model's clock, or one after another."""
    emphasize_control_in_prompt: bool | None = None
    """Append a sentence that asks the model to follow the controls."""
    show_control_condition: bool | None = None
    """Put the controls to the left of the output."""
    show_input: bool | None = None
    """Put the input video to the left of the output."""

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
    """These apply to a causal checkpoint. The first three count latent frames, and default to the checkpoint's own."""

    latent_chunk_size: Annotated[Integer, Field(gt=0)] | None = None
    """How many are denoised together. It is recorded, and cannot be changed."""
    window_frames: Annotated[Integer, Field(gt=1, le=MAX_FRAMES)] | None = None
    """How many are attended to, counting the sinks and the frame being made. With none, all are."""
    sink_frames: Index | None = None
    """How many of the first frames never leave the window."""
    frame_sigma_schedules: Annotated[tuple[Sigmas, ...], Field(min_length=1, max_length=2)] | None = None
    """Fewer steps than the checkpoint's: the sigmas of every chunk, or those of frame 0 and those of later chunks.
    Each list starts at 1 and falls through some of the checkpoint's own."""
    action_format: Annotated[Literal["normalized", "motion"], spelled(normalised="normalized")] | None = None
    """What Sim-Bimanual's rows of actions hold. `motion` is each frame's own step in metres, and `normalized` is what
    the model takes: normalised poses, relative to every 16th frame. The default is `motion` in an environment, in
    `evaluate` and for a live session's held rows, and `normalized` elsewhere."""


class SpeedPart(RequestPart):
    """These trade exactness for speed. Each is off by default."""

    pass_budget: Annotated[Number, Field(gt=0, le=1)] = 1.0
    """Run at most this share of each chunk's passes, evenly spaced, and predict the other steps. The first and last
    steps always run, as do those where guidance starts or stops."""
    sea_cache: Annotated[Number, Field(ge=0, le=10)] = 0.0
    """Skip steps until the video has changed by this much, as diffusers' SeaCache does. It never skips three in a row.
    Try 0.25, and not together with `pass_budget` or in inverse dynamics."""
    attention_8bit: bool = False
    """In native steps, attend with INT8 queries and keys. The prompt is still attended to exactly."""
    attention_backend: Annotated[Literal["auto", "cudnn", "flash", "fa3", "fa4", "sage"], spelled()] = "auto"
    """The kernel for dense attention. `auto` times the exact ones, which differ in their last bits, so name one to
    repeat a run on another day. `cudnn` and `flash` come with torch, `fa3` with FlashAttention's `hopper` build, and
    `fa4` with `flash-attn-4`. `sage` is SageAttention 2, the only lossy one."""
    sparse_attention: bool = False
    """Attend exactly only to the blocks of keys that matter most (Sol-Attn, arXiv 2607.24027). The prompt, given
    frames, controls, sound and actions stay exact. So do the first third of the steps, 10 at most, and clips of under
    12,000 video tokens (2,048 on a CPU)."""
    dense_attention_layers: tuple[Index, ...] = ()
    """The layers that stay exact under sparse attention."""

    @property
    def speedups(self) -> dict[str, Any]:
        """Those that are on."""
        return self.model_dump(mode="json", include=set(SPEEDUP_FIELDS), exclude_defaults=True)


SPEEDUP_FIELDS = SpeedPart.own_fields()
NO_SPEEDUPS = {name: SpeedPart.model_fields[name].default for name in SPEEDUP_FIELDS}


# A record lists the parts' fields from the last base to the first.
class Request(SpeedPart, CausalPart, TransferPart, ActionPart, StochasticPart, SamplingPart, PromptPart, ClipPart):
    """One sample with every default filled in, so that it means the same behind any entry point."""

    policy: InstanceOf[Cosmos3MixedPrecisionConfig] | InstanceOf[TunedPolicy] | None = None
    """The precision policy of a quantized checkpoint, with the keys `first_steps`, `last_steps` and `reasoner`, or
    `enabled: false`. A tuned one is called `cosmos3_tuned_precision`. Either may lie inside `additional_config`."""
    guidance_rounding: Annotated[Literal["auto", "paired", "separate"], spelled()] = "auto"
    """How native steps round the guidance branches. `paired` quantizes their mean and difference, which is more exact,
    and `separate` quantizes each branch, as other engines do. `auto` pairs unless the branches cannot share a pass, as
    under the guidance split or in too little memory, where `paired` is refused. The record holds what ran, which is
    `separate` if no step was both guided and native."""
    lora_path: Text | None = None
    """A LoRA adapter: a `.safetensors` file, or the folder that a trainer saved."""
    lora_scale: Number = 1.0
    """The adapter's strength."""
    tiny_decoder_path: Text | None = None
    """Decode with the tiny decoder in this file, `taew2_2.safetensors`. It is much faster than the VAE, and invents
    fine texture. Over HTTP only the server's own settings can name it."""
    video_save_quality: Annotated[Integer, Field(ge=0, le=10)] = 10
    """Of a saved MP4."""
    image_save_quality: Annotated[Integer, Field(ge=0, le=100)] = 95
    """Of a saved JPEG."""
    extra: JsonObject = {}
    """Your own labels and notes. They change nothing, and are copied to the record."""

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
        if self.action_chunk_size is not None:
            return self.action_chunk_size + 1
        return self.num_video_frames_per_chunk or self.num_frames

    @property
    def chunk_stride(self) -> int:
        """How many frames each chunk after the first adds."""
        return self.action_chunk_size or self.chunk_frames - (self.num_conditional_frames or 0)

    @property
    def num_chunks(self) -> int:
        beyond = self.num_frames - self.chunk_frames
        return 1 + math.ceil(beyond / self.chunk_stride) if beyond > 0 else 1

    @property
    def chunk_action_rows(self) -> int:
        """How many rows of actions a chunk follows or predicts."""
        return 0 if self.domain_name is None else self.action_chunk_size or self.chunk_frames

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
    """These stand for other fields, so a run record holds those instead."""

    resolution: Tier | None = None
    """A tier of trained sizes, in place of `height` and `width`."""
    prompt_path: Text | None = None
    """A text or JSON file that holds the prompt."""
    negative_prompt_file: Text | None = None
    """A file that holds the negative prompt. NVIDIA's framework ignores it in transfer, but we do not."""
    negative_prompt_keep_metadata: bool | None = None
    """The framework's switch. True turns a `negative_metadata_mode` of `none` into `same`."""
    defaults_file: Text | None = None
    """A file of more defaults. As in the framework, it turns off the default negative prompt, and an unset shift then
    follows the tier: 3 at 256, 5 at 480, and else 10, but always 5 on Super."""
    observation_cameras: tuple[Text, ...] | None = None
    """The names of the cameras in a policy's observation. Their pictures are joined from left to right."""
    observation_state: tuple[Text, ...] | None = None
    """The names of the sensors that a policy's observation must hold. Their values are joined into `action_state`."""
    num_chunks: Annotated[Integer, Field(gt=0, le=MAX_CHUNKS)] | None = None
    """Make a long clip of this many chunks, each `num_frames` long."""
    num_outputs: Annotated[Integer, Field(gt=0, le=1000)] | None = None
    """In files, make this many samples, with seeds that count up."""
    tiny_decoder: bool | None = None
    """Whether to use `tiny_decoder_path`, as is the default once that is set. A server whose settings name the file
    and turn this off leaves the choice to each request."""
