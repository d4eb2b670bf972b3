"""The safetensors files of one component, read without copying and written a shard at a time."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cosmos3.checkpoint.source import INDEX_FILE, WEIGHTS_FILE, Source, weight_files
from cosmos3.errors import InputError
from cosmos3.quant.formats import Format
from cosmos3.quant.registry import LINEARS, format_of_weight

SHARD_BYTES = 2**30
AGAIN = "Download or export the checkpoint again."
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I8": torch.int8,
}


class Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # The file's own name for it, if it is none that a checkpoint should hold.


class Shards:
    """Only the files that the index lists are fetched or read: real repositories hold stray ones."""

    def __init__(self, source: Source, component: str, single: str = WEIGHTS_FILE) -> None:
        self.source, self.folder = source, source.root / component
        files, listed = weight_files(self.folder, single)
        source.fetch([Path(component, name).as_posix() for name in files])
        is_absent = not listed and not (self.folder / single).exists()
        if is_absent and (others := source.unused_weights(component)):
            raise InputError(
                f"{self.folder}: holds {others[0]}, but only {single}, or the shards in its index, are read. "
                f"To use those weights, save them as safetensors under the name {single}."
            )
        self.entries: dict[str, Entry] = {}
        for name in files:
            header = read_header(self.folder / name)
            self.entries |= {key: entry for key, entry in header.items() if listed.get(key, name) == name}

    def check(self, expected: Mapping[str, Tensor]) -> None:
        """By the headers alone, each of `expected` must be stored in its shape and its kind of dtype."""
        if wrapped := next((key for key in self.entries if ".base_layer." in key), None):
            raise InputError(
                f"{self.folder}: holds {wrapped}, so it was saved with its LoRA layers in place. Call fuse_lora() and "
                "unload_lora() before saving, or save the adapter alone and give it as lora_path."
            )
        for key, like in expected.items():
            if key not in self.entries:
                raise InputError(f"{self.folder}: the tensor {key} is missing. {AGAIN}")
            file, shape, dtype = self.entries[key]
            shape_fits = shape == like.shape or (shape == (1,) and like.ndim == 0)
            dtype_fits = dtype in FLOATS if like.dtype in FLOATS else dtype == like.dtype
            if not (shape_fits and dtype_fits):
                raise InputError(
                    f"{file}: {key} is {dtype} {list(shape)}, but config.json calls for {like.dtype} "
                    f"{list(like.shape)}. Use the config that came with these weights."
                )

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Map the tensors without copying them. Their pages leave the process when the last of them is dropped."""
        by_file: dict[Path, list[str]] = {}
        for key in keys:
            by_file.setdefault(self.entries[key].file, []).append(key)
        tensors: dict[str, Tensor] = {}
        for path, names in by_file.items():
            self.source.require_unchanged()
            with open_safetensors(path) as file:
                tensors |= {name: file.get_tensor(name) for name in names}
        return tensors


class ShardsView(Shards):
    """The tensors of `stored`, until a subclass presents some of them otherwise."""

    def __init__(self, stored: Shards) -> None:
        self.stored, self.folder = stored, stored.folder
        self.entries = dict(stored.entries)
        # Of the linears whose dtype does not tell it.
        self.formats: dict[str, Format] = dict(stored.formats) if isinstance(stored, ShardsView) else {}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        return self.stored.read(keys)

    def format_of(self, name: str) -> Format:
        weight = self.entries.get(f"{name}.weight")
        return self.formats.get(name) or format_of_weight(weight and weight.dtype)

    def present(self, name: str, fmt: Format, shape: tuple[int, int]) -> None:
        """List the tensors of a linear from `shape[0]` to `shape[1]` features as `fmt` has them."""
        file = self.entries[f"{name}.weight"].file
        self.formats[name] = fmt
        for suffix, layout in LINEARS[fmt].layout(*shape).items():
            self.entries[f"{name}.{suffix}"] = Entry(file, *layout)


def read_header(path: Path) -> dict[str, Entry]:
    with open_safetensors(path) as file:
        parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118  (not a mapping)
        return {
            key: Entry(path, tuple(part.get_shape()), DTYPES.get(part.get_dtype(), part.get_dtype()))
            for key, part in parts.items()
        }


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise InputError(f"{path}: is missing. Download the checkpoint again; only safetensors weights are read.")
    try:
        path.open("rb").close()  # safetensors calls any file that it cannot open missing, whatever the reason.
    except OSError as error:
        raise InputError(f"{path}: cannot be opened ({error.strerror}). Check its mode and `ulimit -n`.") from None
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: is truncated or damaged ({error}). Download it again (in a git clone, run `git lfs pull`)."
        ) from None


def write_transformer(folder: Path, config: dict[str, Any], parts: Iterable[dict[str, Tensor]]) -> None:
    """`parts` is read lazily, and no more than a shard of it is held."""
    folder.mkdir(parents=True)
    written: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(pending, folder / str(len(written)), metadata={"format": "pt"})
        written.append(list(pending))
        pending.clear()

    for part in parts:
        if sum(tensor.nbytes for tensor in pending.values()) >= SHARD_BYTES:
            flush()
        pending.update({name: tensor.contiguous() for name, tensor in part.items()})
        total += sum(tensor.nbytes for tensor in part.values())
    flush()
    weight_map: dict[str, str] = {}
    write_json(folder / "config.json", config)
    for index, names in enumerate(written):
        numbered = WEIGHTS_FILE.replace(".", f"-{index + 1:05d}-of-{len(written):05d}.")
        file = (folder / str(index)).rename(folder / (numbered if len(written) > 1 else WEIGHTS_FILE))
        file.chmod((folder / "config.json").stat().st_mode)  # safetensors makes its files private.
        weight_map |= dict.fromkeys(names, file.name)
    if len(written) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")
