"""A checkpoint as its config files describe it. This is all that planning a run needs."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from cosmos3.checkpoint.causal import MANIFEST, with_manifest, without_causal_marks
from cosmos3.checkpoint.community import refuse_cosmos_lite, stored_quantization, tensor_names
from cosmos3.checkpoint.export import scheduler_config, transformer_config
from cosmos3.checkpoint.names import TOWERS, LinearSpec, linear_places
from cosmos3.checkpoint.quantization import Quantization
from cosmos3.checkpoint.source import (
    ADAPTER_FILES,
    BUILT_IN,
    DEFAULTS_FILE,
    NEGATIVE_PROMPT_FILE,
    RESTORE,
    WEIGHT_FOLDERS,
    Source,
    locate,
    weight_files,
)
from cosmos3.errors import InputError, warn
from cosmos3.model.block import Tower
from cosmos3.model.config import ModelConfig
from cosmos3.model.streams import FRAMES_PER_LATENT
from cosmos3.parallel.layout import Layout, check_layout
from cosmos3.quant.formats import Format
from cosmos3.quant.precision import LINEAR_GROUPS, group_name
from cosmos3.request.documents import as_mapping, read_mapping, validated
from cosmos3.request.files import read_prompt
from cosmos3.request.migrations import drop_step_cache, upgrade
from cosmos3.request.profile import ModelProfile
from cosmos3.request.schema import HINTS
from cosmos3.request.sizes import TrainedSize, nvidia_sizes
from cosmos3.request.sources import PATH_FIELDS, ConfigSource, parse_source

# For each tower and block, the format of each linear by its name in `ModelConfig.linear_shapes`.
Formats = dict[Tower, list[dict[str, Format]]]
POLICY_MANIFEST = {"domain_name": "domain_name", "action_chunk_size": "action_chunk_size", "fps": "conditioning_fps"}
SMALLEST_REAL_WIDTH = 1024
# The values that we run. Absent or null is always one. A dot leads into a block.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "video_temporal_causal": (False,),
    "joint_attn_implementation": ("two_way",),
    "backbone_type": ("cosmos3_edge_nemotron_dense",),
    "natten_parameter_list": ([],),
    "use_sliding_window": (False,),
    "qk_norm_for_diffusion": (True,),
    "position_embedding_type": ("unified_3d_mrope",),
    "rope_scaling.rope_type": ("default", "mrope"),
    "rope_scaling.type": ("default", "mrope"),
    "rope_scaling.mrope_interleaved": (True,),
    "temporal_compression_factor": (4,),
    "temporal_compression_factor_sound": (1,),
}
OTHER_MODELS = re.compile(r"cosmos3_nano_sim_.*|cosmos_dreams|multiview|Cosmos3(NanoSim|Multiview).*")
SUPPORTED = (
    "Use nvidia/Cosmos3-Nano, -Super or -Edge; -Nano-Policy-DROID or -Edge-Policy-DROID; -Super-Text2Image or "
    "-Super-Image2Video, or their -4Step; -Nano-Sim-Bimanual or -Nano-Sim-Transfer; or a fine-tuned or quantized "
    "copy of one."
)


@dataclass(frozen=True)
class VaeConfig:
    base_dim: int = 96
    decoder_base_dim: int | None = None
    z_dim: int = 16
    dim_mult: tuple[int, ...] = (1, 2, 4, 4)
    num_res_blocks: int = 2
    temperal_downsample: tuple[bool, ...] = (False, True, True)  # Spelled as diffusers spells it.
    patch_size: int | None = None
    scale_factor_spatial: int = 8
    scale_factor_temporal: int = 4


@dataclass(frozen=True)
class SoundConfig:
    sampling_rate: int = 48000
    dec_out_channels: int = 2
    encoder_enabled: bool = True


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    model: ModelConfig
    quantization: Quantization
    vae: VaeConfig
    scheduler: dict[str, Any]
    use_native_flow_schedule: bool
    profile: ModelProfile
    sound: SoundConfig | None = None

    @property
    def weights_key(self) -> tuple[Path, str | None]:
        """Equal for two checkpoints that one loaded model can serve."""
        return self.source.root, self.quantization.at_load

    @functools.cached_property
    def declared_formats(self) -> Formats:
        return formats_of(self.model, self.quantization.format_of)

    def check_layout(self, layout: Layout) -> None:
        """Refuse a layout that it cannot run in."""
        if self.profile.causal.chunk_size and layout.ranks > 1:
            fix = "Use replicas instead."
            raise InputError(f"parallel: is {layout}, but a causal checkpoint runs on one device. {fix}")
        check_layout(layout, self.model)


def formats_of(config: ModelConfig, format_of: Callable[[str, LinearSpec], Format]) -> Formats:
    formats: Formats = {tower: [{} for _ in range(config.num_hidden_layers)] for tower in TOWERS}
    for name, place in linear_places(config).items():
        formats[place.tower][place.block][place.linear] = format_of(name, place)
    return formats


def find_checkpoint(model: Any, revision: str | None, quantization: str | None, **hub_options: Any) -> Checkpoint:
    """By the options that users give. With `quantization`, the default model is the dense tiny-world."""
    if model is None and quantization is not None:
        model = BUILT_IN
    return open_checkpoint(locate(model, revision, **hub_options), quantization)


def open_checkpoint(source: Source, at_load: str | None = None) -> Checkpoint:  # `at_load` is `quantization`.
    """What cosmos3 cannot run exactly is refused before any denoising, with an error that names the file and the field.

    - A shard may not be missing or truncated, or hold a tensor that the config does not call for, such as SmoothQuant's
      `pre_quant_scale`.
    - A component may not have only a variant, such as `.ema`, or only a pickle, as a DCP checkpoint (`.distcp`) does.
      Nor may it hold LoRA layers that were saved in place.
    - Quantized weights need a `quantization_config` of a known schema, and scales that are finite and not zero.
    - A causal manifest (`cosmos3_nano_sim_bimanual`) needs a known schema, and must agree with the other configs.

    Old class names and unused config keys are ignored, and weights files that are not read get a warning. These
    settings of `transformer/config.json` are refused with any other value, in a dry run too:

    | Setting | Implemented |
    |---|---|
    | `use_sliding_window`, `attention_bias` | false |
    | `video_temporal_causal` | false, or true with a causal manifest |
    | `joint_attn_implementation` | `two_way`, or `three_way` with a causal manifest |
    | `backbone_type` | absent, or Edge's `cosmos3_edge_nemotron_dense` |
    | `qk_norm_for_diffusion`, `rope_scaling.mrope_interleaved` | true |
    | `position_embedding_type` | `unified_3d_mrope` |
    | `rope_scaling.rope_type`, `rope_scaling.type` | `default` or `mrope` |
    | `temporal_compression_factor` | 4 |
    | `temporal_compression_factor_sound` | 1 |
    | `natten_parameter_list`, any other `cosmos3_nano_sim_*`, `cosmos_dreams`, `multiview` | empty |
    """
    root = source.parts.root
    source.require_unchanged()
    _check_folder(source.parts)
    if source.hub_options is None:
        _warn_of_unused_weights(source)
    index = read_mapping(root / "model_index.json")
    transformer, file = transformer_config(source)
    is_causal = bool(transformer.get(MANIFEST))
    for stored, path in ((index, root / "model_index.json"), (transformer, file)):
        _check_supported(without_causal_marks(stored) if is_causal else stored, path)
    model = _model_config(transformer, file)
    names = tensor_names(source.root / "transformer")
    quantization = stored_quantization(file, transformer, names)
    if quantization.default is Format.NF4 and names and not any(name.startswith("action_") for name in names):
        model = replace(model, action_gen=False)  # The published NF4 Nano declares action heads, but has none.
    if at_load is not None:
        quantization = quantization.quantized_at_load(at_load, source.name)
    file = root / "vae" / "config.json"
    vae = validated(VaeConfig, read_mapping(file), file, RESTORE)
    if (vae.z_dim, vae.scale_factor_temporal) != (model.latent_channel, FRAMES_PER_LATENT):
        raise InputError(f"{file}: z_dim must be {model.latent_channel} and scale_factor_temporal 4. {RESTORE}")
    negative_prompt = root / NEGATIVE_PROMPT_FILE
    scheduler = scheduler_config(source)
    file = root / "sound_tokenizer" / "config.json"
    sound = validated(SoundConfig, read_mapping(file), file, RESTORE) if file.exists() else None
    defaults = _read_defaults(source)
    profile = ModelProfile(
        name=source.name,
        defaults=defaults,
        action_defaults=_read_action_defaults(source.root / "checkpoint.json"),
        fixed_sigmas=_fixed_sigmas(scheduler, root),
        pixels_per_latent=vae.scale_factor_spatial,
        trained_sizes=_trained_sizes(model, defaults),
        is_edge=model.hidden_act == "relu2",
        is_super=model.hidden_size > ModelConfig.hidden_size,
        use_system_prompt=bool(index.get("default_use_system_prompt", True)),
        negative_prompt=read_prompt(negative_prompt) if negative_prompt.exists() else "",
        has_sound=model.sound_gen and sound is not None,
        encodes_sound=sound is not None and sound.encoder_enabled,
        action_dim=model.action_dim or 0,
        action_domains=model.num_embodiment_domains if model.action_gen else 0,
        policy=quantization.policy,
        pinnable=frozenset(group_name(i, group) for i in range(model.num_hidden_layers) for group in LINEAR_GROUPS),
    )
    if is_causal:
        profile = with_manifest(profile, source, model)
    native_schedule = bool(index.get("use_native_flow_schedule"))
    return Checkpoint(source, model, quantization, vae, scheduler, native_schedule, profile, sound)


def _check_folder(source: Source) -> None:
    root = source.root
    if (root / "model_index.json").exists() or (root / "transformer").is_dir():
        return
    refuse_cosmos_lite(source)
    if any(any(root.glob(pattern)) for pattern in ("*.distcp", "model/*.distcp", "checkpoints/iter_*/model/*.distcp")):
        raise InputError(
            f"{source.name}: holds a DCP checkpoint, which is pickled and so is never read. Export it with NVIDIA's "
            "framework, and give that output: python -m cosmos_framework.scripts.export_model --checkpoint-path "
            "RUN/checkpoints/iter_NUMBER --config-file RUN/config.yaml -o RUN/model"
        )
    raise InputError(f"{source.name}: has no model_index.json. Give the top folder of a Cosmos3 checkpoint or export.")


def _warn_of_unused_weights(source: Source) -> None:
    """Not only when the weights load, as a batch that counts as finished never loads them."""
    for folder in ("", *WEIGHT_FOLDERS):
        used = source.root / folder / weight_files(source.root / folder)[0][0]
        for name in source.unused_weights(folder):
            if name in ADAPTER_FILES:
                warn(f"{used.with_name(name)}: is not read. To apply this adapter, give it as lora_path.")
            elif folder and used.exists():
                warn(f"{used.with_name(name)}: is not read, as {used.name} is. Remove the one that you do not want.")


def _model_config(stored: dict[str, Any], file: Path) -> ModelConfig:
    if not str(stored.get("_class_name", "Cosmos3")).startswith("Cosmos3"):
        raise InputError(f"{file}: _class_name is {stored['_class_name']!r}. Give a Cosmos3 checkpoint.")
    known = {field.name: stored[field.name] for field in fields(ModelConfig) if stored.get(field.name) is not None}
    if isinstance(scaling := stored.get("rope_scaling"), dict) and "mrope_section" in scaling:
        known.setdefault("rope_axes_dim", scaling["mrope_section"])
    config = validated(ModelConfig, known, file, RESTORE)
    for name, value in known.items():
        if type(value) in (int, float) and value <= 0 and not name.endswith("margin"):
            raise InputError(f"{file}: {name} is {value}, but must be positive. {RESTORE}")
    return config


def _trained_sizes(model: ModelConfig, defaults: ConfigSource) -> tuple[TrainedSize, ...]:
    """No file says. NVIDIA's models go by its tiers, and a toy by the one size that it defaults to."""
    if model.hidden_size >= SMALLEST_REAL_WIDTH:
        return nvidia_sizes("480" if model.hidden_act == "relu2" else "768")
    height, width, frames = map(defaults.fields.get, ("height", "width", "num_frames"))
    return (TrainedSize(height, width, frames, frames),) if height and width and frames else ()


