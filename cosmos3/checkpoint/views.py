"""Stored tensors, presented as our linears hold them."""

from collections.abc import Iterable

from torch import Tensor

from cosmos3.checkpoint.shards import Entry, Shards
from cosmos3.quant.formats import Format
from cosmos3.quant.registry import LINEARS, format_of_weight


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
