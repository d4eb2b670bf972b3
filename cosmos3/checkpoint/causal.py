"""The block of `transformer/config.json` that describes a causal checkpoint. Its hashes and provenance are not read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import AliasPath, BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt

from cosmos3.checkpoint.source import RESTORE, Source
from cosmos3.errors import InputError
from cosmos3.model.config import ModelConfig
from cosmos3.request.documents import read_mapping, validated
from cosmos3.request.profile import CausalEmbodiment, CausalProfile, ModelProfile
from cosmos3.request.types import MAX_FRAMES

T = TypeVar("T")
MANIFEST = "cosmos3_nano_sim_bimanual"  # Sim-Transfer's has the same name.
MARKS = {  # Settings that are refused without a manifest.
    "video_temporal_causal": (True,),
    "joint_attn_implementation": ("three_way",),
    "_class_name": ("Cosmos3NanoSimBimanualPipeline", "Cosmos3NanoSimTransferPipeline"),
}
TRAINED_TIERS = 2  # 256 and 480.
MAX_PROMPT_TOKENS = 4096  # Training cut longer ones.
TRAINING_CONFIG = "config.json"
MAX_CHUNK = 64
NO_ROTATION = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)  # The first two columns of its matrix.
SAME_POSE = (0.0, 0.0, 0.0, *NO_ROTATION)
SMALLEST_RANGE = 1e-8  # Of a column that never changed in training.
# Words in the names of a layout's fields. The manifest does not say which of them an embodiment has.
PARTS = {"camera_pose": ("ego",), "hand_pose": ("ego", "wrist", "fingertips")}
ROBOT_PARTS = ("ego", "wrist", "gripper")
HELD_PARTS = ("gripper", "fingertips")


class _Sampler(BaseModel):
    sample_type: Literal["sde"]
    t_list: Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1)]
    num_train_timesteps: Literal[1000]


class _Settings(BaseModel):
    schema_version: Literal[1]
    attention_mode: Literal["three_way"]
    video_temporal_causal: Literal[True]
    enable_fps_modulation: Literal[True]
    unified_3d_mrope_reset_spatial_ids: Literal[True]
    temporal_compression_factor: Literal[4]
    chunk_size: Annotated[int, Field(gt=0, le=MAX_CHUNK)]
    window_frames: PositiveInt | None
    sink_frames: NonNegativeInt
    fixed_step_sampler_config: _Sampler
    temporal_modality_margin: int
    base_fps: float
    latent_patch_size: int
    vae_spatial_compression_factor: int
    mode: Literal["action", "control_video"] = Field(validation_alias=AliasPath("conditioning", "mode"))
    rows_version: Literal[3, 5] | None = Field(None, validation_alias=AliasPath("conditioning", "schema_version"))


class _Controls(BaseModel):
    hints: Annotated[tuple[Literal["edge", "blur", "depth", "seg"], ...], Field(min_length=1)]
    transfer_control_attention_mode: Literal["causal_control_with_rgb_history"]
    share_vision_temporal_positions: Literal[True]
    system_prompt_id: Literal["cosmos3_transfer_v1"]


class _Transform(BaseModel):
    type: Literal["affine"]
    forward_clamp: Literal[False]
    offset: tuple[FiniteFloat, ...]
    scale: tuple[Annotated[FiniteFloat, Field(gt=0)], ...]


class _RawEmbodiment(BaseModel):
    domain_id: NonNegativeInt
    raw_action_dim: PositiveInt
    transform: _Transform = Field(validation_alias=AliasPath("normalizer", "transform"))


class _UnifiedEmbodiment(BaseModel):
    domain_id: NonNegativeInt
    input_action_dim: PositiveInt


class _Actions(BaseModel):
    schema_version: Literal[3, 5]
    action_tokens_per_frame: Literal[4]
    model_action_dim: int
    default_embodiment: str
    embodiments: dict[str, Any]


class _Manifest:
    def __init__(self, source: Source) -> None:
        self.file = source.root / "transformer" / "config.json"
        self.config = read_mapping(self.file)

    def read(self, schema: type[T], *keys: str) -> T:
        return validated(schema, _within(self.config, MANIFEST, *keys), self.file, RESTORE, MANIFEST, *keys)

    def fault(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.file}: {MANIFEST}.{name} {problem}. {RESTORE}")


def without_causal_marks(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config or a model index as it would be for the same weights without a history."""
    return {name: value for name, value in config.items() if name != MANIFEST and value not in MARKS.get(name, ())}


