"""Two formats from other tools load as they are. They keep 16-bit activations, so they save memory and not time.

- **bitsandbytes' NF4** loads with or without double quantization. It is published as `SanDiegoDude/Cosmos3-Nano-nf4`
  and its Super versions. Nano's copy has no action weights, so it makes no actions.
- **ComfyUI's ConvRot**, in INT8 or INT4, is published as single files in `AkaneTendo25/Cosmos3-ConvRot`. Copy the dense
  checkpoint without the transformer's shards and their index, and save the file there as
  `transformer/diffusion_pytorch_model.safetensors`. It is known by its `comfy_quant` tensors, so keep them.

Both take adapters, but neither a precision policy nor a trainer's updates. A tensor split is refused if it would cut
through columns that share a scale or a rotation.

Our tests make small checkpoints with bitsandbytes and comfy-kitchen, and compare with the weights that those libraries
decode. INT4's rotation, which comfy-kitchen leaves out, follows the ComfyUI nodes' source. **None of the published
files has been loaded, and neither format has run on a GPU.**

ComfyUI's other formats, bitsandbytes' FP4 and 8-bit ones, wfen's Blockwise FP8 and NVFP4, and cosmos-lite's pickled
bundles are refused by name.
"""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BaseModel, Field, Json, PositiveInt
from torch import Tensor

from cosmos3.checkpoint.quantization import Quantization, read_quantization
from cosmos3.checkpoint.shards import Shards, ShardsView, open_safetensors
from cosmos3.checkpoint.source import Source, weight_files
from cosmos3.errors import InputError
from cosmos3.quant.formats import NVFP4_BLOCK, Format
from cosmos3.quant.linear import TILE_ROWS
from cosmos3.quant.registry import LINEARS
from cosmos3.quant.torch_ops import unswizzle
from cosmos3.quant.weight_only import MAX_ROTATION, RotatedLinear
from cosmos3.request.documents import read_mapping, validated

NF4_MARKER, COMFY_MARKER = ".weight.quant_state.bitsandbytes__nf4", ".comfy_quant"
INSTEAD = "Give the dense checkpoint that it was made from, with --quantization fp8 or int8, or to `cosmos3 quantize`."
COMFY_FORMATS = f"Of ComfyUI's formats only ConvRot is read: not plain INT8, FP8, or swizzled NVFP4. {INSTEAD}"
BLOCKWISE = "the Blockwise FP8 or NVFP4 layout of wfen's checkpoints"
OTHER_LAYOUTS = {  # By the ending of a tensor's name.
    ".weight_block_scale": BLOCKWISE,
    ".bitsandbytes__fp4": "bitsandbytes' FP4",
    ".SCB": "bitsandbytes' 8-bit format",
}
TILE = (128, 4)  # Of swizzled scales.
SAMPLED_ROWS = 2 * TILE[0]  # Of each linear's scales.
CONCLUSIVE = 6  # Standard deviations.
ShapesAndDtypes = dict[str, tuple[tuple[int, ...], torch.dtype]]


