"""A call as it travels between ranks: a small pickle, and beside it the tensors, which go from device to device."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def pack(value: Any, keys: Mapping[int, int], device: torch.device) -> tuple[bytes, list[Tensor]]:
    """An object whose `id` is in `keys` is already on the other ranks, and is only named."""
    tensors: list[Tensor] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if isinstance(part, Tensor) and part.device.type == device.type:
                tensors.append(part.detach())
                return tuple(part.shape), part.dtype
            return keys.get(id(part))

    Packer(file := io.BytesIO()).dump(value)
    return file.getvalue(), tensors


def unpack(data: bytes, kept: Mapping[int, Any], receive: Callable[[tuple[int, ...], torch.dtype], Tensor]) -> Any:
    """`receive` is called for each tensor, in the order in which `pack` listed them."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            return kept[name] if isinstance(name, int) else receive(*name)

    return Unpacker(io.BytesIO(data)).load()