def with_manifest(profile: ModelProfile, source: Source, model: ModelConfig) -> ModelProfile:
    """`profile` holds what the other configs say. A causal model makes clips of any length, and no sound."""
    manifest = _Manifest(source)
    settings = manifest.read(_Settings)
    _check_agreement(manifest, settings, profile, model)
    window, sinks = _window(manifest, settings, source)
    causal = CausalProfile(settings.chunk_size, window, sinks)
    if settings.mode == "action":
        causal = _with_actions(causal, manifest, model)
    elif window is not None and settings.chunk_size != 1:
        raise manifest.fault("chunk_size", f"is {settings.chunk_size}, but controls slide through a window only at 1")
    else:
        causal = replace(causal, hints=manifest.read(_Controls, "conditioning").hints)
    trained = profile.trained_sizes[:TRAINED_TIERS]
    sizes = tuple(replace(size, fewest_frames=1, most_frames=MAX_FRAMES) for size in trained)
    return replace(profile, causal=causal, trained_sizes=sizes, max_prompt_tokens=MAX_PROMPT_TOKENS, has_sound=False)


def _check_agreement(manifest: _Manifest, settings: _Settings, profile: ModelProfile, model: ModelConfig) -> None:
    elsewhere = {
        "attention_mode": manifest.config.get("joint_attn_implementation") or "three_way",
        "video_temporal_causal": bool(manifest.config.get("video_temporal_causal")),
        "enable_fps_modulation": model.enable_fps_modulation,
        "unified_3d_mrope_reset_spatial_ids": model.unified_3d_mrope_reset_spatial_ids,
        "temporal_modality_margin": model.unified_3d_mrope_temporal_modality_margin,
        "base_fps": model.base_fps,
        "latent_patch_size": model.latent_patch_size,
        "vae_spatial_compression_factor": profile.pixels_per_latent,
    }
    for name, value in elsewhere.items():
        if getattr(settings, name) != value:
            raise manifest.fault(name, f"is {getattr(settings, name)}, but the model's is {value}")
    own, sigmas = settings.fixed_step_sampler_config.t_list, list(profile.fixed_sigmas)
    if len(own) != len(sigmas) or not np.allclose(own, sigmas, rtol=0, atol=1e-6):
        raise manifest.fault("fixed_step_sampler_config.t_list", f"is {own!r:.80}, but the scheduler's is {sigmas}")


def _window(manifest: _Manifest, settings: _Settings, source: Source) -> tuple[int | None, int]:
    """The exporter fills in a window even for a model that was trained without one. The training config tells."""
    source.fetch([TRAINING_CONFIG])
    path = source.root / TRAINING_CONFIG
    training = read_mapping(path) if path.exists() else {}
    window = _within(training, "model", "config", "kv_cache_inference_size")
    if window is None:
        return None, 0
    own = settings.window_frames, settings.sink_frames
    sinks = _within(training, "model", "config", "attention_sink_size") or 0
    if own != (window, sinks):
        raise manifest.fault("window_frames", f"and sink_frames are {own}, but {path} has {(window, sinks)!r:.80}")
    if window - sinks < 2:
        raise manifest.fault("window_frames", f"is {window}, which leaves no recent frame beside {sinks} sinks")
    return own


def _with_actions(causal: CausalProfile, manifest: _Manifest, model: ModelConfig) -> CausalProfile:
    actions = manifest.read(_Actions, "conditioning")
    widest, is_unified = actions.model_action_dim, actions.schema_version == 5
    if not model.action_gen or widest != model.action_dim:
        raise manifest.fault("conditioning.model_action_dim", f"is {widest}, unlike the action head's")
    if actions.default_embodiment not in actions.embodiments:
        raise manifest.fault("conditioning.default_embodiment", "is not among the embodiments")
    embodiments = {}
    for name in actions.embodiments:
        keys = "conditioning", "embodiments", name
        if is_unified:
            unified = manifest.read(_UnifiedEmbodiment, *keys)
            own = CausalEmbodiment(unified.domain_id, unified.input_action_dim)
        else:
            raw = manifest.read(_RawEmbodiment, *keys)
            own = CausalEmbodiment(raw.domain_id, raw.raw_action_dim, raw.transform.offset, raw.transform.scale)
            if not own.width == len(own.offset) == len(own.scale):
                raise manifest.fault(".".join(keys), f"needs an offset and a scale for each of its {own.width} columns")
        if own.domain >= model.num_embodiment_domains or own.width > widest:
            raise manifest.fault(".".join(keys), "has a domain_id or a width that the action head lacks")
        embodiments[name.lower()] = own
    loader = _within(manifest.config, MANIFEST, "conditioning", "training_config_excerpt", "loader")
    has_json = bool(loader.get("format_prompt_as_json", True)) if is_unified and isinstance(loader, Mapping) else True
    default = actions.default_embodiment.lower()
    return replace(causal, embodiments=embodiments, default_embodiment=default, has_json_caption=has_json)


