"""A model runs in bfloat16 on the GPU if there is one, and otherwise in float32 on the CPU.

**Jetson and DGX Spark** have one memory for the CPU and the GPU, and the plan budgets it once. Neither has run cosmos3.
JetPack 6 stops at torch 2.10, while cosmos3 needs 2.11.

**Windows** has not run it either. Importing and generating need no module that only Unix has, but the server and costly
JSON schemas do. The package holds symbolic links, so make a checkout there with `git clone -c core.symlinks=true`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from pydantic import ByteSize, TypeAdapter

from cosmos3.errors import InputError, suggest
from cosmos3.parallel.layout import Layout
from cosmos3.quant.cards import Card, card_named
from cosmos3.quant.formats import cpu_has_fast_bfloat16

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
SIZE = re.compile(r"\d{1,20}(\.\d+)?\s*([KMGT](iB|B)?|B)?", re.IGNORECASE)  # pydantic alone reads "1,5GB" as 1.


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    max_memory: int | None = None
    compile: bool = False
    layout: Layout = field(default_factory=Layout)  # With several ranks, `device` and `max_memory` are each one's.
    card: Card | None = None  # A GPU that is only planned for.

    @classmethod
    def choose(
        cls,
        device: str | int | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        max_memory: str | int | None = None,
        compile: bool = False,
        parallel: str | Mapping[str, int] | Layout | None = None,
    ) -> Placement:
        """By default: bfloat16 on the GPU if there is one, else float32 on the CPU."""
        if device in (None, "auto"):
            device = "cuda" if torch.cuda.is_available() else "cpu"
        spelled = f"cuda:{device}" if isinstance(device, int) else str(device)
        is_device = re.fullmatch(r"cpu|cuda(:[1-9]?[0-9])?", spelled)  # torch's index is one byte, and wraps around.
        card = None if is_device else card_named(str(device), "device", "'cpu', 'cuda' or 'cuda:N'. To plan, name ")
        chosen = torch.device("cuda" if card else spelled)
        name = str(dtype or ("float32" if chosen.type == "cpu" else "bfloat16")).removeprefix("torch.").lower()
        if name not in DTYPES:
            raise InputError(f"dtype is {name!r}. {suggest(name, DTYPES)}")
        if (layout := Layout.parse(parallel)).ranks > 1 and compile:
            raise InputError("compile and parallel do not work together. Keep one.")
        most = None if max_memory is None else parse_bytes(max_memory)
        return cls(chosen, DTYPES[name], most, compile, layout, card)

    @property
    def hardware(self) -> torch.device | Card:
        """What decides which formats multiply natively."""
        return self.card or self.device

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def codec_dtype(self) -> torch.dtype:
        """16-bit convolutions crawl on a processor without instructions for them."""
        slow = self.device.type == "cpu" and not (self.dtype == torch.bfloat16 and cpu_has_fast_bfloat16())
        return torch.float32 if slow else self.dtype

    @property
    def is_present(self) -> bool:
        if self.card is not None:
            return False
        return self.device.type == "cpu" or (self.device.index or 0) < torch.cuda.device_count()

    def require_present(self) -> None:
        if self.card is not None:
            raise InputError(f"device names the {self.card}, which only a dry run plans for. To run, use 'cuda'.")
        if not self.is_present:
            raise InputError(f"device is '{self.device}', but torch sees no such GPU. Use device 'cpu'.")

    def budget(self) -> int | None:
        """The bytes that a run may use; None for a GPU that is not here and whose size was not given."""
        if not self.is_present:
            return self.max_memory or (self.card.usable_bytes if self.card else None)
        if self.device.type == "cuda":
            # In memory that the CPU shares, CUDA counts cached files as taken, so it would count the weights twice.
            is_shared = torch.cuda.get_device_properties(self.device).is_integrated
            free = psutil.virtual_memory().available if is_shared else torch.cuda.mem_get_info(self.device)[0]
            capacity = free + torch.cuda.memory_reserved(self.device)
        else:
            capacity = psutil.virtual_memory().total
            with suppress(OSError, ValueError):  # A container's limit, where there is one.
                capacity = min(capacity, int(Path("/sys/fs/cgroup/memory.max").read_text()))
            capacity //= self.layout.ranks  # They may all be on this host.
        return min(capacity, self.max_memory or capacity)


def parse_bytes(size: str | int, name: str = "max_memory") -> int:
    text = str(size).strip()
    if SIZE.fullmatch(text) and (count := int(TypeAdapter(ByteSize).validate_python(text))):
        return count
    raise InputError(f"{name} is {size!r}. Give a number of bytes, or a size such as '16GB' or '24GiB'.")
