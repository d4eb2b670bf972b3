"""Making a quantized checkpoint from a dense one."""

import math
import os
import shutil
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from cosmos3.batch.planning import Planner
from cosmos3.batch.samples import Overrides, for_each, load_samples, resolve_samples
from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.names import REDUNDANT_SUFFIXES, linear_places
from cosmos3.checkpoint.quantization import declaration, quantized_tensors
from cosmos3.checkpoint.shards import Shards, write_json, write_transformer
from cosmos3.checkpoint.source import NEGATIVE_PROMPT_FILE
from cosmos3.checkpoint.weights import Weights, write_smoothing
from cosmos3.errors import InputError
from cosmos3.media.atomic import atomic_folder, check_writable, remove_abandoned
from cosmos3.quant.formats import NVFP4_BLOCK, Format
from cosmos3.quant.policy import ALL_NATIVE, Cosmos3MixedPrecisionConfig
from cosmos3.quant.registry import LINEARS
from cosmos3.request.documents import read_mapping
from cosmos3.request.files import Sample
from cosmos3.request.schema import NO_SPEEDUPS, Request
from cosmos3.request.sources import ConfigSource, parse_source, stack
from cosmos3.runtime.model import Model
from cosmos3.runtime.placement import Placement
from cosmos3.tools.quantize.calibrate import BUILT_IN_PROMPTS, calibrate
from cosmos3.tools.quantize.fit import Fitter, most_sensitive, reasoner_note

COMPANION_FOLDERS = ("vae", "sound_tokenizer", "text_tokenizer", "scheduler", "vision_encoder")
COMPANION_SUFFIXES = (".json", ".jinja", ".txt", ".md", ".model", ".safetensors")
# The first maps the dense shards; the second is written last.
NOT_COPIED = ("model.safetensors.index.json", "model_index.json")
HEADER_BYTES = 160  # More than safetensors takes to describe a tensor.
MAX_TENSORS_OF_A_LINEAR = 6


@dataclass(frozen=True)
class Recipe:
    format: Format
    policy: Cosmos3MixedPrecisionConfig | None  # To store.
    gptq: bool = False
    smooths: bool = False  # With `gptq`.
    texts: Sequence[str] = ()  # For the reasoner, beside the samples' prompts.
    max_size: int | None = None  # Of the transformer's weight files. NVFP4 layers become FP8 up to it.


def policy_to_store(overrides: Overrides) -> Cosmos3MixedPrecisionConfig | None:
    default = ConfigSource("the defaults", {"policy": Cosmos3MixedPrecisionConfig()})
    policy = stack([default, overrides.config, overrides.flags], "the flags").fields["policy"]
    if not isinstance(policy, Cosmos3MixedPrecisionConfig):
        raise InputError("A checkpoint stores a first/last policy only. Pass a tuned one to `generate --config`.")
    return None if policy == ALL_NATIVE else policy


def calibration_samples(checkpoint: Checkpoint, files: list[str], overrides: Overrides) -> list[Request]:
    """They run the dense weights in every step, whatever the samples or the new checkpoint say."""
    if not files and checkpoint.profile.lacks_control(overrides.config, overrides.flags):
        name = checkpoint.source.name
        raise InputError(f"{name} only follows a control video. Give -i samples with one, to calibrate on.")
    samples = load_samples(files) or [
        Sample(parse_source({"prompt": prompt}, "the built-in prompts"), f"prompt_{index}")
        for index, prompt in enumerate(BUILT_IN_PROMPTS)
    ]
    flags = replace(overrides.flags, fields=overrides.flags.fields | NO_SPEEDUPS | {"policy": ALL_NATIVE})
    return resolve_samples(samples, replace(overrides, flags=flags), checkpoint.profile)


def _check_quantizable(checkpoint: Checkpoint, destination: Path) -> None:
    source = checkpoint.source
    if not checkpoint.quantization.is_dense:
        raise InputError(f"{source.name}: is already quantized. Give the dense checkpoint that it was made from.")
    if source.base is not None:
        raise InputError(
            f"{source.name}: is a training export. Quantize it as it loads, with --quantization, or convert it "
            "first with NVIDIA's cosmos_framework.scripts.convert_model_to_diffusers."
        )
    if os.path.lexists(destination):
        raise InputError(f"{destination}: exists. Name a new folder.")
    if destination.resolve().is_relative_to(source.root.resolve()):
        raise InputError(f"{destination}: lies inside the source, which is never altered. Name a folder outside it.")
    check_writable(destination, overwrite=False)
    for *_, name, shape in linear_places(checkpoint.model).values():
        if any(side % NVFP4_BLOCK for side in shape):
            raise InputError(f"{source.name}: the {name} linears are {shape}, but kernels need multiples of 16.")


