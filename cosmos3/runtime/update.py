"""Weights that a trainer can replace. New ones lie in host memory over the files, where streaming blocks find them."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches

import torch
from torch import Tensor

from cosmos3.checkpoint.config import Checkpoint
from cosmos3.checkpoint.names import REDUNDANT_SUFFIXES, linear_places
from cosmos3.checkpoint.shards import Shards, ShardsView
from cosmos3.checkpoint.weights import Smoothing, Weights
from cosmos3.errors import InputError
from cosmos3.quant.formats import Format
from cosmos3.quant.registry import LINEARS, WEIGHT_ONLY

INPUT_SCALE = ".input_scale"
DERIVED_SUFFIXES = (".weight_scale", ".weight_scale_2", *REDUNDANT_SUFFIXES)


class HeldShards(ShardsView):
    def __init__(self, stored: Shards) -> None:
        super().__init__(stored)
        self.held: dict[str, Tensor] = {}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        keys = list(keys)
        held = {key: self.held[key] for key in keys if key in self.held}
        return super().read(key for key in keys if key not in held) | held


class UpdatableWeights(Weights):
    """A model that is already loaded does not see a change. Load another from the same object."""

    shards: HeldShards

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.shards = HeldShards(self.shards)
        # What a trainer may send: the dense model's parameters, and the input scales that calibration found.
        entries = self.shards.entries
        self.shapes = {key: entries[key].shape for key in entries if not key.endswith(DERIVED_SUFFIXES)}
        self.shapes |= {f"{name}.weight": place.shape[::-1] for name, place in linear_places(self.config).items()}
        self.shapes |= {key: () for key in entries if key.endswith(INPUT_SCALE)}
        self.missing: set[str] = set()  # Dropped, and not sent again.
        self.smoothing = Smoothing(checkpoint)

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        if foreign := set(self.shards.formats.values()).intersection(WEIGHT_ONLY):
            raise InputError(f"weights: cosmos3 cannot quantize to {min(foreign)}. Start from the dense checkpoint.")
        for name, shape in shapes.items():
            if name not in self.shapes:
                nearest = get_close_matches(name, self.shapes, n=1, cutoff=0)[0]
                raise InputError(f"weights: there is no {name!r}. Use the checkpoint's names, such as {nearest!r}.")
            if tuple(shape) != self.shapes[name]:
                raise InputError(
                    f"weights: {name} is {list(shape)}, but must be {list(self.shapes[name])}. "
                    "Send the whole tensor, not a shard or its quantized form."
                )

    def pack(self, name: str, dense: Tensor) -> dict[str, Tensor]:
        """What the checkpoint would store for this parameter. Nothing is calibrated, so input scales stay."""
        dense = self.smoothing.apply(name, dense)
        if (fmt := self.shards.format_of(name.removesuffix(".weight"))) is Format.DENSE:
            return {name: dense}
        packed = LINEARS[fmt].pack(dense, torch.ones(()))
        stored = {f"{name.removesuffix('.weight')}.{suffix}": tensor for suffix, tensor in packed.items()}
        return {key: tensor for key, tensor in stored.items() if not key.endswith(INPUT_SCALE)}

    def replace(self, key: str, stored: Tensor) -> None:
        self.shards.held[key] = stored
        self.missing.discard(key)

    def hold(self) -> None:
        """Copy into host memory all that still lies in the files."""
        for key in self.shards.entries.keys() - self.shards.held.keys() - self.missing:
            self.shards.held[key] = self.shards.read([key])[key].clone()

    def drop(self) -> None:
        """The files' weights must not come back in place of a trainer's, so all count as missing."""
        self.shards.held = {key: scale for key, scale in self.shards.held.items() if key.endswith(INPUT_SCALE)}
        self.missing = {name for name in self.shapes if not name.endswith(INPUT_SCALE)}