class _Nf4(BaseModel):
    """What a marker says of its linear. `stored` lists the file's tensors, and `translate` makes our format's."""

    our_format: ClassVar[Format] = Format.NF4
    shape: tuple[PositiveInt, PositiveInt]
    blocksize: Annotated[PositiveInt, Field(multiple_of=64)]
    nested_blocksize: PositiveInt | None = None  # With double quantization, the scales are codes too.
    nested_offset: float = 0

    def stored(self, rows: int, columns: int) -> ShapesAndDtypes:
        blocks = math.ceil(rows * columns / self.blocksize)
        layout: ShapesAndDtypes = {
            "weight": ((rows * columns // 2, 1), torch.uint8),
            "weight.quant_map": ((16,), torch.float32),
            "weight.absmax": ((blocks,), torch.uint8 if self.nested_blocksize else torch.float32),
        }
        if self.nested_blocksize:
            layout["weight.nested_quant_map"] = (256,), torch.float32
            layout["weight.nested_absmax"] = (math.ceil(blocks / self.nested_blocksize),), torch.float32
        return layout

    def translate(self, stored: Mapping[str, Tensor], rows: int, columns: int) -> dict[str, Tensor]:
        scale, levels = stored["weight.absmax"], stored["weight.quant_map"]
        if self.nested_blocksize:
            outer = stored["weight.nested_absmax"].repeat_interleave(self.nested_blocksize)[: len(scale)]
            scale = stored["weight.nested_quant_map"][scale.int()] * outer + self.nested_offset
        scale = scale.repeat_interleave(self.blocksize // 64)[: rows * columns // 64]
        return {
            "weight": stored["weight"].view(rows, -1),
            "weight_scale": scale.view(rows, -1),
            "weight_levels": torch.cartesian_prod(levels, levels),  # The even column is in the high nibble.
        }


class _ConvRotInt8(BaseModel):
    our_format: ClassVar[Format] = Format.CONVROT_INT8
    format: Literal["int8_tensorwise"]
    convrot: Literal[True]  # No default: a rotation that is declared in some other way must not pass for none.
    group_size: Literal[4, 16, 64, 256] = Field(256, alias="convrot_groupsize")

    def stored(self, rows: int, columns: int) -> ShapesAndDtypes:
        return {"weight": ((rows, columns), torch.int8), "weight_scale": ((rows, 1), torch.float32)}

    def translate(self, stored: Mapping[str, Tensor], rows: int, columns: int) -> dict[str, Tensor]:
        return {**stored, "weight_rotation": _rotation(4, self.group_size, columns)}


class _ConvRotInt4(BaseModel):
    our_format: ClassVar[Format] = Format.CONVROT_INT4
    format: Literal["awq_w4a16"]
    group_size: Literal[32, 64, 128, 256] = 32
    shape: tuple[PositiveInt, PositiveInt] = Field(alias="orig_shape")

    def stored(self, rows: int, columns: int) -> ShapesAndDtypes:
        groups = (columns // self.group_size, rows), torch.bfloat16
        return {"weight": ((rows, columns // 2), torch.int8), "weight_scale": groups, "weight_zeros": groups}

    def translate(self, stored: Mapping[str, Tensor], rows: int, columns: int) -> dict[str, Tensor]:
        levels = torch.arange(-8.0, 8.0)
        return {
            "weight": stored["weight"].view(torch.uint8),
            "weight_scale": stored["weight_scale"].T.repeat_interleave(self.group_size // 32, 1),
            "weight_zeros": stored["weight_zeros"].T.repeat_interleave(self.group_size // 32, 1),
            "weight_levels": torch.cartesian_prod(levels, levels).flip(1),  # The even column is in the low nibble.
            "weight_rotation": _rotation(2, self.group_size, columns),
        }


Marker = _Nf4 | _ConvRotInt8 | _ConvRotInt4
SCHEMAS: dict[str, tuple[Any, str]] = {  # Of each kind of marker, and the advice if one does not fit.
    NF4_MARKER: (Annotated[_Nf4, Json()], INSTEAD),
    COMFY_MARKER: (Annotated[_ConvRotInt8 | _ConvRotInt4, Field(discriminator="format"), Json()], COMFY_FORMATS),
}


@functools.cache
def _rotation(base: int, group_size: int, columns: int) -> Tensor:
    """A Kronecker power of a Hadamard matrix: Sylvester's of order 2 for INT4, the regular one of order 4 for INT8."""
    seed = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) if base == 2 else 1 - 2 * torch.eye(4).flip(0)
    hadamard = torch.ones(1, 1)
    while len(hadamard) < group_size:
        hadamard = torch.kron(hadamard, seed)
    groups = math.gcd(columns, MAX_ROTATION) // group_size
    return torch.kron(torch.eye(groups), hadamard / math.sqrt(group_size))


class CommunityShards(ShardsView):
    """A linear with a marker is presented in our layout for its format. Outside the blocks it is presented dense."""

    def __init__(self, stored: Shards, block_linears: Collection[str]) -> None:
        super().__init__(stored)
        _refuse_by_names(self.entries, self.folder)
        self._marked: dict[str, tuple[Marker, int, int]] = {}
        for key, text in stored.read(key for key in self.entries if key.endswith((NF4_MARKER, COMFY_MARKER))).items():
            name, file = key.removesuffix(NF4_MARKER).removesuffix(COMFY_MARKER), self.entries.pop(key).file
            schema, fix = SCHEMAS[key.removeprefix(name)]
            marker: Marker = validated(schema, bytes(text.flatten().view(torch.uint8).tolist()), file, fix, key)
            self._add(name, marker, file, name in block_linears)

    def _add(self, name: str, marker: Marker, file: Path, is_in_block: bool) -> None:
        weight = self.entries.get(f"{name}.weight")
        if weight is None or len(weight.shape) != 2:
            raise InputError(f"{file}: {name} is marked as quantized, but has no matrix of weights. {INSTEAD}")
        shape = rows, columns = getattr(marker, "shape", weight.shape)
        group_size = getattr(marker, "group_size", 64)
        if isinstance(marker, _Nf4) and not is_in_block:  # Its blocks run on across rows, which may be narrow here.
            rows, columns = rows * columns // group_size, group_size
        if columns % group_size:
            raise InputError(f"{file}: {name} has {columns} columns, but needs a multiple of {group_size}. {INSTEAD}")
        layout = {f"{name}.{suffix}": like for suffix, like in marker.stored(rows, columns).items()}
        self.stored.check({key: torch.empty(size, dtype=dtype, device="meta") for key, (size, dtype) in layout.items()})
        for key in layout:
            del self.entries[key]
        self.entries[f"{name}.weight"] = weight._replace(shape=shape, dtype=torch.bfloat16)
        if is_in_block:
            self.present(name, marker.our_format, (columns, rows))
        self._marked[name] = marker, rows, columns

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        names = {key: key.rpartition(".weight")[0] for key in keys}
        tensors = self.stored.read(key for key, name in names.items() if name not in self._marked)
        for name in self._marked.keys() & names.values():
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in self._translate(name).items()}
        return {key: tensors[key] for key in names}

    def _translate(self, name: str) -> dict[str, Tensor]:
        marker, rows, columns = self._marked[name]
        stored = self.stored.read(f"{name}.{suffix}" for suffix in marker.stored(rows, columns))
        tensors = marker.translate({key.removeprefix(f"{name}."): x for key, x in stored.items()}, rows, columns)
        if name in self.formats:
            return tensors
        with torch.device("meta"):
            linear = LINEARS[marker.our_format](columns, rows)
        linear.load_state_dict(tensors, assign=True)

        def dense_rows(tile: slice) -> Tensor:
            values = linear.decode(tile, torch.float32)
            return linear.rotate(values) if isinstance(linear, RotatedLinear) else values

        dense = torch.empty(rows, columns, dtype=torch.bfloat16)
        for start in range(0, rows, TILE_ROWS):
            dense[start : start + TILE_ROWS] = dense_rows(slice(start, start + TILE_ROWS))
        return {"weight": dense.view(self.entries[f"{name}.weight"].shape)}


class Nvfp4Shards(ShardsView):
    """Some exporters save NVFP4's block scales in cuBLAS's tiled order, which is called swizzled.

    Read as flat ones, they would give wrong clips. They load if `quantization_config` has
    `"checkpoint_weight_scale_layout": "swizzled"`, and `"swap_weight_nibbles": true` says that even columns are in the
    high nibbles.

    ModelOpt's `enable_swizzle_layout` writes no marker. Without one, cosmos3 tests which order better fits the large
    rows and columns that trained weights have. If it is clearly the swizzled one, the checkpoint is refused, and the
    error gives the line to add. Scales that show neither order, as random ones do, are read as flat. The value
    `"linear"` skips the test.
    """

    def __init__(self, stored: Shards, linears: Iterable[str], declared: Quantization) -> None:
        super().__init__(stored)
        names = [name for name in linears if self.format_of(name) is Format.NVFP4]
        self._swapped = {f"{name}.weight" for name in names if declared.swaps_nibbles}
        shapes = {}  # Of the scales that fill whole tiles, as swizzled ones do, when they are flat.
        for name in names:
            scale, codes = self.entries.get(f"{name}.weight_scale"), self.entries[f"{name}.weight"].shape
            flat = (codes[0], codes[1] * 2 // NVFP4_BLOCK) if len(codes) == 2 else (0, 0)
            padded = tuple(side + -side % tile for side, tile in zip(flat, TILE, strict=True))
            if scale and (scale.shape, scale.dtype) == (padded, torch.float8_e4m3fn):
                shapes[f"{name}.weight_scale"] = flat
            elif scale and declared.scale_layout == "swizzled":
                raise InputError(f"{scale.file}: {name}.weight_scale is not swizzled, as config.json says that it is.")
        self._swizzled = shapes if declared.scale_layout == "swizzled" else {}
        self.entries |= {key: self.entries[key]._replace(shape=flat) for key, flat in self._swizzled.items()}
        if declared.scale_layout is None and self._look_swizzled(shapes):
            raise InputError(
                f"{self.folder / 'config.json'}: the NVFP4 scales look swizzled, but nothing here says so. If they "
                'were exported so, add "checkpoint_weight_scale_layout": "swizzled" to quantization_config. If you '
                'know that they are flat, give it as "linear".'
            )

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The scales are flat, and even columns are in the low nibbles."""
        tensors = self.stored.read(keys)
        for key in tensors.keys() & self._swizzled:
            rows, columns = self._swizzled[key]
            tensors[key] = unswizzle(tensors[key])[:rows, :columns].contiguous()
        for key in tensors.keys() & self._swapped:
            tensors[key] = (tensors[key] << 4) | (tensors[key] >> 4)
        return tensors

    def _look_swizzled(self, shapes: dict[str, tuple[int, int]]) -> bool:
        if any(self.entries[key].shape != flat for key, flat in shapes.items()):
            return True  # They are padded.
        # A set, as layers that repeat are no further evidence.
        scores = {swizzling_score(scale[:SAMPLED_ROWS]) for scale in self.stored.read(shapes).values()} - {0.0}
        return sum(scores) > CONCLUSIVE * math.sqrt(len(scores))


def swizzling_score(scale: Tensor) -> float:
    """How much better the rows and columns explain these scales once they are unswizzled.

    A trained weight has large rows and large columns, which the wrong order scatters. For a random one, the score is
    about a standard normal variable.
    """

    def unexplained(scale: Tensor) -> float:
        logs = scale.float().clamp(min=2.0**-9).log2().double()
        logs -= logs.mean(0, keepdim=True)
        logs -= logs.mean(1, keepdim=True)
        return float(logs.square().mean())

    flat, tiled = unexplained(scale), unexplained(unswizzle(scale))
    if not flat + tiled > 0:
        return 0.0
    # By chance, each of the two fits explains a chi-squared share with a degree for each row and each column.
    return (flat - tiled) / (flat + tiled) * scale.numel() / math.sqrt(sum(scale.shape))


def tensor_names(folder: Path) -> Collection[str]:
    """Those that can be known without a download. A damaged file is reported once weights are read."""
    files, listed = weight_files(folder)
    if not listed:
        with suppress(InputError), open_safetensors(folder / files[0]) as file:
            return set(file.keys())
    return listed


def stored_quantization(file: Path, config: Mapping[str, Any], names: Collection[str]) -> Quantization:
    """What the config says. ConvRot's stays dense, so that only the `names` of its tensors can tell a plan."""
    if "blockwise" in str(config.get("quant_recipe")):
        raise InputError(f"{file}: quant_recipe names {BLOCKWISE}, which cosmos3 does not read. {INSTEAD}")
    _refuse_by_names(names, file.parent)
    declared = read_quantization(config.get("quantization_config"), str(file))
    linears = [key.removesuffix(COMFY_MARKER) for key in names if key.endswith(COMFY_MARKER)]
    marked = {name: Format.CONVROT_INT4 if f"{name}.weight_zeros" in names else Format.CONVROT_INT8 for name in linears}
    return Quantization(by_layer=marked) if marked else declared


def refuse_cosmos_lite(source: Source) -> None:
    source.fetch(["manifest.json"])
    file = source.root / "manifest.json"
    if file.exists() and read_mapping(file).get("artifact_type") == "cosmos3_robolab_quantized_policy":
        raise InputError(f"{file}: this is a cosmos-lite bundle, which is pickled and so is never read. {INSTEAD}")


def _refuse_by_names(names: Collection[str], folder: Path) -> None:
    for key in names:
        layout = OTHER_LAYOUTS.get(key[key.rfind(".") :])
        linear, has_own_scale, _ = key.partition(".weight_quantizer._scale")
        if has_own_scale and not any(f"{linear}.{kind}_scale" in names for kind in ("weight", "input")):
            layout = BLOCKWISE
        if layout:
            raise InputError(f"{folder}: {key} shows {layout}, which cosmos3 does not read. {INSTEAD}")