def quantize(
    checkpoint: Checkpoint, destination: Path, recipe: Recipe, samples: Sequence[Request], placement: Placement
) -> list[str]:
    """Return a line on each choice that it made."""
    _check_quantizable(checkpoint, destination)
    planner = Planner(checkpoint, placement, dry_run=False)
    for_each(samples, lambda request: planner.request(request, request.name))
    config = checkpoint.model
    weights, places = Weights(checkpoint), linear_places(config)
    shards = weights.shards
    companions = _companions(checkpoint)
    size = _transformer_bytes(shards, places, recipe.format)
    spare = 0 if recipe.max_size is None else _spare_bytes(size, _transformer_bytes(shards, places, Format.FP8), recipe)
    _check_space(destination, size + spare + sum(file.stat().st_size for file in companions))
    for key in (f"{name}.weight" for name in places):
        if not shards.read([key])[key].isfinite().all():
            raise InputError(f"{shards.entries[key].file}: {key} is not finite. Download the checkpoint again.")
    formats = {place[:3]: recipe.format for place in places.values()}
    factors: dict[str, Tensor] = {}
    notes = []
    parts: Iterable[dict[str, Tensor]]
    if LINEARS[recipe.format].is_calibrated:
        model = Model(checkpoint, replace(placement, compile=False), weights)  # A CUDA graph's replay runs no hooks.
        calibration = calibrate(model, samples, recipe.texts, records=recipe.gptq or spare > 0)
        if spare:
            formats |= dict.fromkeys(most_sensitive(model, calibration, spare), Format.FP8)
            kept = sum(formats[place[:3]] is Format.FP8 for place in places.values())
            notes.append(f"{kept} of {len(places)} linears stay in FP8.")
        if recipe.gptq:
            notes.append(reasoner_note(calibration, config))
        fitter = Fitter(model, calibration, formats, recipe.gptq, recipe.smooths, factors)
        parts = tqdm(fitter.blocks(), "quantizing", 2 * config.num_hidden_layers, unit="block", disable=None)
    else:
        dense = ((name, shards.read([f"{name}.weight"])[f"{name}.weight"]) for name in places)
        parts = (quantized_tensors(name, weight, torch.ones(()), recipe.format) for name, weight in dense)
        parts = tqdm(parts, "quantizing", len(places), unit="linear", disable=None)

    root = checkpoint.source.root
    by_name = {place.serving_name: formats[place[:3]] for place in places.values()}
    with atomic_folder(destination) as scratch:  # So a checkpoint that loads is a whole one.
        stored = read_mapping(root / "transformer" / "config.json")
        stored["quantization_config"] = declared = declaration(by_name, recipe.policy)
        tensors = _with_the_rest(parts, shards, is_mixed="quantized_layers" in declared)
        write_transformer(scratch / "transformer", stored, tensors)
        if factors:
            write_smoothing(scratch, factors, stored)
        if declared["quant_method"] == "modelopt":
            write_json(scratch / "hf_quant_config.json", {key: declared[key] for key in declared.keys() - {"runtime"}})
        for file in [*companions, root / "model_index.json"]:
            copy = scratch / file.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        checkpoint.source.require_unchanged()
    return notes


def _with_the_rest(parts: Iterable[dict[str, Tensor]], shards: Shards, is_mixed: bool) -> Iterator[dict[str, Tensor]]:
    """`parts`, and then the tensors that go over unchanged. Only all-FP8 checkpoints repeat their scales."""
    left = set(shards.entries)
    for part in parts:
        left -= part.keys()
        yield {key: tensor for key, tensor in part.items() if not (is_mixed and key.endswith(REDUNDANT_SUFFIXES))}
    yield from (shards.read([key]) for key in sorted(left))


def _companions(checkpoint: Checkpoint) -> list[Path]:
    """The files that go over unchanged: codecs, tokenizers, licences and stored defaults, but no code or pickles."""
    source = checkpoint.source
    source.fetch([*(f"{folder}/*.safetensors" for folder in COMPANION_FOLDERS), "*.json", "*.jinja", "*.txt", "*.md"])
    nested = [file for folder in COMPANION_FOLDERS for file in source.root.glob(f"{folder}/*")]
    top = [file for file in source.root.iterdir() if file.suffix != ".safetensors" and file.name not in NOT_COPIED]
    files = [*nested, *top, source.root / NEGATIVE_PROMPT_FILE]
    return [f for f in files if f.is_file() and (f.suffix in COMPANION_SUFFIXES or f.name in ("LICENSE", "NOTICE"))]


def _transformer_bytes(shards: Shards, linears: Container[str], fmt: Format) -> int:
    """The most that its weight files take."""
    total = 0
    for key, (_, shape, dtype) in shards.entries.items():
        if key.removesuffix(".weight") in linears:
            total += LINEARS[fmt].nbytes(*shape[::-1]) + MAX_TENSORS_OF_A_LINEAR * HEADER_BYTES
        else:
            total += math.prod(shape) * (4 if dtype == torch.float32 else 2) + HEADER_BYTES
    return total


def _spare_bytes(smallest: int, largest: int, recipe: Recipe) -> int:
    assert recipe.max_size is not None
    if not smallest < recipe.max_size < largest:
        raise InputError(
            f"--max-size is {recipe.max_size:,} bytes, but the transformer takes {smallest:,} in NVFP4 and "
            f"{largest:,} in FP8. Give a size between them, or remove it and choose one of the two by --format."
        )
    return recipe.max_size - smallest


def _check_space(destination: Path, needed: int) -> None:
    remove_abandoned(destination.parent)
    free = shutil.disk_usage(next(parent for parent in destination.absolute().parents if parent.exists())).free
    if free < 1.02 * needed:
        raise InputError(
            f"{destination}: needs {needed / 1e9:.2f} GB, but its disk has {free / 1e9:.2f} GB. Free some."
        )