def _read_defaults(source: Source) -> ConfigSource:
    file = source.root / DEFAULTS_FILE
    stored = upgrade(read_mapping(file), str(file)) if file.exists() else {}
    if source.base and "defaults" not in stored:
        return _read_defaults(source.base)
    if not file.exists():
        return ConfigSource(str(file))
    defaults = as_mapping(stored.get("defaults"), f"{file}: defaults")
    config = parse_source(drop_step_cache(defaults, str(file)), str(file))
    if paths := config.fields.keys() & {*PATH_FIELDS, *HINTS}:
        raise config.error(paths.pop(), "is refused: a checkpoint may not name files to read. Remove it.")
    return config


def _read_action_defaults(file: Path) -> ConfigSource:
    """What the framework's exporter says that a robot policy was trained on."""
    manifest = read_mapping(file).get("policy") if file.exists() else None
    stored = as_mapping(manifest or {}, f"{file}: policy")
    return parse_source({name: stored.get(key) for name, key in POLICY_MANIFEST.items()}, str(file))


def _fixed_sigmas(scheduler: dict[str, Any], root: Path) -> tuple[float, ...]:
    """A distilled checkpoint holds its schedule twice: for the framework, and for diffusers."""
    file = root / "scheduler" / "scheduler_config.json"
    sigmas = as_mapping(scheduler.get("fixed_step_sampler_config") or {}, str(file)).get("t_list")
    if sigmas is None and (file := root / "modular_model_index.json").exists():
        sigmas = read_mapping(file).get("distilled_sigmas")
    if sigmas is None:
        return ()
    if not (isinstance(sigmas, list) and all(type(sigma) in (int, float) and 0 <= sigma <= 1 for sigma in sigmas)):
        raise InputError(f"{file}: the distilled schedule is {sigmas!r:.80}, not a list of sigmas. {RESTORE}")
    return tuple(float(sigma) for sigma in sigmas if sigma > 0)


def _check_supported(stored: dict[str, Any], file: Path) -> None:
    """For `transformer/config.json` and `model_index.json`. Names all that is wrong with one at once."""
    flat = stored | {
        f"{k}.{name}": v for k, block in stored.items() if type(block) is dict for name, v in block.items()
    }
    found = [
        f"{name}: {json.dumps(flat[name]):.60}"
        for name, values in IMPLEMENTED.items()
        if flat.get(name) not in (None, *values)
    ]
    found += [name for name, block in stored.items() if block and OTHER_MODELS.fullmatch(name)]
    if OTHER_MODELS.fullmatch(name := str(stored.get("_class_name"))):
        found.append(f"_class_name: {name}")
    if found:
        raise InputError(f"{file}: cosmos3 does not implement {', '.join(found)}. {SUPPORTED}")
