"""Making a quantized checkpoint from a dense one."""

import math
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.export import quantization_config, quantized_tensors, write_json, write_transformer
from cosmos3.checkpoint.names import linear_places
from cosmos3.checkpoint.shards import Shards
from cosmos3.checkpoint.source import NEGATIVE_PROMPT_FILE
from cosmos3.checkpoint.weights import Weights
from cosmos3.errors import InputError
from cosmos3.media.atomic import atomic_folder, check_writable
from cosmos3.quant.formats import NVFP4_BLOCK, Format
from cosmos3.quant.policy import Cosmos3MixedPrecisionConfig
from cosmos3.quant.registry import LINEARS
from cosmos3.request.documents import read_mapping
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement
from cosmos3.tools.quantize.calibrate import Seen, calibrate

COMPANION_FOLDERS = ("vae", "sound_tokenizer", "text_tokenizer", "scheduler", "vision_encoder")
COMPANION_SUFFIXES = (".json", ".jinja", ".txt", ".md", ".model", ".safetensors")
# The first maps the dense shards; the second is written last.
NOT_COPIED = ("model.safetensors.index.json", "model_index.json")


def check_quantizable(checkpoint: Checkpoint, destination: Path) -> None:
    source = checkpoint.source
    if checkpoint.quantization.policy is not None:
        raise InputError(f"{source.name}: is already quantized. Give the dense checkpoint that it was made from.")
    if os.path.lexists(destination):
        raise InputError(f"{destination}: exists. Name a new folder.")
    if destination.resolve().is_relative_to(source.root.resolve()):
        raise InputError(f"{destination}: lies inside the source, which is never altered. Name a folder outside it.")
    check_writable(destination, overwrite=False)
    for *_, name, shape in linear_places(checkpoint.model).values():
        if any(side % NVFP4_BLOCK for side in shape):
            raise InputError(f"{source.name}: the {name} linears are {shape}, but kernels need multiples of 16.")


def quantize(
    checkpoint: Checkpoint,
    destination: Path,
    fmt: Format,
    policy: Cosmos3MixedPrecisionConfig | None,
    calibration: Sequence[Request],
    placement: Placement,
    gptq: bool = False,
) -> None:
    """The folder is built under another name and renamed, so a checkpoint that loads is a whole one."""
    root, shards = checkpoint.source.root, Weights(checkpoint).shards
    companions = _companions(checkpoint)
    linears = set(linear_places(checkpoint.model))
    _check_space(destination, shards, linears, fmt, companions)
    seen: dict[str, Seen] = defaultdict(lambda: Seen(torch.ones(())))
    if LINEARS[fmt].is_calibrated:
        # A CUDA graph's replay runs no hooks.
        seen = calibrate(Model(checkpoint, replace(placement, compile=False)), calibration, with_grams=gptq)

    def parts() -> Iterator[dict[str, Tensor]]:
        for key in tqdm(sorted(shards.entries), "quantizing", unit="tensor", disable=None):
            tensor, name = shards.read([key])[key], key.removesuffix(".weight")
            if name not in linears:
                yield {key: tensor}
                continue
            if not tensor.isfinite().all():
                raise InputError(f"{shards.entries[key].file}: {key} is not finite. Download the checkpoint again.")
            largest, grams = seen[name].largest, seen[name].grams
            yield quantized_tensors(name, tensor, largest, fmt, None if grams is None else grams.to(placement.device))

    with atomic_folder(destination) as scratch:
        config = read_mapping(root / "transformer" / "config.json")
        config["quantization_config"] = quantization_config(fmt, policy)
        write_transformer(scratch / "transformer", config, parts())
        if LINEARS[fmt].declaration["quant_method"] == "modelopt":
            write_json(scratch / "hf_quant_config.json", quantization_config(fmt, None))
        for file in [*companions, root / "model_index.json"]:
            (copy := scratch / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _companions(checkpoint: Checkpoint) -> list[Path]:
    """The files that go over unchanged: codecs, tokenizers, licences and stored defaults, but no code or pickles."""
    source = checkpoint.source
    source.fetch([*(f"{folder}/*.safetensors" for folder in COMPANION_FOLDERS), "*.json", "*.jinja", "*.txt", "*.md"])
    nested = [file for folder in COMPANION_FOLDERS for file in source.root.glob(f"{folder}/*")]
    top = [file for file in source.root.iterdir() if file.suffix != ".safetensors" and file.name not in NOT_COPIED]
    files = [*nested, *top, source.root / NEGATIVE_PROMPT_FILE]
    return [f for f in files if f.is_file() and (f.suffix in COMPANION_SUFFIXES or f.name in ("LICENSE", "NOTICE"))]


def _check_space(destination: Path, shards: Shards, linears: set[str], fmt: Format, companions: list[Path]) -> None:
    needed = sum(file.stat().st_size for file in companions)
    for key, (_, shape, dtype) in shards.entries.items():
        dense = math.prod(shape) * (4 if dtype == torch.float32 else 2)
        needed += LINEARS[fmt].nbytes(*shape[::-1]) if key.removesuffix(".weight") in linears else dense
    free = shutil.disk_usage(next(parent for parent in destination.absolute().parents if parent.exists())).free
    if free < 1.02 * needed:
        raise InputError(
            f"{destination}: needs {needed / 1e9:.2f} GB, but its disk has {free / 1e9:.2f} GB. Free some."
        )
