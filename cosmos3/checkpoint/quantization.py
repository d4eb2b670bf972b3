"""A checkpoint's `quantization_config` declares its formats and its precision policy.

Only the linear layers of the blocks run quantized. Each one's stored dtype tells its format, so a checkpoint may mix
them.

| Format | Weights | Activations in a native step | Fast on |
|---|---|---|---|
| FP8 | E4M3, with one scale | E4M3, with one calibrated scale | sm_89 and later |
| NVFP4 | E2M1, with an E4M3 scale per 16 and one overall | the same; the overall one is calibrated | sm_100 and later |
| INT8 | a scale per output channel | a scale per token | sm_80 and later, and CPUs |

A GPU that lacks a format's instruction runs it with 16-bit activations, and warns. A CPU rounds FP8 and NVFP4 as a GPU
would, but gains no speed. A checkpoint that stores no policy runs every step natively.

FP8 and NVFP4 have ModelOpt's layout, in which NVFP4's block scales are row-major `[out, in / 16]`. INT8's layout is our
own. Its config has `quant_method: "cosmos3"`, `quant_algo: "INT8"` and `format_version: 1`. Each `weight` is int8
`[out, in]`, and each `weight_scale` is float32 `[out, 1]`. The codes in columns 2i and 2i + 1 sum to at most 128 in
size, which costs half a bit and keeps AVX2's matmul from saturating.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BaseModel, ConfigDict, Field, Strict
from torch import Tensor

from cosmos3.checkpoint.names import LinearSpec
from cosmos3.errors import InputError, suggest
from cosmos3.quant.formats import NVFP4_BLOCK, Format
from cosmos3.quant.gptq import Hessian
from cosmos3.quant.policy import ALL_NATIVE, Cosmos3MixedPrecisionConfig
from cosmos3.quant.registry import AT_LOAD, LINEARS, STORED
from cosmos3.request.documents import validated

_METHODS = {fmt.name: LINEARS[fmt].declaration["quant_method"] for fmt in STORED}
MODELOPT, OWN = (tuple(name for name in _METHODS if _METHODS[name] == method) for method in ("modelopt", "cosmos3"))
READABLE = (
    f"This release reads ModelOpt {' and '.join(MODELOPT)} with a first_last_n policy, its own {OWN[0]}, "
    "bitsandbytes' NF4, and ComfyUI's ConvRot with its comfy_quant tensors."
)
DENSE_MODULES = (
    *("proj_in", "proj_out", "time_embedder*", "audio_proj_in", "audio_proj_out", "action_proj_in"),
    *("action_proj_out", "lm_head", "model.visual*", "visual*"),
)


class _Window(BaseModel):
    model_config = ConfigDict(extra="forbid")
    count: Annotated[int, Strict(), Field(ge=0)]
    mode: Literal["a16", "native"]

    @property
    def a16_steps(self) -> int:
        return self.count if self.mode == "a16" else 0


class _StepPolicy(BaseModel):
    model_config = ConfigDict(extra="forbid")
    schema_version: Annotated[int, Strict(), Field(ge=1, le=1)]
    type: Literal["first_last_n"]
    index_space: Literal["denoising_loop_iteration"]
    scope: Annotated[list[str], Field(min_length=1)]
    default_mode: Literal["native"]
    first_steps: _Window
    last_steps: _Window
    overlap: Literal["a16"]
    reasoner: Literal["a16", "native"]


class _Runtime(BaseModel):
    diffusion_step_policy: _StepPolicy | None = None


class _Layer(BaseModel):
    quant_algo: Literal[*MODELOPT]  # type: ignore[valid-type]
    group_size: Literal[16] = 16


class _Declared(BaseModel):
    quant_method: str
    quant_algo: str
    ignore: list[str] = []
    quantized_layers: dict[str, _Layer] = {}
    smoothing_version: Literal[1] | None = Field(None, validation_alias=AliasPath("producer", "smoothing_version"))
    runtime: _Runtime | None = None
    checkpoint_weight_scale_layout: Literal["linear", "swizzled"] | None = None  # SGLang's two markers, for NVFP4.
    swap_weight_nibbles: bool = False


class _ModelOpt(_Declared):
    quant_method: Literal["modelopt"]
    quant_algo: Literal[*MODELOPT, "MIXED_PRECISION"]  # type: ignore[valid-type]
    weight_only: Literal[False] = False
    group_size: Literal[16] | None = None


class _Own(_Declared):
    quant_algo: Literal[*OWN]  # type: ignore[valid-type]
    format_version: Literal[1]


class _BitsAndBytes(BaseModel):
    load_in_8bit: Literal[False] = False
    bnb_4bit_quant_type: Literal["nf4"]


@dataclass(frozen=True)
class Quantization:
    policy: Cosmos3MixedPrecisionConfig | None = None  # None: no step can be native.
    default: Format = Format.DENSE
    ignore: tuple[str, ...] = ()
    by_layer: dict[str, Format] = field(default_factory=dict)
    is_smoothed: bool = False  # Whether `quantize` folded factors into its norms.
    scale_layout: Literal["linear", "swizzled"] | None = None  # Of NVFP4's block scales, if the config says.
    swaps_nibbles: bool = False  # Whether NVFP4's even columns are in the high nibbles.
    at_load: str | None = None  # The option `quantization`, if the files are dense.

    @property
    def is_dense(self) -> bool:
        return self.default is Format.DENSE and not self.by_layer

    @property
    def for_record(self) -> dict[str, str]:
        return {"quantization": self.at_load} if self.at_load else {}

    def quantized_at_load(self, name: str, model: str) -> "Quantization":
        if not isinstance(name, str) or name.lower() not in AT_LOAD:
            raise InputError(f"quantization is {name!r}. {suggest(str(name), AT_LOAD)} `cosmos3 quantize` has NVFP4.")
        if not self.is_dense:
            raise InputError(f"quantization is {name!r}, but {model} is quantized. Remove it, or name a dense model.")
        return Quantization(Cosmos3MixedPrecisionConfig(), AT_LOAD[name.lower()], at_load=name.lower())

    def format_of(self, name: str, place: LinearSpec) -> Format:
        """What the config promises for a linear. Once the weights are at hand, their dtype is believed instead."""
        default = Format.DENSE if any(fnmatch(name, pattern) for pattern in self.ignore) else self.default
        return self.by_layer.get(place.serving_name, self.by_layer.get(name, default))


def read_quantization(config: Any, file: str) -> Quantization:
    if config is None:
        return Quantization()
    method = config.get("quant_method") if isinstance(config, dict) else None
    if method == "bitsandbytes":
        validated(_BitsAndBytes, config, file, READABLE, "quantization_config")
        return Quantization(default=Format.NF4)
    is_own = method == "cosmos3"
    parsed: _Declared = validated(_Own if is_own else _ModelOpt, config, file, READABLE, "quantization_config")
    policy = ALL_NATIVE
    if stored := parsed.runtime and parsed.runtime.diffusion_step_policy:
        if "transformer" not in stored.scope:
            raise InputError(f"{file}: diffusion_step_policy.scope is {stored.scope}. Add 'transformer' to it.")
        policy = Cosmos3MixedPrecisionConfig(stored.first_steps.a16_steps, stored.last_steps.a16_steps, stored.reasoner)
    default = Format.DENSE if parsed.quant_algo == "MIXED_PRECISION" else Format[parsed.quant_algo]
    layers = {name: Format[layer.quant_algo] for name, layer in parsed.quantized_layers.items()}
    return Quantization(
        policy,
        default,
        tuple(parsed.ignore),
        layers,
        is_smoothed=parsed.smoothing_version is not None,
        scale_layout=parsed.checkpoint_weight_scale_layout,
        swaps_nibbles=parsed.swap_weight_nibbles,
    )


def quantized_tensors(
    name: str, weight: Tensor, input_amax: Tensor, fmt: Format, hessian: Hessian | None = None
) -> dict[str, Tensor]:
    return {f"{name}.{suffix}": tensor for suffix, tensor in LINEARS[fmt].export(weight, input_amax, hessian).items()}


def quantization_config(fmt: Format, policy: Cosmos3MixedPrecisionConfig | None) -> dict[str, Any]:
    config: dict[str, Any] = {"quant_algo": fmt.name, "producer": {"name": "cosmos3"}, "ignore": list(DENSE_MODULES)}
    if policy is not None:
        stored = {
            "schema_version": 1,
            "type": "first_last_n",
            "index_space": "denoising_loop_iteration",
            "scope": ["transformer"],
            "default_mode": "native",
            "first_steps": {"count": policy.first_steps, "mode": "a16"},
            "last_steps": {"count": policy.last_steps, "mode": "a16"},
            "overlap": "a16",
            "reasoner": policy.reasoner,
        }
        config["runtime"] = {"diffusion_step_policy": stored}
    if "quant_type" in LINEARS[fmt].declaration:  # diffusers' field, which comes with its own list of dense modules.
        config["modules_to_not_convert"] = [name.rstrip("*") for name in DENSE_MODULES if "." not in name]
    return config | LINEARS[fmt].declaration


def declaration(formats: Mapping[str, Format], policy: Cosmos3MixedPrecisionConfig | None) -> dict[str, Any]:
    """For linears in these formats, by `LinearSpec.serving_name`. Several make ModelOpt's mixed form."""
    first, *others = used = dict.fromkeys(formats.values())
    if not others:
        return quantization_config(first, policy)
    groups = {}
    layers: dict[str, Any] = {}
    for index, fmt in enumerate(used):
        names = sorted(name for name in formats if formats[name] is fmt)
        groups[f"group_{index}"] = LINEARS[fmt].declaration["config_groups"]["group_0"] | {"targets": names}
        grouping = {"group_size": NVFP4_BLOCK} if fmt is Format.NVFP4 else {}
        layers |= dict.fromkeys(names, {"quant_algo": fmt.name} | grouping)
    mixed = {"quant_algo": "MIXED_PRECISION", "config_groups": groups, "quantized_layers": layers}
    return quantization_config(Format.NVFP4, policy) | mixed
