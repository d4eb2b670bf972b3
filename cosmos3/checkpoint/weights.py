"""The transformer's tensors: checked against a model built on `meta`, and read as they are stored."""

import functools
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from cosmos3.checkpoint.at_load import QuantizedAtLoad
from cosmos3.checkpoint.community import CommunityShards
from cosmos3.checkpoint.config import Checkpoint, formats_of
from cosmos3.checkpoint.export import transformer_shards
from cosmos3.checkpoint.names import EMBEDDING, REDUNDANT_SUFFIXES, TEXT_HEAD, TOWERS, linear_places, stored_name
from cosmos3.checkpoint.quantization import READABLE
from cosmos3.checkpoint.shards import AGAIN, FLOATS, Shards, write_json
from cosmos3.checkpoint.source import WEIGHTS_FILE
from cosmos3.checkpoint.swizzled import Nvfp4Shards
from cosmos3.checkpoint.views import ShardsView
from cosmos3.errors import InputError
from cosmos3.model.block import Block, Tower
from cosmos3.model.heads import Heads
from cosmos3.quant.formats import Format
from cosmos3.quant.registry import LINEARS, WEIGHT_ONLY

SMOOTHING_FOLDER = "smoothing"  # Apart from the transformer's files, where other readers would take it for weights.
CHECKED_ROWS = 64  # Of each INT8 weight.
NORMS = {"qkv": "attention_norm", "up": "mlp_norm"}  # The groups of linears that read a norm.


class Weights:
    def __init__(self, checkpoint: Checkpoint, shards: Shards | None = None) -> None:
        self.config = checkpoint.model
        declared, linears = checkpoint.quantization, linear_places(self.config)
        community = CommunityShards(shards or transformer_shards(checkpoint.source), linears)
        self.shards: ShardsView = Nvfp4Shards(community, linears, declared)
        if declared.at_load:
            self._check(is_quantized=False)
            self.shards = QuantizedAtLoad(self.shards, linears, declared.default)
        self._check(is_quantized=not declared.is_dense or bool(community.formats))
        self._check_int8([name for name in linears if self.shards.format_of(name) is Format.INT8])

    def _check(self, is_quantized: bool) -> None:
        """Find each linear's format, and see that the files hold all that it needs and nothing else."""
        self.formats = formats_of(self.config, lambda name, _: self.shards.format_of(name))
        quantized = any(fmt is not Format.DENSE for t in TOWERS for block in self.formats[t] for fmt in block.values())
        declared = f"{self.shards.folder / 'config.json'}: quantization_config is"
        if is_quantized and not quantized:
            raise InputError(f"{declared} set, but the weights are dense. Remove it.")
        dtypes = {key: entry.dtype for key, entry in self.shards.entries.items()}
        narrow = [key for key, dtype in dtypes.items() if key.startswith("layers.") and dtype not in FLOATS]
        if not is_quantized and narrow:
            raise InputError(f"{declared} missing, but {narrow[0]} is quantized, as {dtypes[narrow[0]]}. {READABLE}")
        expected = self._expected()
        self.shards.check(expected)
        self._refuse_unknown(expected)
        for key in expected:
            if key.endswith(("_scale", "_scale_2", "_zeros")):
                self._check_scale(key)

    def check_split(self, ranks: int) -> None:
        """A tensor split may not cut through columns that share a scale or a rotation."""
        for name, place in linear_places(self.config).items():
            if place.tower == "generator" and place.group in ("out", "down"):
                fmt, rotation = self.shards.format_of(name), self.shards.entries.get(f"{name}.weight_rotation")
                group = rotation.shape[0] if rotation else LINEARS[fmt].column_group
                if place.shape[0] % (ranks * group):
                    raise InputError(
                        f"parallel has tensor={ranks}, but {name} is {fmt} with {place.shape[0]} columns in groups of "
                        f"{group}. Use fewer ranks for it, or split by sequence."
                    )

    def heads(self) -> Heads:
        with torch.device("meta"):
            heads = Heads(self.config)
        heads.load_state_dict(self.shards.read(heads.state_dict()), assign=True)
        return heads

    def embedding(self) -> Tensor:
        return self.shards.read([EMBEDDING])[EMBEDDING]

    def empty_block(self, tower: Tower, index: int) -> Block:
        with torch.device("meta"):
            return Block(self.config, tower, self.formats[tower][index])

    def _expected(self) -> dict[str, Tensor]:
        with torch.device("meta"):
            expected = Heads(self.config).state_dict()
            expected[EMBEDDING] = torch.empty(self.config.vocab_size, self.config.hidden_size)
        for tower in TOWERS:
            for index in range(self.config.num_hidden_layers):
                tensors = self.empty_block(tower, index).state_dict()
                expected |= {stored_name(tower, index, name): tensor for name, tensor in tensors.items()}
        return expected

    def _refuse_unknown(self, expected: dict[str, Tensor]) -> None:
        for key, entry in self.shards.entries.items():
            if key not in expected and key not in TEXT_HEAD and not key.endswith(REDUNDANT_SUFFIXES):
                raise InputError(
                    f"{entry.file}: holds {key}, a tensor that this release does not know, so the result would be "
                    "wrong without it. Export with plain max calibration (no SmoothQuant or AWQ), or use "
                    "`cosmos3 quantize`; and check that config.json belongs to these weights."
                )

    def _check_int8(self, names: list[str]) -> None:
        """ConvRot without its markers has our INT8's tensors, but does not keep our limit on pairs of columns."""
        for key, codes in self.shards.read(f"{name}.weight" for name in names).items():
            if codes[:CHECKED_ROWS].unflatten(1, (-1, 2)).sum(-1).abs().max() > 128:
                raise InputError(
                    f"{self.shards.entries[key].file}: {key} is INT8 that `cosmos3 quantize` did not write, and may "
                    "be rotated. If it is ConvRot, use the original file, which has comfy_quant tensors."
                )

    def _check_scale(self, key: str) -> None:
        scale = self.shards.read([key])[key]
        if scale.dtype == torch.float8_e4m3fn:
            # As bytes: 0x7F is NaN and all above it are negative. One block's scale may underflow to zero.
            usable = 0 < int(scale.view(torch.uint8).max()) < 0x7F
        elif self.shards.format_of(key.rpartition(".")[0]) in WEIGHT_ONLY:
            usable = bool(scale.isfinite().all())
        else:
            usable = bool((scale.isfinite() & (scale > 0)).all())
        if not usable:
            raise InputError(f"{self.shards.entries[key].file}: {key} is zero, negative or not finite. {AGAIN}")


