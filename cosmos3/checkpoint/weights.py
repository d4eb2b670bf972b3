"""The transformer's tensors: checked against a model built on `meta`, and read as they are stored."""

import functools
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.checkpoint.community import CommunityShards, Nvfp4Shards
from cosmos3.checkpoint.config import Checkpoint, formats_of
from cosmos3.checkpoint.export import ExportShards
from cosmos3.checkpoint.names import EMBEDDING, TOWERS, LinearSpec, is_unread, linear_places, stored_name
from cosmos3.checkpoint.quantization import READABLE
from cosmos3.checkpoint.shards import AGAIN, FLOATS, Shards, ShardsView, write_json
from cosmos3.checkpoint.source import WEIGHTS_FILE
from cosmos3.errors import InputError
from cosmos3.model.block import Block, Tower
from cosmos3.model.heads import Heads
from cosmos3.quant.formats import Format
from cosmos3.quant.registry import LINEARS, WEIGHT_ONLY

SMOOTHING_FOLDER = "smoothing"  # Apart from the transformer's files, where other readers would take it for weights.
CHECKED_ROWS = 64  # Of each INT8 weight.
ALIGNMENT = 64  # Of the tensors that are quantized at load, in their file.
NORMS = {"qkv": "attention_norm", "up": "mlp_norm"}  # The groups of linears that read a norm.


class Weights:
    def __init__(self, checkpoint: Checkpoint, shards: Shards | None = None) -> None:
        self.config = checkpoint.model
        source, declared, linears = checkpoint.source, checkpoint.quantization, linear_places(self.config)
        shards = shards or (ExportShards(source) if source.base else Shards(source, "transformer"))
        community = CommunityShards(shards, linears)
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
            if key not in expected and not is_unread(key):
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


class QuantizedAtLoad(ShardsView):
    """`quantization` turns a dense checkpoint into `fp8` or `int8` as it loads. It then counts as one stored so.

    Both give each output channel and each token a scale of its own, so nothing is calibrated. INT8 gives the same
    result as `cosmos3 quantize`. FP8 rounds the weights as that does, but keeps more of the smallest. The policy is 3/3
    unless you give another.

    - The CPU quantizes one linear layer at a time, so the dense model never has to fit in memory.
    - The codes go to a temporary file, which goes when the process ends. It takes half the transformer's size in
      `TMPDIR`, for each rank and each replica. Where `/tmp` is in memory, set `TMPDIR` to a folder on disk.
    - The record holds the choice as `run.quantization`. A batch does not count clips made with another as finished, and
      replaying a record without `--model` applies it again.
    - `compare` and `tune` take the dense weights as their reference.
    - FP8's matmul applies the scales itself in bfloat16. In other dtypes, and on Windows, they take a further pass.
      Neither has run on a GPU.
    """

    def __init__(self, dense: Shards, linears: Mapping[str, LinearSpec], fmt: Format) -> None:
        super().__init__(dense)
        _check_space(sum(LINEARS[fmt].nbytes(*linear.shape) for linear in linears.values()), fmt)
        # It has no name, so it goes with the process, however that ends. Blocks that stream are mapped from it.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the weights)
        weakref.finalize(self, self._file.close)
        self._spans: dict[str, range] = {}
        for name, linear in tqdm(linears.items(), "quantizing", unit="linear", disable=None, leave=False, delay=1):
            self.present(name, fmt, linear.shape)
            for suffix, tensor in self._quantize(f"{name}.weight", fmt).items():
                self._append(f"{name}.{suffix}", tensor)
        self._file.flush()

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        spans = {key: self._spans[key] for key in keys if key in self._spans}
        tensors = self.stored.read(key for key in keys if key not in spans)
        if not spans:
            return tensors
        start = min(span.start for span in spans.values())
        stop = max(span.stop for span in spans.values())
        mapped = torch.from_numpy(np.memmap(self._file, mode="c", offset=start, shape=stop - start))
        for key, span in spans.items():
            _, shape, dtype = self.entries[key]
            assert isinstance(dtype, torch.dtype)
            tensors[key] = mapped[span.start - start : span.stop - start].view(dtype).view(shape)
        return tensors

    def _quantize(self, key: str, fmt: Format) -> dict[str, Tensor]:
        """On the CPU, so that every device gets the same codes, and the GPU's memory plan holds."""
        weight = self.stored.read([key])[key]
        packed = LINEARS[fmt].pack(weight, torch.ones(()))
        if not packed["weight_scale"].isfinite().all():
            raise InputError(f"{self.entries[key].file}: {key} is not finite. {AGAIN}")
        return packed

    def _append(self, key: str, tensor: Tensor) -> None:
        start = self._file.tell()
        self._file.write(tensor.view(torch.uint8).numpy().data)
        self._file.write(bytes(-tensor.nbytes % ALIGNMENT))
        self._spans[key] = range(start, start + tensor.nbytes)


def _check_space(needed: int, fmt: Format) -> None:
    folder = tempfile.gettempdir()
    if (free := shutil.disk_usage(folder).free) < needed:
        raise InputError(
            f"quantization keeps {needed / 1e9:.1f} GB of {fmt.bits}-bit weights in {folder}, which has "
            f"{free / 1e9:.1f} GB free. Free some, or set TMPDIR to a folder on a larger disk."
        )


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