def _within(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


class UnifiedRows(NamedTuple):
    """What anchors and normalises an embodiment's rows of the layout that all share."""

    pose_columns: np.ndarray  # [poses, 9]
    is_present: np.ndarray  # [width]. The slots that it lacks are zero once normalised.
    centre: np.ndarray
    spread: np.ndarray


class RowLayout(NamedTuple):
    still: np.ndarray  # [width]: motion that moves nothing.
    is_held: np.ndarray  # Grippers and fingertips are positions, so to keep still they repeat.
    unified: UnifiedRows | None = None  # None if the checkpoint takes per-frame motion as it is.


class _Field(BaseModel):
    name: str = ""
    offset: NonNegativeInt
    size: PositiveInt
    representation: str | None = None

    @property
    def columns(self) -> range:
        return range(self.offset, self.offset + self.size)


class _RawLayout(BaseModel):
    fields: list[_Field] = Field([], validation_alias=AliasPath("layout", "fields"))


class _UnifiedLayout(BaseModel):
    fields: list[_Field] = Field(validation_alias=AliasPath("layout", "fields"))
    convention: Literal["backward_chunk_anchored_16f"] = Field(validation_alias=AliasPath("layout", "pose_convention"))
    file: str = Field(pattern=r"^[\w./-]+\.json$", validation_alias=AliasPath("normalizer", "source", "artifact_path"))


class _Quantiles(BaseModel):
    q01: list[FiniteFloat]
    q99: list[FiniteFloat]


def read_row_layout(source: Source, model: ModelProfile, embodiment: str) -> RowLayout:
    profile = model.causal
    manifest = _Manifest(source)
    width = profile.embodiments[embodiment].width
    if not profile.is_unified:
        names = {name.lower(): name for name in manifest.read(_Actions, "conditioning").embodiments}
        raw = manifest.read(_RawLayout, "conditioning", "embodiments", names[embodiment])
        rotations = [field for field in raw.fields if field.representation == "rot6d_columns"]
        still = np.zeros(width)
        still[_columns(rotations, len(NO_ROTATION), width, manifest)] = NO_ROTATION
        return RowLayout(still, _mask(raw.fields, HELD_PARTS, width))
    layout = manifest.read(_UnifiedLayout, "conditioning")
    quantiles = _quantiles(source, layout.file, width)
    low, high = np.array(quantiles.q01), np.array(quantiles.q99)
    centre = (low + high) / 2
    spread = np.maximum((high - low) / 2, SMALLEST_RANGE)
    parts = PARTS.get(embodiment, ROBOT_PARTS)
    fields = [field for field in layout.fields if any(part in field.name for part in parts)]
    poses = _columns([field for field in fields if field.name.endswith("pose")], len(SAME_POSE), width, manifest)
    is_held = _mask(fields, HELD_PARTS, width)
    still = np.where(is_held, centre, 0)
    still[poses] = SAME_POSE
    return RowLayout(still, is_held, UnifiedRows(poses, _mask(fields, parts, width), centre, spread))


def _columns(fields: Sequence[_Field], size: int, width: int, manifest: _Manifest) -> np.ndarray:  # [fields, size]
    for field in fields:
        if field.size != size or field.columns.stop > width:
            problem = f"has a field {field.name!r} that is not {size} of a row's {width} values"
            raise manifest.fault("conditioning", problem)
    return np.array([field.columns for field in fields], int).reshape(-1, size)


def _mask(fields: Sequence[_Field], parts: Sequence[str], width: int) -> np.ndarray:
    named = [field for field in fields if any(part in field.name for part in parts)]
    return np.array([any(column in field.columns for field in named) for column in range(width)])


def _quantiles(source: Source, name: str, width: int) -> _Quantiles:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise InputError(f"{source.root}: {MANIFEST} names statistics outside the checkpoint. {RESTORE}")
    source.fetch([name])
    file = source.root / name
    quantiles = validated(_Quantiles, read_mapping(file).get("global"), file, RESTORE, "global")
    if not len(quantiles.q01) == len(quantiles.q99) == width:
        raise InputError(f"{file}: global.q01 and q99 must have {width} values each. {RESTORE}")
    return quantiles