def write_smoothing(root: Path, factors: dict[str, Tensor], config: dict[str, Any]) -> None:
    """Store what each norm was divided by and its linears multiplied by, and say so in the transformer's `config`."""
    (root / SMOOTHING_FOLDER).mkdir()
    (root / SMOOTHING_FOLDER / WEIGHTS_FILE).write_bytes(save(factors))
    config["quantization_config"]["producer"]["smoothing_version"] = 1
    write_json(root / "transformer" / "config.json", config)


class Smoothing:
    """`quantize --smoothing` shrinks a norm's large channels, and grows the weights that read them.

    The checkpoint then has a `smoothing/` folder, with a float32 vector of factors for each changed norm, and
    `quantization_config.producer.smoothing_version: 1`. Generating does not read it. Adapters and a trainer's weights
    are made for the dense norms, so cosmos3 rescales them by it. **Other engines do not, and apply an adapter wrongly
    with no warning.** So smooth only what cosmos3 will run.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def apply(self, name: str, dense: Tensor) -> Tensor:
        """The dense model's tensor `name`, or an adapter's first matrix for it, as this checkpoint needs it."""
        factors = self._factors.get(name)
        return dense if factors is None else dense.float() * factors.to(dense.device)

    @functools.cached_property
    def _factors(self) -> dict[str, Tensor]:
        if not self.checkpoint.quantization.is_smoothed:
            return {}
        config = self.checkpoint.model
        shards = Shards(self.checkpoint.source, SMOOTHING_FOLDER)
        shards.check(dict.fromkeys(shards.entries, torch.empty(config.hidden_size)))
        stored = shards.read(shards.entries)
        for norm, own in stored.items():
            if not (own.isfinite() & (own > 0)).all():
                raise InputError(f"{shards.entries[norm].file}: {norm} is zero, negative or not finite. {AGAIN}")
        factors: dict[str, Tensor] = {}
        for name, (tower, block, group, *_) in linear_places(config).items():
            if group in NORMS and (norm := stored_name(tower, block, NORMS[group])) in stored:
                factors |= {f"{name}.weight": stored[norm].clone(), norm: 1 / stored[norm]}
        return factors
